"""What a chip offers, as data. Passes read these records and never a target's name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from tilewright.core.dtypes import DType
from tilewright.core.layouts import REG, Digit, Layout

ROWS, COLUMNS, K = "rows", "columns", "k"


class Scaling(NamedTuple):
    """Both operands have a scale of `dtype` for each `block` of K."""

    dtype: DType
    block: int


Kind = tuple[tuple[DType, DType], Scaling | None]  # what an instruction multiplies


@dataclass(frozen=True)
class MatrixInstruction:
    """acc[ROWS, COLUMNS] += a[ROWS, K] * b[COLUMNS, K], whose sums `warps` warps hold."""

    name: str  # in the thread IR
    dtypes: tuple[DType, DType]
    rows: int
    columns: int
    k: int
    warps: int
    acc: Layout
    a: Layout | None  # None: a and the scales are read from shared memory, and the sums lie in tensor memory
    b: Layout | None  # None: b is read from shared memory, and a may be
    asynchronous: bool = False
    longest_sum: int | None = None  # where its sums keep fewer bits than fp32: the most terms that one may have
    scaling: Scaling | None = None
    scales: Layout | None = None  # those of a, in registers. b's lie alike

    @property
    def kind(self) -> Kind:
        return self.dtypes, self.scaling

    def __str__(self) -> str:
        text = f"{self.name} {self.rows}x{self.columns}x{self.k} {' by '.join(dict.fromkeys(map(str, self.dtypes)))}"
        return text + (f" with an {self.scaling.dtype} for each {self.scaling.block}" if self.scaling else "")


@dataclass(frozen=True)
class Decoder:
    """An exact instruction sequence from a word of codes and their scale to words of `dtype`.

    The results are `gain` times the values. Their element i comes from code `order.coordinates(reg=i)[K]`.
    """

    element: DType
    scale: DType
    dtype: DType
    gain: float
    order: Layout


# Shifts and masks treat both halves of a word alike, so they pair code j with code j + 4.
HALF_A_WORD_APART = Layout([Digit(K, 4, 2, REG, 1), Digit(K, 1, 4, REG, 2)])


def in_order(element: DType, scale: DType, dtype: DType) -> Decoder:
    """The decoder of a chip that has instructions to convert these codes."""
    return Decoder(element, scale, dtype, 1.0, Layout([Digit(K, 1, 32 // element.bits, REG, 1)]))


@dataclass(frozen=True)
class CodeDot:
    """An exact dot product of up to `longest_run` codes, which gives `gain` times that of their values.

    The total is one integer, or two halves of a float type that are yet to be added.
    """

    element: DType
    gain: float
    total: DType
    longest_run: int


@dataclass(frozen=True)
class TransposingLoad:
    """Each lane addresses `run` neighbours in shared memory, and they go to that many consecutive lanes.

    `addressed` says whose: its axes are LANE (the first of those lanes) and REG (which of their `run` elements).
    """

    bits: int
    run: int
    addressed: Layout


class Served(NamedTuple):
    """The lanes that shared memory serves together with the first, and the width of the banks that they see."""

    lanes: Sequence[int]
    row_bytes: int


@dataclass(frozen=True)
class Engine:
    """A way to copy tiles to shared memory ahead of their use."""

    name: str
    chunks: tuple[int, ...]  # rows must start on a multiple of one of these many bytes
    most_stages: int  # unless a schedule asks for more
    moves_boxes: bool = False  # of whole rows, both ways. Otherwise each lane copies a chunk, from a 32-bit offset
    has_role: bool = False  # a warp of its own drives it, and barriers count its bytes. Otherwise loops are rotated
    through_registers: bool = False
    longest_stride: int = 0  # in bytes, if it moves boxes

    @property
    def fewest_stages(self) -> int:
        """With which copies still run ahead."""
        return 1 if self.through_registers else 2


TMA = Engine("tma", (16,), 8, moves_boxes=True, has_role=True, longest_stride=2**40 - 16)
TDM = Engine("tdm", (1,), 3, moves_boxes=True, longest_stride=2**48 - 1)
PLAIN = Engine("plain", (16, 8, 4), 2, through_registers=True)


class LargestGrid(NamedTuple):
    """The most that a launch may have along its first dimension, which is the only one used."""

    blocks: int
    threads: int


CUDA_GRID = LargestGrid(blocks=2**31 - 1, threads=1024 * (2**31 - 1))
HIP_GRID = LargestGrid(blocks=2**31 - 1, threads=2**32 - 1)


@dataclass(frozen=True)
class Rates:
    """Rough speeds, in cycles of one multiprocessor. They rank schedules and predict no time."""

    multiply_adds: int  # of 16-bit operands, a cycle
    cache_bytes: float  # from the last cache, a cycle
    memory_bytes: float  # from memory, a cycle, while all multiprocessors read
    shared_bytes: int  # from shared memory, a cycle
    decoded_elements: int  # a cycle
    item_cycles: int  # to fill the pipeline and to store one tile
    launch_cycles: int  # for one more launch
    exchange_cycles: int  # for the blocks of a cluster to meet and add their sums


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    language: str  # the folder of templates
    lanes: int
    processors: int  # of the flagship part. Schedules are ranked for it, so that a build never depends on a device
    shared_bytes: int
    registers: int  # 32-bit, in a multiprocessor
    thread_registers: int
    warps: tuple[int, ...]  # how many may compute in a block
    instructions: tuple[MatrixInstruction, ...]  # the first is the smallest for 16-bit operands
    decoders: tuple[Decoder, ...]
    rates: Rates
    engines: tuple[Engine, ...]
    parameter_bytes: int
    largest_grid: LargestGrid
    code_dots: tuple[CodeDot, ...] = ()
    compares_pairs: tuple[DType, ...] = ()  # has larger_* for these
    dithers: bool = False  # has dither_e2m1
    transposing_loads: tuple[TransposingLoad, ...] = ()
    max_cluster: int = 1
    overlaps_launches: bool = False
    moves_matrices: bool = False  # has load_matrix and store_matrix
    pads_rows: bool = False  # spreads them over the banks by padding, not by a swizzle
    tensor_columns: int = 0  # of tensor memory
    served_loads: Mapping[int, Served] = field(default_factory=dict)  # by their bytes, where not as usual

    @property
    def engine(self) -> Engine:
        return self.engines[0]

    def reads_transposed(self, bits: int) -> bool:
        return any(load.bits == bits for load in self.transposing_loads)

    def turns_in_registers(self, bits: int) -> bool:
        """Whether such elements are best transposed on their way to shared memory."""
        return self.engine.through_registers and 8 <= bits <= 32 and not self.reads_transposed(bits)

    def served_together(self, nbytes: int, *, is_load: bool) -> Served:
        usual = Served(range(128 // max(nbytes, 4)), 128)
        return self.served_loads.get(nbytes, usual) if is_load else usual

    @cache  # noqa: B019 (targets live for good)
    def narrowed(self, engine: str | None, *, decodes: bool) -> Target:
        """The target with that engine alone; and, if it `decodes`, with no instruction that takes scales."""
        engines = tuple(other for other in self.engines if engine in (None, other.name))
        instructions = tuple(other for other in self.instructions if not (decodes and other.scaling))
        is_same = (engines[0], len(instructions)) == (self.engine, len(self.instructions))
        return self if is_same else replace(self, engines=engines, instructions=instructions)
