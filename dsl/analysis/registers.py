"""Estimates the registers that a computing thread needs. Schedules are ranked by it, and roles trade by it."""

from collections.abc import Iterable
from functools import cache

from tilewright.analysis.dependences import find_chains
from tilewright.analysis.early_loads import find_early_loads
from tilewright.analysis.vectors import global_order, local_width
from tilewright.core.dtypes import elements_a_word
from tilewright.core.integers import cdiv
from tilewright.core.layouts import Layout
from tilewright.ir.launch import SUBTILE_REGISTERS, Launch
from tilewright.ir.ops import Access, Constant, Load, Loop
from tilewright.ir.planned_ops import Await, LocalLoad, LocalStore, Mma, Tallied, TmemLoad
from tilewright.ir.tile import Block, Op, Value
from tilewright.targets.model import Target

_BOOKKEEPING = 28  # for addresses, counters and barriers
_LOCAL_STORES = 16  # for the addresses of an operand that the threads put in shared memory
_TMEM_LOADS = 48  # where a loop reads tensor memory, since ptxas loads the next subtile early
_FEW = 4
_SPREAD_EIGHTHS = 5  # of an operand that are held at once, if its reads are spread among the instructions
_ADDRESSES = 48  # the most for one load


def estimate_registers(launch: Launch, target: Target) -> int:
    body, threads = launch.body, launch.warps * target.lanes
    looped = {op for loop in body.find(Loop) for op in loop.walk()}
    chained = {op for loop in find_chains(body) for op in loop.walk()}
    total = _BOOKKEEPING + _Liveness(body, target, chained).peak(body, set())
    total += sum(op.result.register_layout.registers for op in body.own(Tallied))
    total += _LOCAL_STORES * any(op.feeds_mma and op not in chained for op in body.find(LocalStore))
    total += _TMEM_LOADS * any(isinstance(op, TmemLoad) for op in looped)
    # Vendors' compilers keep the addresses of a loop's own loads in registers, from one iteration to the next.
    for load in (op for op in looped if isinstance(op, Load) and op.result.axes):
        layout, width = global_order(load, load.result.register_layout)
        total += min(_ADDRESSES, 2 * layout.registers // width)
    for loop in (loop for loop in body.find(Loop) if loop.unroll > 1):
        loads = find_early_loads(loop.blocks[0], launch.stored()).loads
        total += 2 * loop.unroll * sum(map(loaded_words, loads))
        total += 2 * loop.unroll * len({op.plane for op in loop.blocks[0].find(Access)})  # each step's offsets
    for ring in launch.rings:
        total += max(sum(op.box.engine.cost(op.box, threads)[1] for op in channel) for channel in ring.channels)
    return total


def loaded_words(load: Load) -> int:
    """The registers that it fills. A word holds only what one access brings."""
    layout, width = global_order(load, load.result.register_layout.coarsen(load.result.constancy))
    return layout.registers // min(width, elements_a_word(load.result.dtype))


def headroom(launch: Launch, target: Target) -> int:
    """A loop with a softmax spills if its estimate comes closer than this to what the launch gives each thread.

    Where operands aren't streamed, the vendor's compiler loads the operands of several matmuls early.
    """
    return (12 if launch.is_specialized or target.streams_operands else 64) * bool(find_chains(launch.body))


def fused_inputs(op: Op, definitions: dict[Value, Op]) -> tuple[set[Value], set[Value]]:
    """The held values that `op` needs, and the fused ones that it computes from them."""
    held, fused, pending = set[Value](), set[Value](), list(op.operands)
    while pending:
        source = definitions.get(value := pending.pop())
        if source and source.is_fused:
            pending += source.operands if value not in fused else []
            fused.add(value)
        elif not isinstance(source, Constant):
            held.add(value)
    return held, fused


class _Liveness:
    def __init__(self, body: Block, target: Target, chained: set[Op]) -> None:
        """Between matmuls the threads work in place, on a few elements at a time."""
        self.chained, mmas = chained, body.find(Mma) if target.takes_hints else []
        self.spread = {x for op in mmas if op not in chained for x in op.multiplied if len(op.multiplied) == 2}
        self.definitions, self.target, self.size = body.definitions(), target, cache(self._size)

    def _size(self, value: Value) -> int:
        if not isinstance(value.layout, Layout) or not (value.axes or value.dtype.is_float):  # a warp shares integers
            return 0
        count, packed = value.layout.coarsen(value.constancy).registers, elements_a_word(value.dtype)
        op = self.definitions.get(value)
        if isinstance(op, LocalLoad) and (width := local_width(op, self.target)) < packed:
            # A word holds only what one access brings, and so many accesses need addresses of their own.
            return cdiv(count, width) + min(_ADDRESSES, count // width // 2)
        if isinstance(op, LocalLoad) and value in self.spread:
            return cdiv(count, packed) * _SPREAD_EIGHTHS // 8
        is_read_late = isinstance(op, LocalLoad) and op in self.chained and len(value.axes) == 1
        return min(cdiv(count, packed), _FEW) if is_read_late else cdiv(count, packed)

    def words(self, values: Iterable[Value]) -> int:
        return sum(map(self.size, values))

    def peak(self, block: Block, live: set[Value]) -> int:
        """The most registers in use at once. On return, `live` holds what the block needs from before it."""
        live.update(block.yields)
        # A running matmul reads an operand that one stage hands to the next, until its registers are refilled.
        running = {x for op in block.own(Mma) if op.is_asynchronous for x in op.multiplied}
        refills = {value: x for x, value in zip(block.parameters, block.yields, strict=False) if x in running}
        peak = self.words(live)
        # A wait for the matmul before the last names sums that the last has taken over.
        for op in (x for x in reversed(block.ops) if not (x.is_fused or (isinstance(x, Await) and not x.is_read))):
            held, fused = fused_inputs(op, self.definitions)
            after = self.words(live.union(op.results))
            live.difference_update(op.results)
            for inner, inside in [(inner, set(live)) for inner in op.blocks]:
                for _ in range(2 if isinstance(op, Loop) else 1):  # what a loop reads from outside lives through it
                    peak = max(peak, self.peak(inner, inside))
                    inside.difference_update(inner.parameters)
                live.update(inside)
            live.update(filter(self.size, held))
            if isinstance(op, Mma) and op.results:
                tiling, unit, adds = op.tiling, op.tiling.instruction.unit, bool(op.added)
                pieces = tiling.count(tiling.k) if self.target.streams_operands else tiling.subtiles
                passing = self.words(fused.intersection(op.multiplied)) * min(2, pieces) // pieces
                passing += tiling.instruction.acc.registers * bool(adds and tiling.instruction.longest_sum)
                passing += tiling.acc.registers * (op.scale_blocks if unit.is_asynchronous else bool(op.scale_blocks))
                peak = max(peak, max(after, self.words(live.union(op.results[adds:]))) + passing)
            else:
                passing = min(self.words(fused), _FEW if op in self.chained else SUBTILE_REGISTERS)
                peak = max(peak, max(after, self.words(live)) + passing)
            live.update(refills[x] for x in op.results if x in refills)
        return peak
