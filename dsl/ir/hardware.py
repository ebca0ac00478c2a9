"""The units of a chip that operations are assigned to: matrix units, decoders and copy engines. `targets` has each."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, Literal, NamedTuple

from tilewright.core.dtypes import F32, DType
from tilewright.core.index import Expr
from tilewright.core.integers import cdiv
from tilewright.core.layouts import Layout, SharedLayout
from tilewright.ir.ops import Access, Load
from tilewright.ir.tile import joined_axes

ROWS, COLUMNS, K = "rows", "columns", "k"
MOST_DIMENSIONS = 5
# The obstacles to a copy that an author can remove.
ODD_ADDRESS = "its address or a stride is no multiple of {} bytes"
NOT_CONTIGUOUS = "no axis of the tile is contiguous"
GATHERED_IN_ROWS = "it is gathered along its contiguous dimension"


class Space(Enum):
    REGISTERS = auto()
    SHARED = auto()
    TENSOR = auto()


class MatrixUnit(NamedTuple):
    """Where its instructions find their operands and keep their accumulators. Scales lie where their operand does."""

    name: str  # of its instruction in the thread IR
    a: Space  # one that takes b from shared memory can take a from there too
    b: Space
    accumulator: Space
    is_asynchronous: bool = False  # a warp issues its instructions, and later waits for them


class Scaling(NamedTuple):
    """Both operands have a scale of `dtype` for each `block` of K."""

    dtype: DType
    block: int


Kind = tuple[tuple[DType, DType], Scaling | None]  # what an instruction multiplies


@dataclass(frozen=True)
class MatrixInstruction:
    """acc[ROWS, COLUMNS] += a[ROWS, K] * b[COLUMNS, K], by `warps` warps."""

    unit: MatrixUnit
    dtypes: tuple[DType, DType]
    rows: int
    columns: int
    k: int
    warps: int
    acc: Layout  # in which threads hold the accumulator, or load it
    a: Layout | None = None  # these are for what it takes from registers
    b: Layout | None = None
    scales: Layout | None = None  # those of a
    scaling: Scaling | None = None
    acc_dtype: DType = F32
    longest_sum: int | None = None  # where it adds with fewer bits than that: the most terms that one sum may have
    transposes: bool = True  # takes from shared memory an operand that isn't contiguous along K
    b_scales: Layout | None = None  # unless they lie as a's do

    @property
    def kind(self) -> Kind:
        return self.dtypes, self.scaling

    @property
    def reads_shared(self) -> bool:
        return self.unit.b is Space.SHARED

    @property
    def uses_tensor_memory(self) -> bool:
        return self.unit.accumulator is Space.TENSOR

    def __str__(self) -> str:
        dtypes = " by ".join(dict.fromkeys(map(str, self.dtypes)))
        text = f"{self.unit.name} {self.rows}x{self.columns}x{self.k} {dtypes}"
        return text + (f" with an {self.scaling.dtype} for each {self.scaling.block}" if self.scaling else "")


class Decoder(NamedTuple):
    """An exact instruction sequence from a word of codes and their scale to words of `dtype`.

    The results are `gain` times the values. Their element i comes from code `order.coordinates(reg=i)[K]`.
    In place of a scale, integer codes have an i32 zero point, which is subtracted.
    """

    element: DType
    scale: DType
    dtype: DType
    gain: float
    order: Layout
    reduced_gain: float | None = None  # that of `decode_reduced`, if the chip has that shorter sequence

    @property
    def reduced(self) -> Decoder:
        return self._replace(gain=self.reduced_gain or self.gain)


@dataclass(frozen=True, repr=False)
class Box:
    """What an engine copies between a plane and shared memory, for one tile."""

    engine: CopyEngine
    atoms: tuple[int, ...]  # along each dimension of the plane
    chunk_bytes: int  # rows start on multiples of this
    panel_bytes: int
    panels: int  # that a row is cut into
    layout: SharedLayout
    held: Layout | None = None  # in which the threads share it out, if they transpose or gather it
    positions: Layout | None = None  # in which those that copy it hold its positions, if it is gathered

    @property
    def is_folded(self) -> bool:
        """Whether a panel's row is wider than its swizzle, so that a copy must take it as several rows."""
        return 16 < self.layout.swizzle < self.panel_bytes

    def chunks_a_thread(self, threads: int) -> int:
        """Where all take part. The last round may overhang the tile."""
        return cdiv(self.layout.dense_bytes, threads * self.chunk_bytes)

    def __repr__(self) -> str:
        return f"{'x'.join(map(str, self.atoms))} by {self.engine.name}"


class Staging(NamedTuple):
    """How a store goes through shared memory."""

    box: Box
    subtile: Layout  # what is handed to the engine at once


class Limit(NamedTuple):
    """`fact` has a {} for the count that passes `most`. Where a list's items differ in it, each has a count."""

    counts: tuple[Expr, ...]
    most: int
    fact: str
    remedy: str


@dataclass(frozen=True)
class CopyEngine(ABC):
    """A way to copy tiles to shared memory ahead of their use. Its module in `lowering.copy` issues and awaits them."""

    name: str
    chunks: tuple[int, ...]  # rows must start on a multiple of one of these many bytes
    most_stages: int  # unless a schedule asks for more

    fewest_stages: ClassVar[int] = 2  # with which copies still run ahead
    most_in_flight: ClassVar[float] = math.inf  # chunks, for a thread
    longest_row: ClassVar[float] = math.inf  # elements, of a workspace that it can read
    fixes_swizzle: ClassVar[bool] = False
    passes_registers: ClassVar[bool] = False
    issues_late: ClassVar[bool] = False  # in a rotated loop: after the first operands are asked into registers
    gathers: ClassVar[bool] = False
    clips_rows: ClassVar[bool] = True  # that it gathers, one by one, so that those outside a window are zero
    warps: ClassVar[int] = 0  # that drive it with all their lanes, where warps have roles
    stores_for: ClassVar[Literal["warp", "block"] | None] = None  # who hands it a tile, if it can store

    def obstacle(self, access: Access) -> str | None:
        """Why it can't copy what `access` touches, whatever the tile's size. Most follow strides, and copy rows."""
        plane = access.plane
        if (gathered := joined_axes(access.positions)) and not (self.gathers and isinstance(access, Load)):
            return "it is indexed by a tile"
        if len(gathered) > 1 or set(gathered).intersection(access.named_axes):
            return "it is gathered along several axes"
        if any(plane.granules[d] > 1 for d, entry in enumerate(access.index) if gathered and not entry.axis):
            return "it is gathered along its blocks"
        is_each = [bool(entry.axis and entry.axis.each and entry.offset is None) for entry in access.index]
        if not plane.regular or any(stride.high == 0 and not is_each[d] for d, stride in enumerate(plane.strides)):
            return "it is empty or has a stride of zero"
        if plane.contiguous not in access.dimensions:
            return NOT_CONTIGUOUS
        if access.dimensions[plane.inner] in gathered and not self.passes_registers:
            return GATHERED_IN_ROWS
        if plane.alignment < self.chunks[-1]:
            return ODD_ADDRESS.format(self.chunks[-1])
        if len(plane.shape) > MOST_DIMENSIONS or any(d not in access.dimensions for d in plane.atom.axes):
            return "the copy engine can't describe its dimensions"
        return None

    @abstractmethod
    def chunk_sizes(self, access: Access) -> list[int]:
        """Those of `chunks` that `access` allows."""

    @abstractmethod
    def fit(self, access: Access, box: Box) -> Box | str:
        """The box as it would copy it, or why it can't."""

    @abstractmethod
    def cost(self, box: Box, threads: int) -> tuple[int, int]:
        """The bytes of a slot that a copy covers, and the registers that it takes from each thread."""

    @abstractmethod
    def limits(self, access: Access, box: Box, name: str) -> Iterator[Limit]:
        """What a call must stay within. `name` is the plane's, for the errors."""
