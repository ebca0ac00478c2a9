"""What is known of a kernel before any size is. Schedules are drawn up from this."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tilewright.analysis.axes import axes_in, segments_along
from tilewright.analysis.default_layouts import followers
from tilewright.analysis.dependences import is_chain
from tilewright.analysis.early_loads import EarlyLoads, serial_loops
from tilewright.analysis.matmuls import Matmul, find_matmuls, orient, summed_sides
from tilewright.analysis.operands import Operand
from tilewright.analysis.splits import can_split, fits_cluster, outer_loops, streamed_loop, summing_loop
from tilewright.analysis.whole_sizes import whole_sizes
from tilewright.core.schedule import Schedule
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Cast, Dot, Grid, Load, Loop, Map, Reduce, Store
from tilewright.ir.program import Program
from tilewright.ir.tile import Axis, Value, joined_axes
from tilewright.ir.tiling import parts
from tilewright.passes.loops.align_ranges import align_ranges
from tilewright.passes.loops.loop_long_axes import loop_long_axes
from tilewright.passes.plan import start_plan
from tilewright.passes.tile.expand_formats import expand_formats
from tilewright.passes.tile.name_whole_axes import name_whole_axes
from tilewright.passes.tile.promote_scales import promote_scales
from tilewright.passes.tile.simplify import simplify
from tilewright.targets import Target

# What a thread issues for an element, where that isn't one instruction.
FUNCTION_INSTRUCTIONS = {"exp2": 2, "exp": 6, "div": 6}
FUNCTION_INSTRUCTIONS |= dict.fromkeys(("tanh", "sigmoid", "erf", "log", "log2", "sin", "cos", "sqrt"), 14)
_INSTRUCTIONS = FUNCTION_INSTRUCTIONS | {"select": 0, "cast": 0, "store": 3}  # selects are masks, which most tiles skip
_FEW_GROUPS = 16
_STAND_IN_SIZE = 32  # no longer than the blocks whose scales are promoted or native


@dataclass(frozen=True, eq=False)
class Chain:
    """A loop in which one matmul's result becomes another's operand, as in attention."""

    instructions: tuple[tuple[tuple[Axis, ...], float], ...]  # between them: so many for each element of those axes
    loads: tuple[Load, ...]  # that feed no matmul
    rows: Axis | None  # that have bounds of their own


@dataclass(frozen=True, eq=False)
class OrientedMatmul:
    """With its operands on their sides of the instruction."""

    rows: Operand
    columns: Operand
    k: Axis
    batch: tuple[Axis, ...]
    loops: tuple[Axis, ...]  # around it
    summed: tuple[bool, bool]  # later on, along its rows and along its columns
    follows_rows: bool  # its K is another matmul's rows
    resident: tuple[Operand, ...]  # those that its loop loads only once, or that another of its operands contains
    chain: Chain | None  # if matmuls feed each other in its loop

    @property
    def is_by_small_matrix(self) -> bool:
        """Whether one tile holds all of the columns' operand, as it does of a Hadamard matrix."""
        return self.k.whole and bool(self.columns.axis and self.columns.axis.whole)


@dataclass(eq=False)
class KernelSummary:
    target: Target
    launch: Launch
    matmuls: list[Matmul]

    @cached_property
    def axes(self) -> list[Axis]:
        return axes_in(self.launch.body)

    @cached_property
    def grid(self) -> list[Axis]:
        return [axis for op in self.launch.body.find(Grid) for axis in op.axes]

    @cached_property
    def segments(self) -> dict[Axis, int]:
        return segments_along(self.launch.body.walk())

    @cached_property
    def accesses(self) -> list[Access]:
        """The loads and stores of tiles of data. Those of scales are too small to count."""
        accesses = self.launch.body.find(Load, Store)
        return [op for op in accesses if op.plane is op.tensor.data and op.accessed_axes]

    @cached_property
    def serial(self) -> dict[Loop, EarlyLoads]:
        return serial_loops(self.launch)

    @cached_property
    def split_axes(self) -> list[Axis]:
        """Those of its outer loops, if `split_k` would share all of them."""
        loops = outer_loops(body := self.launch.body)
        return [loop.axis for loop in loops] if all(can_split(loop, body) for loop in loops) else []

    def worth_splitting(self, extents: Mapping[Axis, int]) -> list[Axis]:
        """Ragged groups may overlap, so a workspace has every row once for each. That suits only a few small ones."""
        groups = [extents[axis.group[0]] for axis in self.grid if axis.group]
        return [] if groups and (self.matmuls or max(groups) > _FEW_GROUPS) else self.split_axes

    @cached_property
    def joined(self) -> list[Value]:
        """What those loops carry."""
        return [x for loop in outer_loops(self.launch.body) if self.split_axes for x in loop.results]

    @cached_property
    def can_stream(self) -> bool:
        """Whether stream-K can deal its loop to persistent blocks, one to a multiprocessor."""
        return self.target.specializes_warps and bool(streamed_loop(self.launch.body))

    def sums_in_cluster(self, cluster: int, split: int) -> bool:
        return cluster == 1 and fits_cluster(self.target, split) and self._has_summing_loop

    @cached_property
    def _has_summing_loop(self) -> bool:
        return bool(summing_loop(self.launch.body))

    @cached_property
    def oriented(self) -> dict[bool, tuple[OrientedMatmul, ...]]:
        """The matmuls, without and with `swap`."""
        loops = [(op, set(op.walk())) for op in self.launch.body.find(Loop)]
        chains = {loop: self._chain(loop) for loop, _ in loops}

        def record(matmul: Matmul, sides: dict[Matmul, tuple[Operand, Operand]]) -> OrientedMatmul:
            around, pair = [loop for loop, inside in loops if matmul.op in inside], sides[matmul]
            follows_rows = any(matmul.k in parts(rows.axis) for rows, _ in sides.values())
            chain = chains[around[-1]] if around else None
            resident = tuple(x for x in pair if around and self._is_resident(x, around[-1]))
            axes, summed = tuple(loop.axis for loop in around), summed_sides([pair], self.launch)
            return OrientedMatmul(*pair, matmul.k, matmul.batch, axes, summed, follows_rows, resident, chain)

        pairs = {swap: orient(self.matmuls, swap, self.target) for swap in (False, True)}
        return {swap: tuple(record(matmul, sides) for matmul in sides) for swap, sides in pairs.items()}

    def _chain(self, loop: Loop) -> Chain | None:
        (body,) = loop.blocks
        dots = body.own(Dot)
        products = followers(body, {*body.parameters, *(op.result for op in dots)})
        if not is_chain(loop):
            return None
        between = [op for op in body.own(Map, Cast, Reduce, Store) if products.intersection(op.operands)]
        counts = Counter[tuple[Axis, ...]]()
        for op in between:
            counts[joined_axes(op.operands)] += _INSTRUCTIONS.get(op.function if isinstance(op, Map) else op.name, 1)
        fed = {load for x in self.matmuls for load in (*x.left.loads, *x.right.loads)}
        loads = tuple(op for op in body.own(Load) if op not in fed and len(op.result.axes) > 1)
        return Chain(tuple(counts.items()), loads, loop.rows)

    def _is_resident(self, operand: Operand, loop: Loop) -> bool:
        own = loop.blocks[0].own(Load)

        def is_contained(load: Load) -> bool:
            wider = (x for x in own if x.plane is load.plane and x.positions == load.positions)
            return any(x.index[:-1] == load.index[:-1] and _width(x) > _width(load) for x in wider)

        return bool(operand.loads) and all(load not in own or is_contained(load) for load in operand.loads)


def _width(load: Load) -> int:
    return axis.extent.low if (axis := load.index[-1].axis) and axis.whole else 0


@lru_cache(maxsize=256)
def summarize_kernel(program: Program, target: Target) -> KernelSummary:
    plan = start_plan(program, target, Schedule(), program.location)
    (launch,) = plan.launches
    for step in name_whole_axes, simplify, loop_long_axes:
        step(launch, plan)
    for axis in (axis for axis in axes_in(launch.body) if axis.is_scheduled):
        axis.size = _STAND_IN_SIZE
    for axis, size in whole_sizes(launch, target).items():
        axis.size = size
    for step in expand_formats, align_ranges, promote_scales, simplify:
        step(launch, plan)
    return KernelSummary(target, launch, find_matmuls(launch, target, is_sized=False))
