"""What the thread IR may call and issue, and what each takes. Templates spell these, and the simulator runs them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.dtypes import BOOL, F32, I32, I64, DType
from tilewright.core.errors import PLEASE_REPORT, CompilerBug
from tilewright.core.index import Expr, known
from tilewright.ir import functions, matrix_instructions
from tilewright.ir.thread import Instruction, Span

# The functions that a `Call` may name, with the tile IR's. An integer division by zero is 0.
CALLS = {
    **dict.fromkeys(sorted(functions.FUNCTIONS), "as in the tile IR, and on i64 too"),
    "to_f32": "from an integer, to nearest even; or from bool",
    "to_i32": "from f32 as the tile IR does; from bool; or the low half of an i64",
    "to_i64": "from i32; or as to_i32 does",
    "widen_*": "(word): the element of that dtype in the word's low bits, as f32. Higher bits are ignored",
    "pack_*": "(low, high): two f32 rounded to that dtype, side by side in a word; eight for FP4. FP8 saturates",
    "dither_e2m1": "(*bits, noise, noise): eight elements rounded stochastically by two words of bytes, as FP4",
    "larger_*": "(word, word): in each half, the larger magnitude of that 16-bit type, with either sign. Skips NaN",
    "larger_nan_*": "(word, word): the same, but NaN if either is",
    "shared_div": "(x, y): x / y, to an ulp if either x or that is under 2^-100. The work on y alone is done once",
    "flushed_exp2": "(x): as exp2, with zero for a subnormal result",
    "falling_exp": "(x): as exp, if x isn't positive",
    "pick_bytes": "(low, high, selector): each hex digit of the selector, from 0 to 7, picks one of the words' bytes",
    "choose": "(position, *options): the option at that position; or the first, if there is none",
    "descriptor": "(address, offset=0): the address field of a matrix descriptor, as i64. offset is a constant",
    "thread_index": "(): within the block",
    "block_index": "(): within the grid, which has one dimension. A cluster's blocks are consecutive",
    "shared_base": "(): the address of the block's shared memory, a multiple of 1024",
    "opaque_lane": "(lane): the same, but no compiler can tell, so what depends on it isn't computed any earlier",
    "opaque_zero": "(stage): 0, but no compiler can tell, so what it is added to isn't computed any earlier",
    "uniform": "(x): x, which is the same throughout the warp",
}

# An operand's type follows from its name. A span is consecutive registers, and a scalar has one of these dtypes.
_OPERANDS: dict[str, tuple[type[Span] | DType, ...]] = {
    **dict.fromkeys(("words", "acc"), (Span,)),
    **dict.fromkeys(("address", "destination", "source", "barrier", "parity", "count", "lane", "rank"), (I32,)),
    **dict.fromkeys(("word", "mask", "limit", "offset", "width", "height", "coordinates", "instruction"), (I32,)),
    **dict.fromkeys(("pointer", "map", "descriptor", "stride"), (I64,)),
    **dict.fromkeys(("valid", "active", "adds"), (BOOL,)),
    **dict.fromkeys(("a", "b"), (Span, I64)),
    "scales": (Span, I32),
    "value": (F32, I32, I64),
}
# Any other attribute is an int or a bool. One that doesn't apply is False.
_ATTRIBUTES = {"function": str, "hint": str, "kind": str} | dict.fromkeys(
    ("type", "dtype", "b_dtype", "element", "total", "scale"), DType
)

# "outputs <- inputs; attributes. Meaning"
_TABLE = {
    "load_global": "words <- pointer, valid; nbytes, type, hint. Zero unless valid, and zero-extended",
    "prefetch_global": "<- pointer, valid. A hint to bring that line to the last cache",
    "store_global": "<- pointer, words, valid; nbytes, type, hint",
    "merge_global": "<- pointer, value, valid; function, type. Atomic add, min or max. The last two skip NaN. A 16-bit "
    "float is the low half of a word",
    "add_global": "<- pointer, words, valid; nbytes, type. Atomically adds each of several floats of that type",
    "merge_shared": "<- address, value, valid; function, type. As merge_global, of f32, i32 or i64",
    "shuffle_xor": "value <- value, mask; type. From lane ^ mask, which is the same throughout the warp",
    "shuffle": "value <- value, lane; type. From that lane",
    "load_shared": "words <- address; nbytes, type",
    "store_shared": "<- address, words; nbytes, type",
    "load_matrix": "words <- address; count, transposed. ldmatrix",
    "store_matrix": "<- address, words; count, transposed. stmatrix",
    "sync_block": "<-. All the block's threads meet. Orders their own loads and stores, but no asynchronous copy",
    "sync_warps": "<-; threads. As sync_block, for that many threads, on a barrier of its own",
    "sync_warp": "<-",
    "sync_cluster": "<-. All the cluster's threads that haven't exited meet. Relaxed: it publishes no store",
    "fence_global": "<-. With a barrier after it, orders this thread's global accesses before the block's later ones",
    "fence_async": "<-. Orders this thread's shared accesses, and the copy_asyncs that it has seen land, "
    "before those of later TMA copies and wgmmas",
    "mbarrier_init": "<- barrier, count. Of the arrivals that end a phase",
    "mbarrier_publish": "<-. With a sync_block or sync_cluster after it, lets others use the barriers initialised",
    "mbarrier_wait": "<- barrier, parity. Returns once the phase of that parity has completed",
    "mbarrier_expect": "<- barrier, count. Arrives, and makes the phase wait for `count` more bytes",
    "mbarrier_arrive": "<- barrier. The warp meets, and arrives once",
    "mbarrier_arrive_if": "<- barrier, lane, valid; blocks. The warp meets, and if valid, arrives "
    "once in each block of the cluster. It doesn't branch",
    "mbarrier_arrive_first": "<- barrier. The warp meets, and arrives once in the first block of its pair",
    "tma_prefetch": "<- map. A hint",
    "tma_load": "<- destination, map, barrier, *coordinates; rank, blocks, pair. With blocks > 1, to every block. With "
    "pair, the barrier is that of the pair's first block",
    "tma_store": "<- map, source, *coordinates; rank. One group of its own",
    "tma_add": "<- map, source, *coordinates; rank. As tma_store, but adds the map's floats atomically",
    "tma_store_wait": "<-; pending. At most that many of this thread's groups are still reading shared memory",
    "copy_async": "<- destination, pointer, valid, active; nbytes. cp.async, in the lanes that are active. It "
    "writes zeros unless valid",
    "copy_commit": "<-. This thread's copy_asyncs since the last count as one copy",
    "copy_arrive": "<- barrier. Each lane arrives once its copy_asyncs have landed",
    "st_async": "<- address, barrier, rank, words. Four f32 to that block of the cluster, counted by its barrier",
    "pin": "words <- words. Changes nothing, but keeps their uses below the statements above",
    "set_registers": "<-; count, increase. setmaxnreg",
    "wait_for_predecessor": "<-. The launch before this one has ended, and its stores are visible",
    "release_successor": "<-. The next launch may start, if it overlaps",
    "tmem_alloc": "<- address; columns, pair. The warp takes tensor memory, once, and leaves its base there",
    "tmem_free": "<- address; columns, pair. The warp that took it gives it back",
    "tmem_load": "words <- address; count. tcgen05.ld.16x256b: 16 lanes by 8 * count columns, as 4 * count f32",
    "tmem_wait": "<-. This thread's tmem_loads have ended",
    "tmem_copy": "<- address, descriptor; pair. tcgen05.cp.32x128b.warpx4: a chunk of scales, to four columns",
    "tcgen05_commit": "<- barrier; blocks, pair. Arrives once this thread's matmuls and copies have ended. With "
    "blocks > 1, in every block of the cluster",
    "tcgen05_fence": "<-; after. Orders accesses to tensor memory after a wait, or else before an arrival",
    "load_transposed": "words <- address; bits, nbytes. From shared memory. See `targets.TransposingLoad`",
    "load_buffer": "words <- pointer, limit, offset; nbytes. From pointer + offset, or zeros if offset >= limit. "
    "All but offset are uniform in the wave",
    "tdm_load": "<- destination, pointer, width, height, stride; element_bytes, columns, rows, interval. A box of rows "
    "by columns elements, with zeros from width and height on. stride is an i64, in elements. 16 bytes are skipped in "
    "shared memory after each interval of bytes, unless that is 0. The wave issues it once, from uniform operands",
    "tdm_store": "<- source, pointer, width, height, stride; element_bytes, columns, rows. The other way, unpadded",
    "tdm_wait": "<-; pending. At most that many of this wave's TDM loads and stores have not ended",
    "copy_to_lds": "<- destination, pointer, limit, offset; nbytes. Lane l copies from pointer + offset to "
    "destination + l * nbytes, or writes zeros if offset >= limit. All but offset are uniform in the wave",
    "keep_in_loop": "<- lane. A hint, for a build that spills: what is computed from the lane is not to be hoisted",
    "spread_loads": "<-; first, reads, multiplies. A hint for what follows the last barrier: after the first reads of "
    "shared memory, so many more go between the multiplies",
    "copy_wait": "<-; pending. At most that many of this wave's copies have not landed",
    **matrix_instructions.TABLE,
}


class Signature(NamedTuple):
    outputs: list[str]
    inputs: list[str]  # the last may have a star, and stand for any number
    attributes: list[str]


INSTRUCTIONS = {
    name: Signature(*(re.findall(r"\*?\w+", part) for part in [*re.split("<-|;", text.split(". ")[0]), ""][:3]))
    for name, text in _TABLE.items()
}


def check_signature(step: Instruction) -> None:
    def fits(values: Sequence[Expr], names: list[str]) -> bool:
        if names and names[-1][0] == "*":
            names = names[:-1] + [names[-1][1:]] * (len(values) - len(names) + 1)
        types = ({Span} if isinstance(x, Span) else {x.type} if known(x) is None else {x.type, I64} for x in values)
        return len(values) == len(names) and all(own.intersection(_OPERANDS[x]) for own, x in zip(types, names))

    outputs, inputs, attributes = INSTRUCTIONS[step.name]
    are_typed = all(x is False or isinstance(x, _ATTRIBUTES.get(name, int)) for name, x in step.attrs.items())
    are_named = {*attributes} - {"hint"} <= {*step.attrs} <= {*attributes}  # a hint for the caches may be left out
    if not (fits(step.outputs, outputs) and fits(step.inputs, inputs) and are_named and are_typed):
        given = ", ".join([*(str(x.type) for x in step.inputs), *(f"{name}={x}" for name, x in step.attrs.items())])
        raise CompilerBug(f"`{step.name}` can't take ({given}).", PLEASE_REPORT, step.location)
