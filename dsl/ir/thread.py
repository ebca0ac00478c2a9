"""The thread IR: what one thread runs, and the record of how it is launched.

Statements act on mutable scalars and register arrays. Loops over registers stay rolled and are marked `unrolled`;
only their variables may index an array. Types narrower than 32 bits travel packed in i32 words, first element
lowest. Global addresses are i64 and shared ones i32. There is no early exit, and every variable is declared in a
scope that encloses its uses, so that both back ends can print a program as it stands.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.core.dtypes import I64, DType
from tilewright.core.errors import Location
from tilewright.core.index import Expr, Var, expr
from tilewright.core.schedule import Schedule
from tilewright.ir import tile
from tilewright.ir.anatomy import LaunchReport

# The functions that a `Call` may name, with the tile IR's. An integer division by zero is 0.
FUNCTIONS = {
    **dict.fromkeys(sorted(tile.FUNCTIONS.keys() - {"stochastic_e2m1"}), "as in the tile IR, and on i64 too"),
    "to_f32": "from an integer, to nearest even; or from bool",
    "to_i32": "from f32 as the tile IR does; from bool; or the low half of an i64",
    "to_i64": "from i32; or as to_i32 does",
    "widen_*": "(word): the element of that dtype in the word's low bits, as f32. Higher bits are ignored",
    "pack_*": "(low, high): two f32 rounded to that dtype, side by side in a word; eight for FP4. FP8 saturates",
    "dither_e2m1": "(*bits, noise, noise): stochastic_e2m1 of eight elements and two words of bytes, as FP4 in a word",
    "larger_*": "(word, word): in each half, the larger magnitude of that 16-bit type, with either sign. Skips NaN",
    "larger_nan_*": "(word, word): the same, but NaN if either is",
    "pick_bytes": "(low, high, selector): each hex digit of the selector, from 0 to 7, picks one of the words' bytes",
    "thread_index": "(): within the block",
    "block_index": "(): within the grid, which has one dimension. A cluster is a run of consecutive blocks",
    "shared_base": "(): the address of the block's shared memory, a multiple of 1024",
    "uniform": "(x): x, which is the same throughout the warp",
}

# name: "outputs <- inputs; attributes", then its meaning. `words` and the like are spans of registers.
INSTRUCTIONS = {
    "load_global": "words <- address, valid; nbytes, type, once (a hint). Zero unless valid, and zero-extended",
    "store_global": "<- address, words, valid; nbytes, type",
    "merge_global": "<- address, value, valid; function, type. Atomic add or max, of f32 or i32. max skips NaN",
    "shuffle_xor": "value <- value, mask; type. From lane ^ mask",
    "load_shared": "words <- address; nbytes, type",
    "store_shared": "<- address, words; nbytes, type",
    "load_matrix": "words <- address; count, transposed. ldmatrix",
    "store_matrix": "<- address, words; count, transposed. stmatrix",
    "sync_block": "<-. All the block's threads meet. Orders their own loads and stores, but no asynchronous copy",
    "sync_warps": "<-; threads. As sync_block, for that many threads, on a barrier of its own",
    "sync_warp": "<-",
    "sync_cluster": "<-. All the cluster's threads that haven't exited meet. Relaxed: it publishes no store",
    "fence_global": "<-. With a barrier after it, orders this thread's global accesses before the block's later ones",
    "fence_async": "<-. Orders this thread's shared accesses before those of later TMA copies and wgmmas",
    "mbarrier_init": "<- barrier, arrivals",
    "mbarrier_publish": "<-. With a sync_block or sync_cluster after it, lets others use the barriers initialised",
    "mbarrier_wait": "<- barrier, parity. Returns once the phase of that parity has completed",
    "mbarrier_expect": "<- barrier, nbytes. Arrives, and makes the phase wait for that many more bytes",
    "mbarrier_arrive": "<- barrier. The warp meets, and arrives once",
    "mbarrier_arrive_if": "<- barrier, lane, condition; blocks. The warp meets, and if the condition holds, arrives "
    "once in each block of the cluster. It doesn't branch",
    "mbarrier_arrive_first": "<- barrier. The warp meets, and arrives once in the first block of its pair",
    "tma_prefetch": "<- map. A hint",
    "tma_load": "<- destination, map, barrier, *coordinates; rank, blocks, pair. With blocks > 1, to every block. With "
    "pair, the barrier is that of the pair's first block",
    "tma_store": "<- map, source, *coordinates; rank. One group of its own",
    "tma_store_wait": "<-; pending. At most that many of this thread's groups are still reading shared memory",
    "send": "<- address, barrier, block, values. Four f32 to that block of the cluster, counted by its barrier",
    "wgmma": "acc <- acc, a, b; n, dtype, b_dtype, a_registers, a_transposed, b_transposed, overwrite. a is 4 words or "
    "a descriptor. With overwrite, what acc held is ignored",
    "wgmma_fence": "<-",
    "wgmma_commit": "<-",
    "wgmma_wait": "<-; pending",
    "pin": "values <- values. Changes nothing, but keeps their uses below the statements above",
    "set_registers": "<-; count, increase. setmaxnreg",
    "wait_for_predecessor": "<-. The launch before this one has ended, and its stores are visible",
    "release_successor": "<-. The next launch may start, if it overlaps",
    "tmem_alloc": "<- address; columns, pair. The warp takes tensor memory, once, and leaves its base there",
    "tmem_free": "<- base; columns, pair. The warp that took it gives it back",
    "tmem_load": "words <- address; count. tcgen05.ld.16x256b: 16 lanes by 8 * count columns, as 4 * count f32",
    "tmem_wait": "<-. This thread's tmem_loads have ended",
    "tmem_copy": "<- address, descriptor; pair. tcgen05.cp.32x128b.warpx4: a chunk of scales, to four columns",
    "tcgen05_mma": "<- sums, a, b, instruction, adds, *scales; kind, block, pair. Descriptors and tensor memory "
    "addresses. kind is PTX's, and block is that of its scales, or False",
    "tcgen05_commit": "<- barrier; blocks, pair. Arrives once this thread's multiplies and copies have ended. With "
    "blocks > 1, in every block of the cluster",
    "tcgen05_fence": "<-; after. Orders accesses to tensor memory after a wait, or else before an arrival",
    "mfma": "acc <- acc, a, b, *scales; depth, dtype, b_dtype, scale, block. 16 x 16 x depth. Unless scale is False, "
    "a and b each have a word whose low byte is the lane's scale",
    "wmma": "acc <- acc, a, b, *scales; as mfma's. Each operand's scales are depth / block bytes, in words",
    "load_transposed": "words <- address; bits, nbytes. From shared memory. See `targets.TransposingLoad`",
    "load_buffer": "words <- base, limit, offset; nbytes. From base + offset, or zeros if offset >= limit. All but "
    "offset are uniform in the wave",
    "tdm_load": "<- destination, address, width, height, stride; element_bytes, columns, rows, interval. A box of rows "
    "by columns elements, with zeros from width and height on. stride is an i64, in elements. 16 bytes are skipped in "
    "shared memory after each interval of bytes, unless that is 0. The wave issues it once, from uniform operands",
    "tdm_store": "<- source, address, width, height, stride; element_bytes, columns, rows. The other way, unpadded",
    "tdm_wait": "<-; pending. At most that many of this wave's TDM loads and stores have not ended",
    "copy_to_lds": "<- destination, base, limit, offset; nbytes. Lane l copies from base + offset to destination + "
    "l * nbytes, or writes zeros if offset >= limit. All but offset are uniform in the wave",
    "copy_wait": "<-; pending. At most that many of this wave's copies have not landed",
    "spread_scale": "word <- bits; scale, dtype. The scale in the low bits, in the form that `decode` takes",
    "spread_codes": "words <- word; element, total. A word of codes, as the four that `dot_codes` takes",
    "dot_codes": "total <- total, word, words; element, total. Adds the codes' dot product. See `targets.CodeDot`",
    "decode": "words <- word, scale; element, dtype, scale. See `targets.Decoder`",
}


@dataclass(eq=False, repr=False)
class Array:
    """Registers."""

    name: str
    type: DType
    count: int

    def __repr__(self) -> str:
        return self.name

    def __getitem__(self, index: Expr | int) -> Element:
        return Element(self, expr(index))

    def span(self, start: Expr | int = 0, count: int | None = None) -> Span:
        return Span(self, expr(start), count or self.count)


class Element(Expr):
    def __init__(self, array: Array, index: Expr) -> None:
        self.array, self.index, self.type, self.args = array, index, array.type, (index,)
        self._key = (id(array), index)

    def __str__(self) -> str:
        return f"{self.array}[{self.index}]"


class Span(Expr):
    """Consecutive registers, as one operand of an instruction."""

    def __init__(self, array: Array, start: Expr, count: int) -> None:
        self.array, self.start, self.count, self.type, self.args = array, start, count, array.type, (start,)
        self._key = (id(array), start, count)

    def __str__(self) -> str:
        return f"{self.array}[{self.start} :+ {self.count}]"


class TensorMap(Var):
    """A parameter that describes memory to TMA. Dimensions go from the innermost out.

    `extents` and `box` count elements of `element_bytes`. `strides` count bytes, and omit the innermost dimension's.
    A `swizzle` of 16 is none.
    """

    def __init__(
        self,
        name: str,
        pointer: Var,
        element_bytes: int,
        extents: tuple[Expr, ...],
        strides: tuple[Expr, ...],
        box: tuple[int, ...],
        swizzle: int,
    ) -> None:
        super().__init__(name, I64)
        self.pointer, self.element_bytes, self.extents, self.strides = pointer, element_bytes, extents, strides
        self.box, self.swizzle = box, swizzle


@dataclass(eq=False)
class Declare:
    """Makes a variable, or an array with every register set to `value`. Without one, it is written before use."""

    target: Var | Array
    value: Expr | None = None


@dataclass(eq=False)
class Assign:
    target: Var | Element
    value: Expr


@dataclass(eq=False)
class Instruction:
    """One of `INSTRUCTIONS`. `location` is the author's line that it serves."""

    name: str
    outputs: tuple[Expr, ...]
    inputs: tuple[Expr, ...]
    attrs: dict[str, Any]
    location: Location


@dataclass(eq=False)
class For:
    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: list[Statement]
    unrolled: bool = False


@dataclass(eq=False)
class If:
    """The condition is the same throughout a warp."""

    condition: Expr
    body: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Elect:
    """One lane of the warp, always the same one, runs the body."""

    body: list[Statement]


@dataclass(eq=False)
class Comment:
    text: str


Statement = Declare | Assign | Instruction | For | If | Elect | Comment


def bodies(statement: Statement) -> list[list[Statement]]:
    if isinstance(statement, If):
        return [statement.body, statement.otherwise]
    return [statement.body] if isinstance(statement, For | Elect) else []


def statements(body: list[Statement]) -> Iterator[Statement]:
    """Every statement inside, in program order, a parent before its children."""
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from statements(inner)


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """What a statement itself reads or writes, apart from what it declares."""
    match statement:
        case Declare(_, value):
            return () if value is None else (value,)
        case Assign(target, value):
            return target, value
        case Instruction(_, outputs, inputs):
            return *outputs, *inputs
        case For(_, start, stop, step):
            return start, stop, step
        case If(condition):
            return (condition,)
    return ()


PROCESSORS = Var("processors", low=1)  # how many multiprocessors the device has


@dataclass(eq=False)
class Function:
    """A kernel entry and its launch. It uses every one of its `parameters`. A launch of no blocks is skipped."""

    name: str
    parameters: list[Var]
    body: list[Statement]
    blocks: Expr
    threads: int
    shared_bytes: int  # dynamic; a back end that declares it statically launches with none
    cluster: int = 1
    overlap: bool = False  # may start before its predecessor ends
    alone: bool = False  # its compiler need leave no registers for a second block
    anatomy: LaunchReport = field(default_factory=LaunchReport)


@dataclass(frozen=True)
class Workspace:
    """Scratch memory that lasts for one call: 256-byte aligned, and written before it is read."""

    pointer: Var
    nbytes: Expr


@dataclass(eq=False)
class Module:
    """A lowered kernel: functions to launch in order. Every host expression is over `parameters` and `PROCESSORS`."""

    name: str
    arch: str
    schedule: Schedule
    parameters: list[Var]  # the program's, and the workspaces' pointers
    workspaces: list[Workspace]
    functions: list[Function]
    notes: list[str]  # what the compiler chose
    slow_paths: list[str]  # what cost speed, where, and why
