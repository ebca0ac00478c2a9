"""Refuses a kernel whose results depend on the size of a tile, which is the schedule's to choose.

What `dependence` can't prove is tried: the kernel runs on made-up inputs with large tiles and with small ones, and two
different results are proof of a mistake. So no right kernel is refused for being clever. Experiments can miss a
mistake, so the interpreter keeps the tiles of any axis in doubt small, and it then shows on the CPU.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.checks.dependence import Dependence, Doubts, find_doubts
from tilewright.checks.experiment import SHORT, Experiment, Inputs
from tilewright.core.dtypes import BOOL, F32
from tilewright.core.errors import LanguageError
from tilewright.core.index import Var, variables
from tilewright.ir.ops import Bind, Branch, Cast, Constant, Dot, Load, Loop, Map, Reduce, Store, is_map
from tilewright.ir.program import Program
from tilewright.ir.tile import Axis, Block, Op, Value

_MOST_THRESHOLDS, _LONGEST, _LARGEST_SCALE, _NUDGE = 4, 1024, 1e6, 1 + 1e-12
_MOST_ITERATIONS, _MOST_ELEMENTS = 256, 2**24
_IF_MEANT = "If you mean one tile, fix its size with tw.chunks."
_FOLD = "Take the whole axis with `:`, fold the tiles' results in a tw.loop, or merge them with .at[]."
_NOUNS = {"add": "sum", "max": "maximum", "min": "minimum"}


def refuse_tile_dependence(program: Program, values: Mapping[Var, Any]) -> None:
    doubts = find_doubts(program.body)
    program.doubtful_axes = tuple(dict.fromkeys(axis.name for axis in doubts.axes))
    _refuse_reduced_bounds(program.body, doubts)
    if not doubts.stores:
        return
    # Rounding a running value is part of reordering its sum. Rounding by one tile's own scale is not.
    casts = [op for op in program.body.find(Cast) if op.result.dtype.is_float and op.result.dtype.bits <= 8]
    rounding = {op for op in casts if (own := doubts.values[op.result].values()) and not any(x.is_carried for x in own)}

    def spoiled(first: Experiment, second: Experiment) -> list[Store]:
        planes = {op: [x for y in op.tensor.items or [op.tensor] for x in y.planes] for op in doubts.stores}
        differing = {plane for plane in {x for own in planes.values() for x in own} if first.differs(second, plane)}
        return [op for op, own in planes.items() if differing.intersection(own)]

    for inputs, sizes in _trials(program, doubts, values):
        large = dict.fromkeys(sizes, inputs.length)
        with suppress(ZeroDivisionError), np.errstate(all="ignore"):  # of made-up sizes
            first = Experiment(program, inputs, large, rounding)
            if not spoiled(first, Experiment(program, inputs, sizes, rounding)):
                continue
            # A result that a nudge of the inputs changes too is rounding noise, as a quantized residual may be.
            noisy = spoiled(first, Experiment(program, replace(inputs, scale=inputs.scale * _NUDGE), large, rounding))
            for axis in sizes:  # the first whose smaller tiles show it
                second = Experiment(program, inputs, large := large | {axis: sizes[axis]}, rounding)
                if stores := [op for op in spoiled(first, second) if op not in noisy]:
                    store = next((op for op in stores if axis in doubts.stores[op]), stores[0])
                    raise _refusal(program.body, doubts, store, axis, first, second)


def _refuse_reduced_bounds(body: Block, doubts: Doubts) -> None:
    """Such a loop is right only with masks that match, and no experiment can show that they always do."""
    ends = {var: op for op in body.find(Loop) for var in variables(op.axis.start, op.axis.stop)}
    for bind in (op for op in body.find(Bind) if op.var in ends):
        for axis, cause in doubts.values.get(bind.operands[0], {}).items():
            if isinstance(source := cause.source, Reduce | Dot):
                used = f"a {_NOUNS[source.function]} over one tile of {axis}"
                remedy = f"Give each row its own, as in tw.loop(n, stop={axis}.index + 1) or stop=lens[{axis}]."
                fact = f"A bound of this loop comes from {used}, whose size is the schedule's."
                raise LanguageError(fact, f"{remedy} That needs no mask.", ends[bind.var].location)


def _trials(program: Program, doubts: Doubts, values: Mapping[Var, Any]) -> Iterator[tuple[Inputs, dict[Axis, int]]]:
    """Inputs, and the small tiles to try them with. Those that a kernel's own comparisons call for come last."""
    axes, seeds = doubts.axes, itertools.count()
    length = max(2, min(SHORT, int(_MOST_ITERATIONS ** (1 / _depth(program.body, axes)))))
    extents = {var for tensor in program.tensors for var in tensor.shape}
    addresses = {x for tensor in program.tensors for plane in tensor.planes for x in (plane.pointer, *plane.strides)}
    scalars = [var for var in program.parameters if var not in extents and var not in addresses]

    def trial(sizes: tuple[int, ...], *, length: int = length, **options: Any) -> tuple[Inputs, dict[Axis, int]]:
        seed = next(seeds)
        made_up = {var: (seed + i) % 4 * (0.75 if var.type == F32 else 1) for i, var in enumerate(scalars)}
        numbers = made_up if seed % 2 else {var: values[var] for var in scalars}
        return Inputs(seed, numbers, length, **options), dict(zip(axes, itertools.cycle(sizes)))

    yield trial((1,))
    yield trial((2, 4), is_positive=True, extent=256)
    if (factor := _least_factor(program.body)) < 1 / _LONGEST:  # an addend would hide what it scales
        yield trial((1,), scale=min(1 / factor, _LARGEST_SCALE))
        yield Inputs(next(seeds), dict.fromkeys(scalars, 0), length), dict.fromkeys(axes, 1)
    if scalars and program.body.find(Branch):
        yield trial((4, 1), is_positive=True)
        yield trial((1, 2))
    if (thresholds := _thresholds(program.body, doubts)) is None:
        return
    for sizes in (1,), (2, 1), (1, 4):
        yield trial(sizes, has_ties=True)
        yield trial(sizes, outlier=0)
    yield trial((1,), scale=30)
    for threshold in thresholds[:_MOST_THRESHOLDS]:
        yield trial((1,), outlier=threshold)
        yield trial((1, 2), outlier=threshold)
        if 1 / _LARGEST_SCALE < abs(threshold) < _LARGEST_SCALE:
            yield trial((1,), scale=abs(threshold))
    if counts := [int(abs(x)) for x in thresholds if length / 2 < abs(x) <= _LONGEST]:  # of elements, or a position
        long = 3 * max(counts) + 1
        shapes = {value.axes for value in doubts.values}
        if all(math.prod(long if x in axes else max(x.size, SHORT) for x in own) <= _MOST_ELEMENTS for own in shapes):
            yield trial((long // 4 + 1, long // 5 + 1), length=long)


def _least_factor(body: Block) -> float:
    sizes = {op.result: abs(op.value) for op in body.find(Constant) if op.value and op.result.dtype.is_float}
    return min((sizes.get(x, 1) for op in body.walk() if is_map(op, "mul") for x in op.operands), default=1)


def _depth(block: Block, axes: list[Axis]) -> int:
    """The most of `axes` that lie inside one another."""
    nests = [(op.named_axes, inner) for op in block.ops for inner in op.blocks]
    return max((sum(axis in axes for axis in own) + _depth(inner, axes) for own, inner in nests), default=0)


def _thresholds(body: Block, doubts: Doubts) -> list[float] | None:
    """The numbers that values in doubt are compared with or clamped to. None if they are in no such operation."""
    definitions, found = body.definitions(), dict[float, None]()

    def constants(op: Op) -> list[float]:
        sources = [definitions.get(operand) for operand in op.operands]
        return [float(source.value) for source in sources if isinstance(source, Constant)]

    ops = [op for op in body.find(Map) if doubts.values[op.result]]
    decisive = [op for op in ops if op.result.dtype == BOOL or (op.function in ("min", "max") and constants(op))]
    if not decisive and not any(doubts.values.get(op.operands[0]) for op in body.find(Branch)):
        return None
    # What a reduction counts has been compared before it, and a position may be moved before it is compared.
    others = [op for op in body.find(Map) if op.result.dtype == BOOL]
    for op in *decisive, *others, *(op for op in ops if op.function in ("add", "sub")):
        is_nan_test = op.function in ("eq", "ne") and op.operands[0] is op.operands[1]
        found |= dict.fromkeys([math.nan] if is_nan_test else constants(op))
    return [x for x in found if x and not _LARGEST_SCALE < abs(x) < math.inf]  # larger ones would drown the rest


def _refusal(
    body: Block, doubts: Doubts, store: Store, axis: Axis, first: Experiment, second: Experiment
) -> LanguageError:
    cause, carried = doubts.stores[store].get(axis, Dependence(store)), None
    for loop in (op for op in body.find(Loop) if op.axis is axis and cause.is_carried):
        for result, parameter, final in zip(loop.results, loop.blocks[0].parameters, loop.blocks[0].yields):
            if not carried and axis in doubts.values[result] and first.ends_differently(second, result):
                cause, carried = doubts.values[result][axis], (parameter, final)
    op, (fact, remedy) = cause.culprit or cause.source, _explain(cause, axis)
    if isinstance(op, Loop) and carried:
        (fact, remedy), op = _explain_carried(op, carried[0]), body.definitions().get(carried[1], op)
    fact += f", so what {store.location} stores to {store.tensor} depends on the size of {axis}'s tiles."
    return LanguageError(fact, f"{remedy} {_IF_MEANT}", op.location)


def _explain(cause: Dependence, axis: Axis) -> tuple[str, str]:
    source, culprit = cause.source, cause.culprit or cause.source
    if isinstance(source, Reduce | Dot):
        place = f" ({source.location})" * (source.location != culprit.location)
        used = f"a {_NOUNS.get(source.function)} over one tile of {axis}{place}"
        if is_map(culprit, "add", "sub") and source.function == "add":
            return f"This adds to {used}, once for every tile", f"Add it once, outside the loop over {axis}. {_FOLD}"
        if isinstance(culprit, Branch):
            return f"This branches on {used}", f"To skip tiles, give tw.loop a start or a stop for each row. {_FOLD}"
        return f"This uses {used}", _FOLD
    if isinstance(source, Load):
        return f"This reads what other positions of {axis} write", "Write to another tensor, or use .cumsum."
    if isinstance(source, Loop):
        return f"What this loop carries changes with each tile of {axis}", _FOLD
    return f"This takes effect once for every tile of {axis}", f"Reduce over {axis} first, or do it only once."


def _explain_carried(loop: Loop, parameter: Value) -> tuple[str, str]:
    name, axis = parameter.name, loop.axis
    if not loop.blocks[0].users()[parameter]:
        return f"{name} keeps only what the last tile of {axis} gives", f"Fold every tile into it, as in {name} += ..."
    fact = f"{name} ends with another value when {axis} is cut differently"
    return fact, "Check how this joins a tile to the earlier ones."
