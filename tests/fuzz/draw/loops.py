"""Draws what loops run over: their extents, their bounds and their chunks."""

import contextlib

import torch

from tests.fuzz.arguments import Integers
from tests.fuzz.draw import positions
from tests.fuzz.draw.dtypes import I32, I64


def _cut_into_chunks(draft, axis):
    sizes = (16, 32, 64, 64, 128) if draft.aligned else (5, 8, 24, 32, 64, 100)
    draft.chunks[axis] = draft.pick(*sizes[: 4 if draft.is_small else None])
    draft.features -= {"aliases", "unsafe aliases"}


def plan(draft, rows):
    """Chooses which of `rows` has bounds of its own, and which of the grid's axes is cut into chunks."""
    if rows and draft.chance(0.6, "bounds"):
        draft.rows = draft.pick(*rows)
        draft.features -= {"unsafe aliases"}  # the bounds may keep the accesses apart
        draft.limit("mnkj", 192)  # the oracle takes one row at a time
    axis = draft.pick(*draft.grid)
    if axis != draft.rows and (draft.frame, axis) != ("ragged", "m") and draft.chance(0.6, "chunks"):
        draft.note("grid of chunks")
        _cut_into_chunks(draft, axis)


def _scalar_bound(draft, near, is_start):
    if draft.chance(0.3, "extremes"):
        draft.note("extreme bound")
        far = draft.pick(2**31 - 1, 2**32 + 1, 2**63 - 1)
        return positions.loaded(draft, ~far if is_start else far, I32 if far < 2**31 else I64)
    near = near // 16 * 16 if draft.aligned and near > 16 and draft.chance(0.6) else near
    forms = {
        "constant bound": lambda: str(near),
        "bound from an argument": lambda: draft.declare("i", near),
        "loaded bound": lambda: positions.loaded(draft, near),
    }
    for name in [*["g"] * (draft.frame != "plain"), *(name for name, _ in draft.loops if name == "r")]:
        forms[f"bound from {'a group' if name == 'g' else 'an outer loop'}"] = lambda x=name: f"{near} + {x} * 8"
    draft.note(kind := draft.pick(*forms))
    return forms[kind]()


def _loaded_bounds(draft, low, high):
    dtype, count = draft.pick(I32, I32, I64, torch.int16), max(extents[draft.rows] for extents in draft.extents)
    found = [draft.rng.randint(low, high) for _ in range(count)]
    if draft.chance(0.4):
        found.sort()
    if "extremes" in draft.features:
        draft.note("extreme bound")
        limits = torch.iinfo(dtype)
        wrapped = [2**32, -(2**32)] * (dtype == I64)
        found = [
            draft.pick(limits.min, limits.max, *(x + y for y in wrapped)) if draft.chance(0.2) else x for x in found
        ]
    return f"{draft.declare('bounds', Integers(found, dtype))}[{draft.rows}{'.offset(0)' * (draft.frame == 'list')}]"


def _row_bound(draft, extent, is_start):
    rows, count = f"{draft.rows}.index", max(draft.extents[0][draft.rows], 1)
    low, high = (-2, extent * 2 // 3) if is_start else (extent // 3, extent + 2)
    step, reach = draft.pick(4, 16, 64), draft.rng.randint(0, extent)
    forms = {
        "affine bounds": lambda: draft.pick(
            f"{rows} - {{}} + 1" if is_start else f"{rows} + 1",
            rows if is_start else f"{rows} + {{}}",
            f"{rows} * 2 - {{}}" if is_start else f"{rows} * 3 + {{}}",
            f"{{}} - {rows}" if is_start else f"{count} + {{}} - {rows}",
        ),
        "computed bounds": lambda: draft.pick(
            f"{rows} // {step} * {step} {'-' if is_start else '+'} {{}}",
            f"({rows} * 7 + {{}}) % {high - low + 1} + {low}",
            f"{rows} * {extent} // {count} {'-' if is_start else '+'} {step}",
            f"tw.where({rows} < {{}}, {low}, {high})",
        ),
        "loaded bounds": lambda: _loaded_bounds(draft, low, high),
    }
    draft.note(kind := draft.pick(*forms))
    text = forms[kind]()
    return text.format(_scalar_number(draft, reach)) if "{}" in text else text


def _scalar_number(draft, number):
    return draft.pick(lambda: number, lambda: draft.declare("i", number), lambda: positions.loaded(draft, number))()


def _bounds(draft, extent, is_by_row):
    """The keywords of a `tw.loop`."""
    names = draft.pick(["start"], ["stop"], ["start", "stop"], ["start", "stop"])
    own = draft.pick(names, [draft.pick(*names)]) if is_by_row else []
    nears = {"start": draft.rng.randint(-2, extent // 3), "stop": draft.rng.randint(extent * 2 // 3 + 1, extent + 9)}
    if not is_by_row and names[1:] and draft.chance(0.08):
        draft.note("empty range")
        nears = dict(zip(nears, reversed(nears.values())))
    texts = (
        _row_bound(draft, extent, name == "start")
        if name in own
        else _scalar_bound(draft, nears[name], name == "start")
        for name in names
    )
    return "".join(f", {name}={text}" for name, text in zip(names, texts))


@contextlib.contextmanager
def _opened(draft, names, extent, length, what):
    """A loop's header. Its last name is its variable, and `length` is about its extent."""
    is_first = not any(kind.endswith("bounds for each row") for kind in draft.kinds)
    is_by_row = bool(draft.rows) and what != "chunks" and (is_first or draft.chance(0.6))
    bounds = ""
    if is_by_row or draft.chance(0.7, "bounds"):
        draft.note(f"{what} with {'bounds for each row' if is_by_row else 'scalar bounds'}")
        draft.note(*["nested bounds"] * (is_by_row and is_bounded_by_row(draft)))
        draft.unaligned.add(names[-1])
        bounds = _bounds(draft, length, is_by_row)
    draft.loops.append((names[-1], is_by_row))
    with draft.block(f"for {names} in tw.loop({extent}{bounds}):"):
        yield
    draft.loops.pop()


def each(draft, name, extent, length):
    return _opened(draft, name, f"tw.each({extent})", length, "each")


def loop(draft, axis, extent=None, *, is_cut=False):
    """With no `extent`, it may run over some of its axis, or past the end. `is_cut` asks for chunks."""
    what, length, is_free = "loop", draft.extents[0][axis], not extent
    if is_free and draft.frame == "batch" and draft.chance(0.3):
        draft.note(what := "ragged loop")
        extent = f"tw.ragged({axis.upper()}, {positions.ends(draft, axis)})[g]"
    elif is_free and draft.chance(0.06):
        draft.note("loop to a loaded extent")
        loaded = draft.rng.randint(0, length + 20) - 2**32 * draft.chance(0.3, "extremes")
        if loaded <= 0:
            draft.note("empty range")
        extent = positions.loaded(draft, loaded, I64)
    if is_free and extent:
        draft.unaligned.add(axis)
    extent = extent or axis.upper()
    if is_cut or (is_free and not draft.rows and draft.chance(0.5, "chunks")):
        draft.note("loop of chunks")
        _cut_into_chunks(draft, axis)
        return _opened(draft, f"c, {axis}", f"tw.chunks({extent}, {draft.chunks[axis]})", length, "chunks")
    draft.tiles.append(axis)
    return _opened(draft, axis, extent, length, what)


def is_bounded_by_row(draft):
    return any(is_own for _, is_own in draft.loops)
