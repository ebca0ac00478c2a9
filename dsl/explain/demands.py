"""What one launch asks of the chip: the bytes that it moves, and the instructions that its threads issue.

Both come from how often each operation runs. A loop's bounds are computed for a sample of the work items, so a causal
loop counts for half of its extent. A bound that the kernel loads from a tensor can't be known, and is guessed.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.core.index import Var, evaluate
from tilewright.core.integers import cdiv
from tilewright.interpret.functions import NUMPY_FUNCTIONS
from tilewright.interpret.memory import NUMPY_TYPES
from tilewright.ir import ops, planned_ops
from tilewright.ir.launch import Launch
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Axis, Block, Op, joined_axes
from tilewright.scheduling.choose_schedule import rough_extents
from tilewright.scheduling.summary import FUNCTION_INSTRUCTIONS

_SAMPLES = 8  # work items
_HUGE, _MOST_SHARES = 2**30, 256  # a loaded length; and the most parts that a kernel is likely to cut one into
_FUNCTIONS = FUNCTION_INSTRUCTIONS | {"rsqrt": 2, "bits": 0, "from_bits": 0, "floordiv": 20, "mod": 20}
_TO_FP4, _PREFIX_SUM, _STOCHASTIC = 6, 3, 4
_EXCHANGE = 6  # for each key, in one step of a sorting network: integer instructions, which run at half the rate
_NARROW_ACCESS = 10  # with its address and its test of the edge

_Known = dict[Any, Any]  # numbers for variables and scalars; and for an axis, the first position of its tile


@dataclass
class Demands:
    runs: defaultdict[Op | Block, float] = field(default_factory=lambda: defaultdict(float))  # in the whole launch
    guesses: dict[ops.Loop, int] = field(default_factory=dict)  # the positions that each is taken to visit
    nbytes: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by tensor
    instructions: defaultdict[Op, float] = field(default_factory=lambda: defaultdict(float))  # of all threads
    work_items: float = 0
    extents: Mapping[Axis, int] = field(default_factory=dict)  # as the cost model takes them


def find_demands(launch: Launch, values: Mapping[Var, Any], narrow: set[Plane | None]) -> Demands:
    """The planes in `narrow` are accessed an element at a time."""
    found = Demands(extents=rough_extents(launch.body, {var: x for var, x in values.items() if isinstance(x, int)}))
    for sample in range(_SAMPLES):
        _Sample((sample + 0.5) / _SAMPLES, {**values}, {**values}, found).count(launch.body, 1 / _SAMPLES)
    found.work_items = found.runs[launch.body.find(ops.Grid)[-1].blocks[0]]
    touched = defaultdict[tuple[Plane, str, bool], float](float)
    for op in launch.body.walk():
        if isinstance(op, ops.Access):
            elements = found.runs[op] * _elements(op.accessed_axes, op.constancy)
            touched[op.plane, op.tensor.name, isinstance(op, ops.Store)] += elements * op.plane.dtype.bits / 8
            found.instructions[op] = elements * (_NARROW_ACCESS if op.plane in narrow else op.plane.dtype.bits / 128)
        elif count := _instructions(op):
            constancy = op.results[0].constancy if isinstance(op, ops.Elementwise) else {}
            axes = op.result.axes if isinstance(op, ops.Elementwise) else joined_axes(op.operands)
            found.instructions[op] = found.runs[op] * count * _elements(axes, constancy)
    for (plane, name, _), nbytes in touched.items():
        # What is read again is taken to come from the cache.
        found.nbytes[name] += min(nbytes, sum(_size(item, values) for item in plane.items or [plane]))
    return found


def main_block(loop: ops.Loop) -> Block:
    """An expanded loop has a block for its prologue, its interior and each edge. The longest stands for them all."""
    return max(loop.blocks, key=lambda block: len(block.walk()))


@dataclass
class _Sample:
    """One work item, which stands for its share of them all."""

    place: float  # along each axis of the grid, from 0 to 1
    known: _Known
    most: _Known  # the same, if every length that the kernel loads were huge
    found: Demands

    def count(self, block: Block, times: float) -> None:
        self.found.runs[block] += times
        for op in block.ops:
            self.found.runs[op] += times
            for known in self.known, self.most:
                with suppress(KeyError):  # it depends on a load
                    _compute(op, known)
            if isinstance(op, ops.Load) and not op.result.axes:
                self.most[op.result] = _HUGE
            if isinstance(op, ops.Grid):
                self.count(op.blocks[0], times * math.prod(self.tiles(op, axis) for axis in op.axes))
            elif isinstance(op, ops.Loop):
                self.count(main_block(op), times * self.tiles(op, op.axis))
            elif isinstance(op, ops.Branch):
                for inner in op.blocks:
                    self.count(inner, times / 2)

    def tiles(self, op: Op, axis: Axis) -> int:
        if (positions := _positions(axis, self.known)) is None:
            positions = range(self.guess(op, axis) if isinstance(op, ops.Loop) else self.found.extents[axis])
        count = cdiv(len(positions), axis.size)
        self.known[axis] = self.most[axis] = positions.start + int(count * self.place) * axis.size
        return count

    def guess(self, loop: ops.Loop, axis: Axis) -> int:
        """The most that the kernel lets a loaded length be, or else what the cost model takes it for."""
        parts, most = loop.part.extent.low if loop.part else 1, len(_positions(axis, self.most) or ())
        length = most if axis.open and 0 < most < _HUGE // _MOST_SHARES else cdiv(self.found.extents[axis], parts)
        if (axis.open or loop.outer) and not axis.group:
            self.found.guesses[loop] = max(length * parts, self.found.guesses.get(loop, 0))
        return length


def _positions(axis: Axis, known: _Known) -> range | None:
    with suppress(KeyError):
        return range(evaluate(axis.start, known), evaluate(axis.stop, known))
    return None


def _compute(op: Op, known: _Known) -> None:
    """Only the integer scalars, of which bounds are made."""
    if isinstance(op, ops.Bind):
        known[op.var] = int(known[op.operands[0]])
    if len(op.results) != 1 or op.result.axes or any(x.dtype.is_float for x in (op.result, *op.operands)):
        return
    if isinstance(op, ops.Constant):
        known[op.result] = op.value
    elif isinstance(op, ops.Scalar):
        known[op.result] = evaluate(op.expr, known)
    elif isinstance(op, ops.Index | planned_ops.Origin):
        known[op.result] = known[op.axis]
    elif isinstance(op, ops.Cast):
        known[op.result] = known[op.operands[0]]
    elif isinstance(op, ops.Map):
        operands = [np.asarray([known[x]]).astype(NUMPY_TYPES[x.dtype]) for x in op.operands]
        with np.errstate(all="ignore"):
            known[op.result] = NUMPY_FUNCTIONS[op.function](*operands).item()


def _elements(axes: tuple[Axis, ...], constancy: Mapping[Axis, int]) -> float:
    return math.prod(axis.size / constancy.get(axis, 1) for axis in axes)


def _size(plane: Plane, values: Mapping[Var, Any]) -> int:
    """A view that repeats its elements is only as large as the memory that it spans."""
    counts, strides = ([evaluate(x, values) for x in own] for own in (plane.atoms, plane.strides))
    span = plane.atom_bytes + sum(max(0, count - 1) * stride for count, stride in zip(counts, strides, strict=True))
    return int(min(span, math.prod(counts) * plane.atom_bytes))


def _instructions(op: Op) -> float:
    """For each element."""
    match op:
        case planned_ops.SortKeys():
            depth = math.log2(op.new.size)
            return _EXCHANGE * len(op.operands) * (depth * (depth + 1) / 2 + math.log2(op.axis.size) - depth)
        case planned_ops.PrefixSum():
            return _PREFIX_SUM
        case ops.InRange() | planned_ops.Mask() | planned_ops.ZeroOutside():
            return 0  # most tiles skip their masks
        case ops.StochasticRound():
            return _STOCHASTIC
        case ops.Map():
            return _FUNCTIONS.get(op.function, 1)
        case ops.Cast():
            return _TO_FP4 if op.result.dtype.bits == 4 else (op.result.dtype != op.operands[0].dtype) / 2
        case planned_ops.DotCodes():
            return op.segment / 2
    return isinstance(op, ops.Reduction | planned_ops.Decode)
