"""What a chip offers, as data. Passes read these records and never a target's name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import NamedTuple

from tilewright.core.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, I4, I8, I32, U4, U8, UE4M3, DType
from tilewright.core.integers import round_up
from tilewright.core.layouts import REG, Digit, Layout
from tilewright.ir.hardware import CopyEngine, Decoder, K, MatrixInstruction
from tilewright.ir.ops import Access

WARP_GROUP = 4  # one for each quarter of the register file, and the unit in which warps trade registers

_BESIDE_TILES = 8 * 1024  # of shared memory: the driver's, barriers, and the least staging

# Shifts and masks treat both halves of a word alike, so they pair code j with code j + 4.
HALF_A_WORD_APART = Layout([Digit(K, 4, 2, REG, 1), Digit(K, 1, 4, REG, 2)])


def in_order(element: DType, scale: DType, dtype: DType) -> Decoder:
    """The decoder of a chip that has instructions to convert these codes."""
    return Decoder(element, scale, dtype, 1.0, Layout([Digit(K, 1, 32 // element.bits, REG, 1)]))


BYTE_PAIRS = tuple(product((I8, U8), repeat=2))
INTEGER_DECODERS = (
    *(Decoder(element, I32, dtype, 1.0, HALF_A_WORD_APART) for element in (I4, U4) for dtype in (F16, BF16)),
    *(in_order(element, I32, dtype) for element in (I8, U8) for dtype in (F16, BF16)),
)
CONVERTING_DECODERS = (
    *(in_order(E2M1, UE4M3, dtype) for dtype in (F16, BF16)),
    *(in_order(element, E8M0, BF16) for element in (E2M1, E4M3, E5M2)),
    *INTEGER_DECODERS,
)


class CodeDot(NamedTuple):
    """An exact dot product of up to `longest_segment` codes, which gives `gain` times that of their values.

    The total is one integer, or two halves of a float type that are yet to be added.
    """

    element: DType
    gain: float
    total: DType
    longest_segment: int


class TransposingLoad(NamedTuple):
    """Each lane addresses `width` neighbours in shared memory, and they go to that many consecutive lanes.

    `addressed` says whose: its axes are LANE (the first of those lanes) and REG (which of their `width` elements).
    """

    bits: int
    width: int
    addressed: Layout


class Served(NamedTuple):
    """The lanes that shared memory serves together with the first, and the width of the banks that they see."""

    lanes: Sequence[int]
    row_bytes: int


MOST_BLOCKS = 2**31 - 1  # along a launch's first dimension, which is the only one used


class Rates(NamedTuple):
    """Rough speeds, in cycles of one multiprocessor. They rank schedules, and give `explain` its estimate."""

    multiply_adds: int  # of 16-bit operands, a cycle
    cache_bytes: float  # from the last cache, a cycle
    memory_bytes: float  # from memory, a cycle, while all multiprocessors read
    shared_bytes: int  # from shared memory, a cycle
    decoded_elements: int  # a cycle
    item_cycles: int  # to fill the pipeline and to store one tile
    launch_cycles: int  # for one more launch
    cluster_cycles: int  # for the blocks of a cluster to meet and add their accumulators
    # The rest were fitted on Hopper, and stand for any chip that has no figures of its own.
    exposed: float = 0.1  # the share of a unit's time that doesn't hide behind the busiest one's
    iteration_cycles: int = 36
    barrier_cycles: int = 0  # that a rotated loop loses in each iteration, unless another block runs meanwhile
    load_cycles: int = 1200  # for a load that threads wait for
    handoff_cycles: int = 300  # for threads to pass a tile through shared memory
    short_sum_cycles: int = 36
    permuted_elements: int = 12  # a cycle, that threads put back in shared memory in another order
    narrow_store_bytes: int = 8  # of a row, from one warp, that take the last cache as long as a whole sector would
    store_elements: int = 64  # of a row, that a warp computes in the time of one such store


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    language: str  # the folder of templates
    templates: tuple[str, ...]  # there, whose macros come before the common ones
    lanes: int
    processors: int  # of the flagship part. Schedules are ranked for it, so that a build never depends on a device
    gigahertz: float  # the clock behind that part's published peak rates, by which `explain` turns cycles into time
    shared_bytes: int
    registers: int  # 32-bit, in a multiprocessor
    thread_registers: int
    warps: tuple[int, ...]  # how many may compute in a block
    instructions: tuple[MatrixInstruction, ...]  # the first is the smallest for 16-bit operands
    decoders: tuple[Decoder, ...]
    rates: Rates
    engines: tuple[CopyEngine, ...]  # a load gets the first that can copy it
    parameter_bytes: int
    most_threads: int = 1024 * MOST_BLOCKS  # in a launch
    code_dots: tuple[CodeDot, ...] = ()
    compares_pairs: tuple[DType, ...] = ()  # has larger_* for these
    dithers: tuple[DType, ...] = ()  # has dither_* for these
    transposing_loads: tuple[TransposingLoad, ...] = ()
    specializes_warps: bool = False  # has barriers by which warps can take roles. Otherwise loops are rotated
    max_cluster: int = 1
    dies: int = 1  # each with a last cache of its own. Blocks are dealt to them in turn
    widest_merge: int = 4  # bytes of floats that one atomic instruction adds
    overlaps_launches: bool = False
    loads_matrices: bool = False  # has load_matrix
    stores_matrices: bool = False
    has_shortcuts: bool = False  # has shared_div and falling_exp
    takes_hints: bool = False  # has spread_loads
    hoists_addresses: bool = False  # has keep_in_loop
    pads_rows: bool = False  # spreads them over the banks by padding, not by a swizzle
    tensor_columns: int = 0  # of tensor memory
    served_loads: Mapping[int, Served] = field(default_factory=dict)  # by their bytes, where not as usual

    @property
    def engine(self) -> CopyEngine:
        """The preferred one, which decides how many stages a ring has, and makes the stores."""
        return self.engines[0]

    @property
    def streams_operands(self) -> bool:
        """Whether both operands come from registers, into which they are read only a step or two ahead."""
        return self.loads_matrices and not self.instructions[0].reads_shared

    def can_copy(self, load: Access) -> bool:
        """As fast as a matmul needs. Warps that copy for the others are too few for rows that aren't gathered."""
        is_gathered = any(position.axes for position in load.positions)
        return any(not engine.obstacle(load) for engine in self.engines if is_gathered or not engine.warps)

    def decoder(self, *dtypes: DType) -> Decoder | None:
        """For the types of codes, of their scales and of the results."""
        return next((x for x in self.decoders if (x.element, x.scale, x.dtype) == dtypes), None)

    def register_limit(self, warps: int) -> int:
        """The most registers that a thread can have in a block of that many warps."""
        return min(self.thread_registers, self.registers // (round_up(warps, WARP_GROUP) * self.lanes) // 8 * 8)

    def fits_twice(self, warps: int, nbytes: float) -> bool:
        """Whether two blocks can share a multiprocessor, if their tiles take that much shared memory."""
        is_small = warps == WARP_GROUP and 2 * (nbytes + _BESIDE_TILES) <= self.shared_bytes
        return is_small and (self.specializes_warps or self.streams_operands) and not self.tensor_columns

    def reads_transposed(self, bits: int) -> bool:
        return (self.loads_matrices and bits == 16) or any(load.bits == bits for load in self.transposing_loads)

    def transposes_in_registers(self, bits: int, engine: CopyEngine) -> bool:
        """Whether such elements are best transposed on their way to shared memory."""
        return engine.passes_registers and 8 <= bits <= 32 and not self.reads_transposed(bits)

    def served_together(self, nbytes: int, *, is_load: bool) -> Served:
        usual = Served(range(128 // max(nbytes, 4)), 128)
        return self.served_loads.get(nbytes, usual) if is_load else usual

    @cache  # noqa: B019 (targets live for good)
    def narrowed(self, engine: str | None, *, decodes: bool) -> Target:
        """The target with that engine alone; and, if it `decodes`, with no instruction that takes scales."""
        engines = tuple(other for other in self.engines if engine in (None, other.name))
        instructions = tuple(other for other in self.instructions if not (decodes and other.scaling))
        is_same = (engines, len(instructions)) == (self.engines, len(self.instructions))
        return self if is_same else replace(self, engines=engines, instructions=instructions)
