"""Proves, where it can, that what a kernel stores doesn't depend on how its extents are cut into tiles.

An elementwise value doesn't. A reduction over a tile does, but a fold or a merge by the same function makes it whole
again, and so do linear steps on the way for a sum. Any other use is a doubt. It may be a mistake, or an identity such
as online softmax's; `tile_sizes` finds out which.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tilewright.analysis.folds import Fold, find_folds
from tilewright.ir import ops
from tilewright.ir.tile import Axis, Block, Op, Subscript, Value

_IDEMPOTENT = ("min", "max")


@dataclass(frozen=True)
class Dependence:
    """How a value depends on the tiles of one axis."""

    source: Op  # the reduction, the loop or the load with which that began
    function: str | None = None  # set while the value is still that reduction, over the tile, of elements that don't
    culprit: Op | None = None  # what ended that, if not the source
    is_carried: bool = False  # it also depends on earlier tiles

    def lost_at(self, op: Op) -> "Dependence":
        return replace(self, function=None, culprit=op) if self.function else self


Dependences = dict[Axis, Dependence]
_Target = tuple[tuple[Subscript, ...], bool]  # a store's index, and whether its positions come from data


@dataclass
class Doubts:
    values: dict[Value, Dependences] = field(default_factory=dict)
    stores: dict[ops.Store, Dependences] = field(default_factory=dict)  # only those that have some

    @property
    def axes(self) -> list[Axis]:
        return list(dict.fromkeys(axis for found in self.stores.values() for axis in found))


def find_doubts(body: Block) -> Doubts:
    analysis = _Analysis(body)
    analysis.visit(body, {}, [])
    return analysis.doubts


def _lost(op: Op, groups: Iterable[Dependences]) -> Dependences:
    """All of the dependences, of which `op` makes nothing that a fold could finish."""
    found: Dependences = {}
    for axis, own in (pair for group in groups for pair in group.items()):
        first = found.setdefault(axis, own.lost_at(op))
        found[axis] = replace(first, is_carried=first.is_carried or own.is_carried)
    return found


class _Analysis:
    def __init__(self, body: Block) -> None:
        self.doubts, self.definitions = Doubts(), body.definitions()
        self.stores: dict[Op, dict[str, dict[_Target, None]]] = {}  # inside each grid and loop, by tensor
        for scope in body.find(ops.Grid, ops.Loop):
            own = self.stores[scope] = {}
            for store in scope.blocks[0].find(ops.Store):
                own.setdefault(store.tensor.name, {})[store.index, self.is_gather(store)] = None

    def of(self, value: Value) -> Dependences:
        return self.doubts.values.get(value, {})

    def visit(self, block: Block, control: Dependences, around: list[tuple[Axis, Op]]) -> Dependences:
        """`control` decides whether the block runs. Returns that, with what its ranges and list items depend on."""
        for op in block.ops:
            if isinstance(op, ops.Grid):
                self.visit(op.blocks[0], control, around + [(axis, op) for axis in op.axes if not axis.each])
            elif isinstance(op, ops.Loop):
                self.loop(op, control, around)
            elif isinstance(op, ops.Branch):
                own = _lost(op, [control, self.of(op.operands[0])])
                ends = [self.visit(inner, own, around) for inner in op.blocks]
                for result, *sources in zip(op.results, *(inner.yields for inner in op.blocks)):
                    self.doubts.values[result] = _lost(op, [*ends, *map(self.of, sources)])
            elif isinstance(op, ops.Bind | ops.Pick):
                control = _lost(op, [control, self.of(op.operands[0])])
            elif isinstance(op, ops.Store):
                self.store(op, control, [axis for axis, _ in around])
            elif isinstance(op, ops.Load):
                self.doubts.values[op.result] = self.load(op, control, around)
            else:
                self.doubts.values[op.result] = self.compute(op)
        return control

    def compute(self, op: Op) -> Dependences:
        found = _lost(op, map(self.of, op.operands))
        for axis in found:
            own = [self.of(operand).get(axis) for operand in op.operands]
            first, *others = filter(None, own)
            if axis not in op.result.axes and all(x.function == first.function for x in others):
                found[axis] = first if _commutes(op, first.function, [*map(bool, own)]) else found[axis]
        if isinstance(op, ops.Reduce | ops.Dot) and not (axis := op.axis.parent or op.axis).whole:
            fresh = Dependence(op, op.function)
            found[axis] = found[axis].lost_at(op) if axis in found else fresh
        return found

    def load(self, op: ops.Load, control: Dependences, around: list[tuple[Axis, Op]]) -> Dependences:
        """Memory carries values too, unless each position of an axis reads only what it writes."""
        found = _lost(op, [*map(self.of, op.operands), *[control] * bool(op.tensor.items)])
        for axis, scope in around:
            own = [(d, entry) for d, entry in enumerate(op.index) if entry.axis is axis]
            stores = self.stores[scope].get(op.tensor.name, ())
            others = [is_gather for index, is_gather in stores if not any(index[d] == entry for d, entry in own)]
            # Where positions come from data, only the data can tell.
            if not all(others) and not self.is_gather(op):
                found.setdefault(axis, Dependence(op, is_carried=True))
        return found

    def is_gather(self, access: ops.Access) -> bool:
        seen, pending = set[Value](), list(access.positions)
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                if not (op := self.definitions.get(value)) or isinstance(op, ops.Load | ops.Loop | ops.Branch):
                    return True
                pending += op.operands
        return False

    def store(self, op: ops.Store, control: Dependences, around: list[Axis]) -> None:
        found = _lost(op, [control, *map(self.of, op.operands[1:])])
        own, function = self.of(op.operands[0]), op.merge
        spanned = {axis.parent or axis for axis in op.accessed_axes}
        repeating = [axis for axis in around if axis not in spanned]
        for axis in dict.fromkeys([*own, *repeating]):
            if axis not in own and function == "add":
                found.setdefault(axis, Dependence(op))
            elif axis in own and not (function and own[axis].function == function and axis in repeating):
                found.setdefault(axis, own[axis].lost_at(op))
        if found:
            self.doubts.stores[op] = found

    def loop(self, op: ops.Loop, control: Dependences, around: list[tuple[Axis, Op]]) -> None:
        (body,), axis, values = op.blocks, op.axis, self.doubts.values
        folds, carried = find_folds(op), {} if axis.each else {axis: Dependence(op, is_carried=True)}
        # Nothing sees a fold before the loop ends. The others depend on whatever reaches them in any number of
        # iterations.
        others = [(x, y, z) for x, y, z, fold in zip(body.parameters, op.operands, body.yields, folds) if not fold]
        values |= {parameter: _lost(op, [carried, self.of(initial)]) for parameter, initial, _ in others}
        while True:
            end = self.visit(body, control, around + [(axis, op)] * (not axis.each))
            grown = {parameter: _lost(op, [values[parameter], self.of(final)]) for parameter, _, final in others}
            if all(found.keys() == values[parameter].keys() for parameter, found in grown.items()):
                break
            values |= grown
        for result, initial, final, fold in zip(op.results, op.operands, body.yields, folds):
            own = self.folded(fold, axis, initial) if fold else _lost(op, [carried, self.of(final), self.of(initial)])
            values[result] = own | _lost(op, [end])

    def folded(self, fold: Fold, own: Axis, initial: Value) -> Dependences:
        is_neutral = ops.is_zero(self.definitions.get(initial)) and not self.of(initial)
        parts = [(op, self.of(term)) for op, term in fold.steps if term]
        found: Dependences = {}
        for axis in dict.fromkeys([*[own] * (not own.each), *self.of(initial), *(x for _, y in parts for x in y)]):
            first = [(fold.steps[0].op, self.of(initial))] * (axis is not own and not is_neutral)
            terms = [(op, dependences.get(axis)) for op, dependences in (*first, *parts)]
            for op, term in terms:
                if term.function != fold.function if term else fold.function not in (*_IDEMPOTENT, "and", "or"):
                    source = term or next((x for _, x in terms if x and axis is not own), Dependence(op))
                    found.setdefault(axis, replace(source.lost_at(op), is_carried=source.is_carried or axis is own))
            if axis is not own:
                found.setdefault(axis, next(term for _, term in terms if term))
        return found


def _commutes(op: Op, function: str | None, partial: list[bool]) -> bool:
    """Whether `op` of reductions by `function`, in the operands that are `partial`, is itself such a reduction."""
    own = op.function if isinstance(op, ops.Map | ops.Reduce | ops.BlockMax) else None
    if isinstance(op, ops.Relabel | ops.Slice) or (isinstance(op, ops.Reduce) and own == function):
        return True
    if isinstance(op, ops.Cast):
        return op.result.dtype.bits >= 16 and (op.result.dtype.is_float or not op.operands[0].dtype.is_float)
    if function in _IDEMPOTENT:
        return own == function
    if own in ("add", "sub", "neg"):
        return function == "add" and isinstance(op, ops.Map) and all(partial)
    is_product = (isinstance(op, ops.Dot) or own == "mul") and sum(partial) == 1
    return function == "add" and (is_product or (own == "div" and not partial[1]))
