"""The hooks that rewritten functions call: `for` and `if` over run-time values become grids, loops and branches.

A loop's body is traced until it changes nothing that isn't carried: first with no carried values, then with those that
changed, and again whenever one grew. A name that can't cross a statement's end is deleted, with the reason kept for
the error that reading it would be. So only names that are read can fail, and no analysis of liveness is needed.
"""

import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.core import index
from tilewright.core.dtypes import BOOL, I32
from tilewright.core.errors import ArgumentError, Error, LanguageError, Location
from tilewright.core.locations import author_line
from tilewright.core.schedule import RESERVED
from tilewright.ir.ops import Branch, Grid, Print, Store
from tilewright.ir.rewrite import Builder
from tilewright.ir.tile import Axis, Op, Value
from tilewright.language.carrying import Form, for_each_row, join, kept_past, leaves, with_leaves
from tilewright.language.dims import axes_of, spell
from tilewright.language.limits import DEEPEST_BRANCH, DEEPEST_NEST, FLATTEN, MOST_BRANCHES, TOO_DEEP
from tilewright.language.ranges import Iteration, Ragged, Range, begin_loop, bind_bounds, bind_chunk
from tilewright.language.recorder import Scope, current, refuse
from tilewright.language.rewrite import PREFIX, Obstacle, Site, Target, star_in
from tilewright.language.state import reads
from tilewright.language.state.captures import MISSING, names_in, same, shared_with
from tilewright.language.state.watch import changed, watching
from tilewright.language.tiles import Size, Tile, as_value
from tilewright.language.values.bounds import kept
from tilewright.language.variables import Chunk, TileVariable

_MAX_TRACES = 32  # forms only grow, but a body that adds a dimension on every iteration would grow for ever
_NESTED_BRANCHES = 8  # of an `elif` chain. Any more become a balanced tree, since the passes recurse on nesting
_Carried = dict[str, dict[int, Form]]  # for each name, the forms of the leaves that change, by position


def name(value: object, label: str) -> None:
    if type(value) is Tile:
        value._held.name = value._held.name or label
        if sys._getframe(1).f_code is current().code and current().scope.kind != "kernel":
            current().assigned[label] = author_line()


class _State:
    """Python's state as a run-time block began. Of that, the block may change only the names in `assigned`."""

    def __init__(self, frame: types.FrameType, assigned: tuple[str, ...], title: str) -> None:
        self.frame, self.assigned, self.title, self.location = frame, assigned, title, author_line()
        variables = self._variables()
        self.others = {label: value for label, value in variables.items() if label not in assigned}
        captured = set(frame.f_code.co_cellvars).intersection(assigned)
        self.snapshot = watching().begin(title, variables, shared_with(frame.f_code, captured) if captured else {})

    def _variables(self) -> dict[str, Any]:
        space = self.frame.f_globals
        found = {label: space.get(label, MISSING) for label in names_in(self.frame.f_code).globals}
        return {x: value for x, value in {**found, **self.frame.f_locals}.items() if not x.startswith(PREFIX)}

    def check(self, scope: Scope) -> None:
        now = self._variables()
        rebound = [(x, (now.get(x),)) for x, value in self.others.items() if not same(now.get(x, MISSING), value)]
        if found := rebound[0] if rebound else self.snapshot.change():
            label, held = found
            made = [tile._line for tile in held if type(tile) is Tile and tile._scope is scope]
            place = made[0] if made else self.location
            raise watching().refusal or LanguageError(*changed(label, self.title), place)


class _Statement:
    """One execution of a `for` or `if`. The rewritten code applies `changes` to its local names."""

    UNBOUND = object()

    def __init__(self, site: tuple[Any, ...]) -> None:
        self.site = Site(*site)
        self.changes: dict[str, Any] = {}

    def _begin(self, frame: types.FrameType, title: str, obstacle: Obstacle) -> _State:
        self.frame, self.recorder, self.location = frame, current(), author_line()
        self.title = f"the {title} at line {self.location.line}"
        if obstacle:
            keyword, line = obstacle
            remedy = "End a loop early with tw.loop(n, stop=...). Otherwise guard the rest with `if`, or use tw.where."
            place = Location(self.location.file, line)
            raise LanguageError(f"`{keyword}` can't be used in {self.title}.", remedy, place)
        if len(self.recorder.scopes) > DEEPEST_BRANCH:
            refuse(TOO_DEEP, FLATTEN)
        self.before = self._assigned()
        return _State(frame, self.site.assigned, self.title)

    def _assigned(self) -> dict[str, Any]:
        space = self.frame.f_locals
        return {label: space[label] for label in self.site.assigned if label in space}

    def _close(self, scope: Scope, state: _State) -> dict[str, Any]:
        """Ends a block, and gives the names that it leaves. Any other change to Python's state would be lost."""
        self.recorder.close(scope)
        state.check(scope)
        return self._assigned()

    def _drop(self, label: str, fact: str, remedy: str) -> object:
        self.recorder.unbound[label] = fact, remedy
        return self.UNBOUND

    def _add(self, op: Op, operands: list[Value], results: list[Value], scopes: list[Scope]) -> None:
        Builder(self.recorder.scope.block.ops, self.location).effect(op, operands)
        op.results, op.blocks = results, [scope.block for scope in scopes]
        self.recorder.scope.nested += sum(scope.operations for scope in scopes)

    def _tiles(self, label: str, tree: Any, forms: dict[int, Form], values: list[Value]) -> Any:
        """`tree` with a new tile for each form, whose value is appended to `values`."""
        tiles = {at: Tile(Value(dtype, axes_of(dims), label), dims) for at, (dtype, dims) in forms.items()}
        values += [tile._value for tile in tiles.values()]
        return with_leaves(tree, tiles)


def _fit(trees: dict[str, Any], carried: _Carried) -> list[Value]:
    """The carried leaves of `trees`, each in its form."""
    found = {label: [*leaves(trees[label])] for label, forms in carried.items() if forms}
    return [form.fit(found[label][at]) for label, forms in carried.items() for at, form in forms.items()]


class _Block(NamedTuple):
    """One that has ended, with the names that it left."""

    scope: Scope
    names: dict[str, Any]


class _Branch(NamedTuple):
    condition: Value
    location: Location
    body: _Block


class If(_Statement):
    """A whole chain of `if`, `elif` and `else`. From its first run-time test on, all that may run is traced."""

    def __init__(self, site: tuple[Any, ...]) -> None:
        super().__init__(site)
        self.is_undecided = True
        self.branches: list[_Branch] = []
        self.elses: list[Scope] = []  # the open ones, which hold the later tests

    def test(self, condition: object, obstacle: Obstacle = None) -> bool:
        """Whether to trace the branch that follows."""
        if isinstance(condition, Size) and (number := index.known(condition._expr)) is not None:
            condition = number
        if not isinstance(condition, Tile):
            self.is_undecided = not reads.truth(condition)
            if not self.is_undecided and len(self.branches) > _NESTED_BRANCHES:
                self.recorder.scopes.append(Scope("if"))
            return not self.is_undecided
        if axes_of(condition._dims):
            refuse(
                f"`if` tests a tile of {spell(condition._dims)}.",
                "Use tw.where, or to skip work, bounds: tw.loop(n, stop=lens[m]).",
            )
        if len(self.branches) == MOST_BRANCHES:
            fact = f"This chain has over {MOST_BRANCHES} run-time tests, which is the limit."
            refuse(fact, "Put what its branches differ in into a tensor, and index that.")
        self.condition = as_value(condition, BOOL)
        if not self.branches:
            self.whole = self._begin(sys._getframe(1), "run-time `if`", obstacle)
        self.state = self._begin(sys._getframe(1), "run-time `if`", obstacle)
        self.recorder.scopes.append(scope := Scope("if"))
        self.scope = scope
        return True

    def end_branch(self) -> None:
        self.changes = {}
        if self.is_undecided:
            body = _Block(self.scope, self._close(self.scope, self.state))
            watching().end()
            self.branches.append(_Branch(self.condition, self.location, body))
            self.changes = {label: self.before.get(label, self.UNBOUND) for label in self.site.assigned}
            if len(self.branches) <= _NESTED_BRANCHES:
                self.elses.append(Scope("if"))
                self.recorder.scopes.append(self.elses[-1])
            self.whole.check(self.scope)

    def leave(self) -> None:
        if not self.branches:
            return
        self.whole.check(self.recorder.scope)
        watching().end()
        names = self._assigned()
        if rest := self.branches[_NESTED_BRANCHES:]:
            names = self._choose(rest, _Block(self.recorder.scopes.pop(), names))
        for branch, scope in reversed(list(zip(self.branches, self.elses))):
            self.recorder.close(scope)
            names = self._merge(branch, _Block(scope, names))
        self.changes = {label: names.get(label, self.UNBOUND) for label in self.site.assigned}

    def _choose(self, branches: list[_Branch], last: _Block) -> dict[str, Any]:
        """Finds the position of the first test that holds, and then its branch by halving. So every test is made."""
        for op in self.recorder.scope.block.find(Store, Print):
            fact = f"A test that follows {_NESTED_BRANCHES} other run-time tests can't store or print."
            raise LanguageError(fact, "Do that in a branch, or before the `if`.", op.location)
        add, blocks = Builder(self.recorder.scope.block.ops, branches[0].location), [*(x.body for x in branches), last]
        none = add.constant(len(branches), I32)

        def first(start: int, stop: int) -> Value:
            if (middle := (start + stop) // 2) == start:
                return add.map("select", branches[start].condition, add.constant(start, I32), none)
            (least := add.map("min", first(start, middle), first(middle, stop))).name = "branch"
            return least

        def block(start: int, stop: int) -> _Block:
            if stop - start == 1:
                return blocks[start]
            with self.recorder.inside(scope := Scope("if")):
                return _Block(scope, halve(start, stop))

        def halve(start: int, stop: int) -> dict[str, Any]:
            middle = (start + stop) // 2
            own = Builder(self.recorder.scope.block.ops, location := branches[start].location)
            is_early = own.map("lt", position, own.constant(middle, I32))
            return self._merge(_Branch(is_early, location, block(start, middle)), block(middle, stop))

        position = first(0, len(branches))
        return halve(0, len(blocks))

    def _merge(self, branch: _Branch, otherwise: _Block) -> dict[str, Any]:
        """Adds an `if`, and gives the names that it leaves."""
        self.location, then = branch.location, branch.body
        title = f"the run-time `if` at line {self.location.line}"
        carried: _Carried = {}
        for label in self.site.assigned:
            if label in then.names and label in otherwise.names:
                try:
                    carried[label] = join(then.names[label], otherwise.names[label])
                except Error as error:
                    fact = f"{label} differs between the branches of {title}. {error.fact}"
                    self._drop(label, fact, "Give it tiles of one shape in both.")
            elif label in then.names or label in otherwise.names:
                fact = f"{label} is set in only one branch of {title}."
                self._drop(label, fact, "Set it before the `if`, or in both branches.")
        for scope, names in then, otherwise:
            with self.recorder.inside(scope):
                scope.block.yields = _fit(names, carried)
        results: list[Value] = []
        names = {label: self._tiles(label, then.names[label], forms, results) for label, forms in carried.items()}
        self._add(Branch(), [branch.condition], results, [then.scope, otherwise.scope])
        return names


class For(_Statement):
    def __init__(self, iterable: Any, site: tuple[Any, ...]) -> None:
        super().__init__(site)
        self.iterable = iterable
        if isinstance(iterable, Iteration):
            self.state = self._begin(sys._getframe(1), f"tw.{iterable._kind}", self.site.obstacle)
            self.targets = {label.lstrip("*") for label in leaves(self.site.target) if label}
            self.before = {label: value for label, value in self.before.items() if label not in self.targets}
            self.dropped: dict[str, tuple[str, str]] = {}

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.iterable, Iteration):
            return self._grid() if self.iterable._kind == "grid" else self._loop()
        items: Iterator[Any] = iter(reads.each(self.iterable, self.site.target))
        return items

    def _axis(self, target: Target, fallback: str, over: Range) -> Axis:
        label = target.lstrip("*") if isinstance(target, str) else fallback
        if label in RESERVED:
            refuse(f"A tile can't be named {label}, which is a word of schedules.", "Rename it.")
        bounds = bind_bounds(label, over)
        return Axis(label, over._extent, over._each, bounds=bounds, open=over._open, group=over._group)

    def _variable(self, axis: Axis) -> TileVariable:
        variable = TileVariable(axis)
        variable._held.name = axis.name
        return variable

    def _chunk(self, axis: Axis, target: Target, over: Range) -> tuple[TileVariable, Chunk]:
        number = self._variable(axis)
        return number, bind_chunk(target if isinstance(target, str) else "chunk", number, over)

    def _start_iteration(self, values: dict[str, Any]) -> None:
        others = [label for label in self.site.assigned if label not in self.targets]
        self.changes = {label: values.get(label, self.UNBOUND) for label in others}
        self.changes |= {label: self._drop(label, *reason) for label, reason in self.dropped.items()}

    def _finish(self, values: dict[str, Any]) -> None:
        watching().end()
        self._start_iteration(values)
        for label in self.site.assigned:
            if label not in self.before:
                fact = f"{label} is set only inside {self.title}, and is used after it."
                self.changes[label] = self._drop(label, fact, "Set it before a tw.loop to carry it out.")

    def _loop(self) -> Iterator[Any]:
        recorder = self.recorder
        if sum(scope.kind == "loop" for scope in recorder.scopes) == DEEPEST_NEST:
            refuse(f"This tw.loop is inside {DEEPEST_NEST} others, which is the limit.", "Join some of them into one.")
        over = self.iterable._ranges[0]
        number, tile = _pair(self.site.target)
        axis = self._axis(number if over._chunks else self.site.target, "k", over)
        op, rows = begin_loop(axis, over)
        carried: _Carried = {label: {} for label in self.before}
        requirements = dict(recorder.requirements)
        for _ in range(_MAX_TRACES):
            recorder.requirements = dict(requirements)
            recorder.scopes.append(scope := Scope("loop", (axis,), bounds=rows))
            entry = {x: self._tiles(x, self.before[x], forms, scope.block.parameters) for x, forms in carried.items()}
            self._start_iteration(entry)
            pair = self._chunk(axis, tile, over) if over._chunks else None
            yield pair or self._variable(axis)
            after = self._close(scope, self.state)
            with recorder.inside(scope):
                for edge in pair[1]._dim_edges if pair else ():
                    after |= {x: kept_past(edge, entry[x], after[x]) for x in entry if x in after}
                after |= {x: for_each_row(rows, entry[x], after[x]) for x in entry if x in after} if rows else {}
            grown = self._grow(carried, entry, after, axis)
            if grown == carried:
                break
            carried = grown
        else:
            refuse(f"The values that {self.title} carries change shape on every iteration.", "Keep their shapes.")
        with recorder.inside(scope):
            ends = zip(scope.block.parameters, _fit(after, carried), strict=True)
            scope.block.yields = [kept(rows, old, new) if rows else new for old, new in ends]
        initial, results = _fit(self.before, carried), list[Value]()
        self._finish({x: self._tiles(x, self.before[x], forms, results) for x, forms in carried.items()})
        self._add(op, initial, results, [scope])

    def _grow(self, carried: _Carried, entry: dict[str, Any], after: dict[str, Any], axis: Axis) -> _Carried:
        """The forms that hold each name's value both before an iteration and after it."""
        grown = {}
        for label, forms in carried.items():
            try:
                if label not in after:
                    raise LanguageError(self.recorder.unbound.get(label, ["It is deleted."])[0])
                wider = forms | join(entry[label], after[label])
                if any(axis in (own, own.parent) for form in wider.values() for own in axes_of(form.dims)):
                    raise LanguageError(f"It has the loop's own axis {axis}.")
                grown[label] = wider
            except Error as error:
                fact = f"{label} can't be carried through {self.title}. {error.fact}"
                self.dropped[label] = fact, "Start it as a tile of the shape that each iteration leaves."
        return grown

    def _grid(self) -> Iterator[Any]:
        recorder, ranges = self.recorder, self.iterable._ranges
        self._check_grid_place()
        targets, as_tuple = self._grid_targets()
        counts = {d: over._ends._tensor.shape[0] for d, over in enumerate(ranges) if isinstance(over, Ragged)}
        groups = {d: self._axis(targets[d][0], f"g{d}", Range(count, _each=True)) for d, count in counts.items()}
        if recorder.scope.kind == "kernel" and any(axis.extent in recorder.picks for axis in groups.values()):
            refuse("The ends of the outermost grid's groups are chosen at run time.", "Choose them in an outer grid.")
        # Ranges that the device computes need a block to do it in, outside the grid that runs over them.
        picked = any(var in recorder.picks for over in ranges for var in index.variables(over._extent))
        computed = picked or any(isinstance(over, Range) and over._bounds for over in ranges)
        outer = Scope("grid", tuple(groups.values()) or (Axis("once", index.expr(1), each=True),))
        if nested := bool(groups) or (computed and recorder.scope.kind == "kernel"):
            recorder.scopes.append(outer)
        variables = {d: self._variable(axis) for d, axis in groups.items()}
        chunked = [d for d, over in enumerate(ranges) if _has_pairs(over) and d not in groups]
        axes = tuple(
            self._axis(targets[d][d not in chunked], f"i{d}", over[variables[d]] if d in groups else over)
            for d, over in enumerate(ranges)
        )
        while True:
            recorder.scopes.append(scope := Scope("grid", axes))
            items: list[Any] = [
                self._chunk(axis, targets[d][1], ranges[d]) if d in chunked else self._variable(axis)
                for d, axis in enumerate(axes)
            ]
            items = [(variables[d], x) if d in groups else x for d, x in enumerate(items)]
            self._start_iteration(self.before)
            yield tuple(items) if as_tuple else items[0]
            after = self._close(scope, self.state)
            rebound = [x for x in self.before if x not in self.dropped and after.get(x, self) is not self.before[x]]
            if not rebound:
                break
            for label in rebound:
                fact = f"{label} is set both before and inside {self.title}, whose tiles run in no order."
                self.dropped[label] = fact, "Use a new name inside the grid, or merge results with .at[].add."
        self._finish(self.before)
        self._add(Grid(axes), [], [], [scope])
        if nested:
            recorder.close(outer)
            self._add(Grid(outer.axes), [], [], [outer])

    def _check_grid_place(self) -> None:
        scope = self.recorder.scope
        if scope.kind not in ("kernel", "grid"):
            refuse("A tw.grid can't be inside a run-time loop or `if`.", "Put the loop or `if` inside the grid.")
        if not all(axis.each for axis in scope.axes):
            refuse("A tw.grid can be inside another only if that one's extents are all tw.each.", "Use tw.loop.")
        if scope.block.find(Grid):
            refuse("This is a second tw.grid, and nothing could order it after the first.", "Write two kernels.")

    def _grid_targets(self) -> tuple[list[tuple[Target, Target]], bool]:
        """For each range the targets of its group or number and of its tile, and whether the grid yields a tuple."""
        ranges, target = self.iterable._ranges, self.site.target
        star = star_in(target)
        lone_pair = _has_pairs(ranges[0]) and isinstance(target, tuple) and len(target) == 2 and star is None
        as_tuple = len(ranges) > 1 or (isinstance(target, tuple) and not lone_pair)
        named = target if isinstance(target, tuple) else [None] * len(ranges)
        targets: list[Target] = list(named) if as_tuple else [target]
        if star is not None:
            targets[star : star + 1] = [f"{targets[star]}{i}" for i in range(len(ranges) - len(targets) + 1)]
        if len(targets) != len(ranges):
            extents = ", ".join(self.recorder.spell(over._extent) for over in ranges)
            fact = f"tw.grid has {len(ranges)} extents ({extents}), but the loop names {len(targets)} tiles."
            refuse(fact, "Pass tensors of the rank that the kernel expects.", ArgumentError)
        return list(map(_pair, targets)), as_tuple


def _has_pairs(over: Range | Ragged) -> bool:
    return isinstance(over, Ragged) or bool(over._chunks)


def _pair(target: Target) -> tuple[Target, Target]:
    return (target[0], target[1]) if isinstance(target, tuple) and len(target) == 2 else (None, target)
