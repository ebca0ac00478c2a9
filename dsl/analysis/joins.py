"""How the values that a loop carries can be joined, if parts of it run apart.

total += x[m, n].sum(1)                                           a fold, by any associative function
new = tw.maximum(top, x[m, n].max(1))                             an extreme, which these two may follow:
total = total * tw.exp(top - new) + tw.exp(x - new).sum(1)        a sum of weights that are relative to it
at = tw.where(x[m, n].max(1) > top, x[m, n].argmax(1), at)        what came with it
"""

import math
from typing import NamedTuple

from tilewright.analysis.folds import find_folds
from tilewright.ir.ops import Cast, Constant, Dot, Loop, Map, Reduce, is_map, is_zero
from tilewright.ir.tile import Op, Value


class Folded(NamedTuple):
    function: str


class Extremum(NamedTuple):
    """Other values may depend on it. It is the `function` of itself and `term`."""

    function: str
    term: Value


class Weighted(NamedTuple):
    """Its terms are proportional to `power(-factor * extremum)`."""

    extremum: int  # the position of that
    power: str
    factor: Value | None


class Chosen(NamedTuple):
    """It changes where the extremum at that position does."""

    extremum: int


Join = Folded | Extremum | Weighted | Chosen


def find_joins(loop: Loop, definitions: dict[Value, Op]) -> list[Join] | None:
    """One for each carried value, if all have one and nothing else in the loop depends on them."""
    (body,), folds = loop.blocks, find_folds(loop, nested=True)
    carried = {value for value, fold in zip(body.parameters, folds, strict=True) if not fold}
    for op in body.ops:
        used = [x for inner in op.walk() for x in (*inner.operands, *(y for own in inner.blocks for y in own.yields))]
        if carried.intersection(used):
            if op.blocks or op.has_effect:
                return None
            carried.update(op.results)
    if any(fold and final in carried for fold, final in zip(folds, body.yields, strict=True)):
        return None  # as a sum of running maxima is: a part wouldn't know its terms
    finder = _Finder(loop, definitions, carried)
    found = [Folded(fold.function) if fold else finder.join(i) for i, fold in enumerate(folds)]
    return [join for join in found if join] if all(found) else None


class _Finder:
    def __init__(self, loop: Loop, definitions: dict[Value, Op], carried: set[Value]) -> None:
        """`carried` are the values that depend on an earlier iteration, other than by a fold."""
        self.loop, (self.body,), self.definitions, self.carried = loop, loop.blocks, definitions, carried
        positions = (i for i, value in enumerate(self.body.parameters) if value in carried)
        self.extrema = {i: own for i in positions if (own := self._extremum(i))}

    def join(self, position: int) -> Join | None:
        followers = (find(position, i) for i in self.extrema for find in (self._chosen, self._weighted))
        return self.extrema.get(position) or next(filter(None, followers), None)

    def _operands(self, value: Value, *functions: str) -> list[Value]:
        return op.operands if is_map(op := self.definitions.get(value), *functions) else []

    def _extremum(self, position: int) -> Extremum | None:
        old, op = self.body.parameters[position], self.definitions.get(self.body.yields[position])
        if is_map(op, "max", "min") and old in op.operands:
            terms = [x for x in op.operands if x not in self.carried]
            return Extremum(op.function, terms[0]) if terms else None
        if is_map(op, "select") and op.operands[2] is old and (term := op.operands[1]) not in self.carried:
            compared = self._operands(op.operands[0], "lt")
            if {*compared} == {old, term} and self._starts_as_number(position):
                return Extremum("max" if compared[0] is old else "min", term)
        return None

    def _starts_as_number(self, position: int) -> bool:
        """A comparison with NaN never holds, though a maximum skips it."""
        start = self.definitions.get(value := self.loop.operands[position])
        return not value.dtype.is_float or (isinstance(start, Constant) and not math.isnan(start.value))

    def _chosen(self, position: int, extremum: int) -> Chosen | None:
        operands, (function, term) = self._operands(self.body.yields[position], "select"), self.extrema[extremum]
        if operands[2:] != [self.body.parameters[position]] or operands[1] in self.carried:
            return None
        old, new = self.body.parameters[extremum], self.body.yields[extremum]
        compared = self._operands(operands[0], "lt")[:: 1 if function == "max" else -1]
        return Chosen(extremum) if compared in ([old, term], [old, new]) and self._starts_as_number(extremum) else None

    def _weighted(self, position: int, extremum: int) -> Weighted | None:
        running, old = self.body.parameters[position], self.body.parameters[extremum]
        terms = self._terms(self.body.yields[position])
        kept = next((x for x in terms if running in self._operands(x, "mul")), None)
        if not kept or self.extrema[extremum].function != "max":
            return None
        first, second = self._operands(kept, "mul")
        if not (decay := self._power(second if first is running else first, extremum)):
            return None
        join, exponent = decay
        terms.remove(kept)
        is_decay = exponent is old or {*self._operands(exponent, "mul")} == {old, join.factor}
        return join if is_decay and all(self._is_weight(x, join) for x in terms) else None

    def _terms(self, value: Value) -> list[Value]:
        return [term for x in self._operands(value, "add") for term in self._terms(x)] or [value]

    def _power(self, value: Value, extremum: int) -> tuple[Weighted, Value] | None:
        """If it is `power(x - new)`, `power((x - new) * factor)` or `power(x - new * factor)`: how, and x."""
        op = self.definitions.get(value)
        if not is_map(op, "exp", "exp2"):
            return None
        difference, outer = self._less_factor(op.operands[0])
        if not (operands := self._operands(difference, "sub")):
            return None
        shift, inner = self._less_factor(operands[1])
        if (outer and inner) or not self._is_new(shift, extremum):
            return None
        is_scaled_alike = operands[0] not in self.carried or bool(inner) == bool(self._operands(operands[0], "mul"))
        return (Weighted(extremum, op.function, outer or inner), operands[0]) if is_scaled_alike else None

    def _less_factor(self, value: Value) -> tuple[Value, Value | None]:
        """The factor is a scalar from outside the loop."""
        operands, inside = self._operands(value, "mul"), self.body.definitions()
        for rest, factor in (operands, operands[::-1]) if operands else ():
            if not factor.axes and factor not in inside and factor not in self.carried:
                return rest, factor
        return value, None

    def _is_new(self, value: Value, extremum: int) -> bool:
        """Or `where(new == -inf, 0, new)`, which is how authors keep NaN out."""
        new, operands = self.body.yields[extremum], self._operands(value, "select")
        if operands[2:] != [new] or not is_zero(self.definitions.get(operands[1])):
            return value is new
        compared = self._operands(operands[0], "eq")
        least = compared[:1] == [new] and self.definitions.get(compared[1])
        return isinstance(least, Constant) and least.value == -math.inf

    def _is_weight(self, value: Value, join: Weighted) -> bool:
        op = self.definitions.get(value)
        if power := self._power(value, join.extremum):
            return power[0] == join and power[1] not in self.carried
        if value not in self.carried or op is None:
            return is_zero(op)
        own = [x for x in op.operands if x in self.carried]
        if isinstance(op, Dot | Reduce):
            is_linear = op.function == "add" and len(own) == 1 and op.axis not in self.body.yields[join.extremum].axes
        elif is_map(op, "add", "sub", "neg", "select"):
            own = op.operands[op.function == "select" :]
            is_linear = op.function != "select" or op.operands[0] not in self.carried
        elif isinstance(op, Map):
            is_linear = len(own) == 1 and (op.function == "mul" or (op.function == "div" and own[0] is op.operands[0]))
        else:
            is_linear = isinstance(op, Cast) and value.dtype.is_float
        return is_linear and all(self._is_weight(x, join) for x in own)
