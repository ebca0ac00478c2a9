"""A matmul for sm_100a, written by hand from the PTX manual.

Warp 4 loads a slot, warp 5 multiplies it, and warps 0 to 3 store the accumulators. A block makes the same tile twice,
each time in two iterations of 128 bytes a row. The descriptors in hexadecimal are those that CuTe DSL, Triton and
CUTLASS make.
"""

import torch

from tests.simulator.programs import (
    BLOCK,
    LANE,
    SHARED,
    WARP,
    X,
    Y,
    Z,
    draw,
    launch,
    loop,
    op,
    planted,
    registers,
    run,
    values_of,
)
from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, I32, UE4M3
from tilewright.core.index import Var, equal, expr, less, wide
from tilewright.ir.thread import Declare, Elect, If, TensorMap

# By the instruction descriptor at scale id 0: kind, block, M, N, the two types, the scales', and what is transposed.
CHECK_VALUES = {
    "bf16": (0x08200490, "f16", False, 128, 128, BF16, BF16, None, ""),
    "bf16 wide": (0x08400490, "f16", False, 128, 256, BF16, BF16, None, ""),
    "bf16 short": (0x04200490, "f16", False, 64, 128, BF16, BF16, None, ""),
    "bf16 N-major": (0x08210490, "f16", False, 128, 128, BF16, BF16, None, "b"),
    "bf16 pair": (0x10400490, "f16", False, 256, 256, BF16, BF16, None, ""),
    "f16": (0x08200010, "f16", False, 128, 128, F16, F16, None, ""),
    "e4m3": (0x08200010, "f8f6f4", False, 128, 128, E4M3, E4M3, None, ""),
    "e4m3 by e5m2": (0x08200410, "f8f6f4", False, 128, 128, E4M3, E5M2, None, ""),
    "nvfp4": (0x08200480, "mxf4nvf4", 16, 128, 128, E2M1, E2M1, UE4M3, ""),
    "nvfp4 64": (0x08100480, "mxf4nvf4", 16, 128, 64, E2M1, E2M1, UE4M3, ""),
    "nvfp4 192": (0x08300480, "mxf4nvf4", 16, 128, 192, E2M1, E2M1, UE4M3, ""),
    "nvfp4 wide": (0x08400480, "mxf4nvf4", 16, 128, 256, E2M1, E2M1, UE4M3, ""),
    "nvfp4 pair": (0x10200480, "mxf4nvf4", 16, 256, 128, E2M1, E2M1, UE4M3, ""),
    "nvfp4 wide pair": (0x10400480, "mxf4nvf4", 16, 256, 256, E2M1, E2M1, UE4M3, ""),
    "mxfp4": (0x08A00480, "mxf4", 32, 128, 128, E2M1, E2M1, E8M0, ""),
    "mxfp4 by the other kind": (0x08A00480, "mxf4nvf4", 32, 128, 128, E2M1, E2M1, E8M0, ""),
    "mxfp8": (0x08A00000, "mxf8f6f4", 32, 128, 128, E4M3, E4M3, E8M0, ""),
    "mxfp8 by mxfp4": (0x08A01400, "mxf8f6f4", 32, 128, 128, E4M3, E2M1, E8M0, ""),
}
FORMS = CHECK_VALUES | {
    "bf16 transposed": (0x08218490, "f16", False, 128, 128, BF16, BF16, None, "ab"),
    "e4m3 transposed": (0x08218010, "f8f6f4", False, 128, 128, E4M3, E4M3, None, "ab"),
    "nvfp4 32": (0x08080480, "mxf4nvf4", 16, 128, 32, E2M1, E2M1, UE4M3, ""),
}
UNMODELLED = "bf16 short", "mxfp8 by mxfp4"
EACH_ID = 0x20000010
CHUNK = 0x0000400800010000
A, B, SCALES, FULL, EMPTY, READY, FREE, BASE = (SHARED + x for x in (0, 16384, 49152, *range(55296, 55336, 8)))
TILES = ITERATIONS = 2
TMEM = Var("tmem")
WORD = {"nbytes": 4, "type": I32}


def descriptor(span, rows, step=0, depth=0):
    """Of a tile in panels of `span` bytes by `rows` rows. If those are K, an instruction takes `depth` of them."""
    leading, stride = (
        (128, 16 * rows) if depth and span == 16 else (span * rows * (bool(depth) or span == 16), 8 * span)
    )
    start = step * depth * span if depth else 32 * step // span * span * rows + 32 * step % span
    return {16: 0, 128: 2, 64: 4, 32: 6}[span] << 61 | 1 << 46 | stride // 16 << 32 | leading // 16 << 16 | start // 16


def at(address, form):
    return wide(address % 2**18 // 16) + ((form + 2**63) % 2**64 - 2**63)


class Matmul:
    """B's scales start `skipped` rows into their chunks. If they are `stashed`, threads store their first 32 rows.

    A `cluster` that isn't a pair shares the loads of B.
    """

    def __init__(self, name, span=128, skipped=0, cluster=1, stashed=False):
        self.bits, self.kind, self.block, m, self.n, a, b, scale, transposed = FORMS[name]
        self.pair, self.cluster = m == 256, cluster
        self.blocks, self.columns = 2 if self.pair else cluster, 512 if self.n > 192 else 256 if scale else 128
        self.x, self.y = torch.zeros(0, dtype=torch.uint8), torch.zeros(1)
        self.loads, self.nbytes, self.descriptors, self.exact = [], 0, [], []
        self.copies, self.scales, self.stashed = [], [(0,)] * 4, []
        self.add_operand(A, a, 128, span, "a" in transposed, 1)
        self.add_operand(B, b, self.n // (1 + self.pair), span, "b" in transposed, cluster)
        if scale:
            self.add_scales(scale, 256 // a.bits // self.block, skipped, stashed)

    def add_operand(self, address, dtype, rows, span, transposed, sharers):
        codes = draw((self.blocks // sharers, ITERATIONS, rows, 128), dtype)
        self.exact.append(values_of(codes, dtype).transpose(1, 2).flatten(2).flatten(0, 1))
        if transposed:
            codes = codes.view(torch.int16 if dtype.bits == 16 else torch.uint8).mT.contiguous().view(torch.uint8)
        height, width = codes.shape[2:]
        extents, share = (expr(width), expr(codes.numel() // width)), height // sharers
        tensor = TensorMap("codes", X + len(self.x), 1, extents, (expr(width),), (span, share), span)
        row = BLOCK % sharers * share
        for x in range(0, width, span):
            to, y = address + x * height + row * span, row + BLOCK // sharers * ITERATIONS * height
            self.loads.append((to, tensor, x, y, height, sharers))
        depth = 256 // dtype.bits * transposed
        self.descriptors.append([at(address, descriptor(span, height, step, depth)) for step in range(4)])
        self.x, self.nbytes = torch.cat([self.x, codes.flatten()]), self.nbytes + 128 * rows

    def add_scales(self, dtype, deep, skipped, stashed):
        """An iteration has `deep` chunks along K for each 128 rows: first A's, then B's, which each block has whole."""
        blocks, tall = self.blocks, -(-(skipped + self.n) // 128)
        a, b = (draw((rows, ITERATIONS * 4 * deep), dtype) for rows in (128 * blocks, 128 * tall))
        for exact, codes in zip(self.exact, (a, b[skipped : skipped + self.n]), strict=True):
            exact *= values_of(codes, dtype).repeat_interleave(self.block, 1)
        rows = torch.cat([a.reshape(blocks, 128, -1), b.expand(blocks, -1, -1)], 1)
        self.y = rows.reshape(blocks, 1 + tall, 4, 32, ITERATIONS, deep, 4).permute(0, 4, 1, 5, 3, 2, 6).contiguous()
        chunks = (1 + tall) * deep
        fetched = deep if stashed else chunks
        tensor = TensorMap(
            "scales", Y, 4, (expr(128), expr(blocks * ITERATIONS * chunks)), (expr(512),), (128, fetched), 16
        )
        self.loads.append((SCALES, tensor, 0, BLOCK * ITERATIONS * chunks, chunks, 1))
        self.nbytes, self.stashed = self.nbytes + 512 * fetched, range(fetched, chunks)
        first_a, first_b = TMEM + self.columns - 4 * chunks, TMEM + self.columns - 4 * tall * deep
        self.copies = [first_a + 4 * k for k in range(deep)]
        self.copies += [first_b + 4 * (k * tall + i) for i in range(tall) for k in range(deep)]
        places = (divmod(step * deep, 4) for step in range(4))
        self.scales = [(id, first_a + 4 * k, first_b + 4 * tall * k + skipped // 32) for k, id in places]

    def op(self, name, *inputs, **attrs):
        return op(name, *inputs, pair=self.pair, **attrs)

    def load(self, turn):
        iteration, (word, declare) = turn % ITERATIONS, registers(1)
        body = [op("mbarrier_wait", EMPTY, (turn + 1) % 2), declare]
        for chunk in self.stashed:
            offset = 512 * chunk + 16 * LANE
            body.append(op("load_global", Y + 512 * iteration * self.stashed.stop + offset, True, out=word[0], **WORD))
            body += [op("store_shared", SCALES + offset, word[0], **WORD), op("fence_async")]
        issue = [If(equal(BLOCK * self.pair, 0), [op("mbarrier_expect", FULL, self.nbytes * (1 + self.pair))])]
        for to, tensor, x, y, step, blocks in self.loads:
            issue.append(self.op("tma_load", to, tensor, FULL, x, y + iteration * step, rank=2, blocks=blocks))
        return [*body, Elect(issue)]

    def stage(self, tile, iteration):
        issue = [self.op("tmem_copy", to, at(SCALES, CHUNK + 0x20 * i)) for i, to in enumerate(self.copies)]
        for step, (a, b, (id, *scales)) in enumerate(zip(*self.descriptors, self.scales, strict=True)):
            operands = TMEM, a, b, self.bits + EACH_ID * id, less(0, iteration + step), *scales
            issue.append(self.op("tcgen05_mma", *operands, kind=self.kind, block=self.block))
        issue.append(self.op("tcgen05_commit", EMPTY, blocks=self.blocks))
        return [*acquire(FULL, tile * ITERATIONS + iteration), Elect(issue)]

    def multiply(self, tile):
        publish = Elect([self.op("tcgen05_commit", READY, blocks=1 + self.pair)])
        return [*acquire(FREE, tile + 1), loop(ITERATIONS, lambda iteration: self.stage(tile, iteration)), publish]

    def store_part(self, tile, part):
        (r, declare), lane, column = registers(16, F32), 32 * WARP + 16 * (part % 2), 32 * (part // 2)
        corner = Z + 4 * (((tile * self.blocks + BLOCK) * 128 + lane + LANE // 4) * self.n + column + 2 * (LANE % 4))

        def store(j):
            return [
                op("store_global", corner + 32 * (j % 2 * self.n + j // 2), r.span(2 * j, 2), True, nbytes=8, type=F32)
            ]

        load = op("tmem_load", TMEM + 65536 * lane + column, out=r.span(), count=4)
        return [declare, load, op("tmem_wait"), op("pin", r.span(), out=r.span()), loop(8, store, unrolled=True)]

    def store(self, tile):
        parts = loop(self.n // 16, lambda part: self.store_part(tile, part))
        arrive = op("mbarrier_arrive_first" if self.pair else "mbarrier_arrive", FREE)
        return [*acquire(READY, tile), parts, op("tcgen05_fence", after=False), arrive]

    def meet(self):
        return [op("sync_cluster")] if self.blocks > 1 else []

    def check(self, *plant):
        arrivals = {FULL: 1, EMPTY: self.cluster, READY: 1, FREE: 4 * (1 + self.pair)}
        setup = [*(op("mbarrier_init", barrier, count) for barrier, count in arrivals.items()), op("mbarrier_publish")]
        outlive = [op("mbarrier_wait", FREE, (TILES + 1) % 2)] if self.pair else []
        body = [
            Declare(TMEM),
            If(equal(WARP, 4), [Elect(setup)]),
            *self.meet(),
            If(equal(WARP, 0), [self.op("tmem_alloc", BASE, columns=self.columns)]),
            op("sync_block"),
            op("load_shared", BASE, out=TMEM, **WORD),
            If(equal(WARP, 4), [loop(TILES * ITERATIONS, self.load)]),
            If(equal(WARP + 6 * BLOCK * self.pair, 5), [loop(TILES, self.multiply), *outlive]),
            If(less(WARP, 4), [loop(TILES, self.store), op("sync_warps", threads=128)]),
            *self.meet(),
            If(equal(WARP, 0), [self.op("tmem_free", TMEM, columns=self.columns)]),
        ]
        function = launch(body, 6, self.blocks, 55336, cluster=self.blocks)
        (a, b), z = self.exact, torch.full((TILES, 128 * self.blocks, self.n), torch.nan)
        run(planted(function, *plant), arch="sm_100a", x=self.x, y=self.y, z=z)
        assert ((z - a @ b.T).abs() <= 1e-6 * (a.abs() @ b.abs().T)).all()


def acquire(barrier, turn):
    return [op("mbarrier_wait", barrier, turn % 2), op("tcgen05_fence", after=True)]
