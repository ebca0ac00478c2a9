"""Draws operations that look along an axis: slices, joins, gathers, sorts and running sums.

Each entry of `FORMS` takes a `Run` of floats near 1, and gives the text of another tile of that shape.
"""

from dataclasses import dataclass, replace

from tests.fuzz.draw.draft import WHOLE
from tests.fuzz.draw.dtypes import DTYPES, I32, I64
from tests.fuzz.draw.loops import is_bounded_by_row
from tests.fuzz.draw.tensors import load, take_blocks

MOST_UNBOUND = 8


@dataclass(frozen=True)
class Run:
    """A named tile, and a whole axis of it."""

    name: str
    rank: int
    at: int
    length: int
    what: str  # "a whole axis", "chunks" or "segments"
    axes: str | None  # if tensors can have them

    def __getitem__(self, entry):
        return f"{self.name}[{':, ' * self.at}{entry}]"

    def spread(self, text):
        """A tile of that axis alone, with all the dimensions."""
        return f"({text})[{', '.join(':' if at == self.at else 'None' for at in range(self.rank))}]"

    def cat(self, pieces):
        return f"tw.cat([{', '.join(pieces)}], {self.at})"


def _slices(draft, run):
    cut, step = draft.pick(run.length // 2, draft.rng.randint(1, run.length - 1)), min(draft.pick(2, 3, 4), run.length)
    kind, entries = draft.pick(
        ("slice", [f"{cut}:", f":{cut}"]),
        ("slice", [f"-{cut}:", f":-{cut}"]),
        ("slice with a step", [f"{start}::{step}" for start in draft.rng.sample(range(step), step)]),
        ("slice with a step", [f"{cut - 1}::-1", f"{cut}:"]),
    )
    draft.note(kind)
    pieces = [run[entry] for entry in entries]
    pieces[0] = draft.pick("{}", "{}", "-{}", "tw.tanh({})").format(pieces[0])
    return run.cat(pieces)


def _part(draft, run):
    """A few elements, which all the others then use."""
    start = draft.rng.randrange(run.length)
    start *= run.what != "chunks"  # the rest of a short chunk may have no element
    if draft.chance(0.4):
        one, widened = run[draft.pick(start, start - run.length)], f"[{':, ' * run.at}None]" * (run.rank > 1)
        return f"({run.name} - {one}{widened})"
    part = run[f"{start}:{draft.rng.randint(start + 1, run.length)}:{draft.pick(1, 1, 2, 5)}"]
    return f"({run.name} - {part}.{draft.pick('max', 'min')}({run.at}, keepdims=True))"


def _stack(draft, run):
    if run.length <= MOST_UNBOUND and run.rank > 1:
        draft.note("unbind")
        names = [f"{run.name}_{i}" for i in range(run.length)]
        draft.write(f"{', '.join(names)} = {run.name}.unbind({run.at})")
        return f"tw.stack([{', '.join(draft.rng.sample(names, len(names)))}], {run.at})"
    at, others = draft.rng.randint(0, run.rank), draft.rng.sample(("{}", "abs({})", "{} * -0.5"), draft.pick(2, 3))
    stacked = f"tw.stack([{', '.join(other.format(run.name) for other in others)}], {at})"
    return f"{stacked}.{draft.pick(f'sum({at})', f'sort({at}).values.unbind({at})[1]', f'cumsum({at}).min({at})')}"


def _positions(draft, run):
    """Some are out of range."""
    draft.note("arange")
    factor, shift = draft.pick(1, 1, -1, 3), draft.rng.randint(0, run.length)
    text = draft.pick(
        f"(tw.arange({run.length}) * {factor} + {shift}) % {run.length + 2} - 1", f"tw.arange({run.length}) ^ 1"
    )
    return f"({text}).to(torch.int64)" if draft.chance(0.2) else text


def _gather(draft, run):
    if run.axes and draft.chance(0.6):
        ids = load(draft, run.axes, draft.pick(I32, I64), is_wild=True)[0]
        positions = f"tw.where({ids} % 16 > 0, {ids} % {run.length}, {ids})"
    else:
        is_sorted = draft.chance(0.4)
        positions = f"{_keys(draft, run)}.sort({run.at}).indices" if is_sorted else run.spread(_positions(draft, run))
    return f"{run.name}.gather({run.at}, {positions})"


def _index(draft, run):
    return run[_positions(draft, run)]


def _keys(draft, run):
    """A tile with many equals, whose order seldom depends on rounding."""
    if run.axes and draft.chance(0.5):
        return str(load(draft, run.axes, draft.pick(*DTYPES), is_wild=draft.chance(0.3))[0])
    return draft.pick("tw.round({} * 2.7)", "({} > 0.3)", "({} * 5.3).to(torch.int32)").format(run.name)


def _sort(draft, run):
    order = draft.pick("", ", descending=True")
    if draft.chance(0.5):
        return f"{run.name}.sort({run.at}{order}).values"
    draft.note("indices of a sort")
    return f"({run.name} + {_keys(draft, run)}.sort({run.at}{order}).indices % 61 * 0.03125)"


def _topk(draft, run):
    """What lies past an edge has no rank, so there it takes only the first."""
    count = min(draft.pick(1, 2, 3, 8, 8, 20), run.length - 1) if run.what == "a whole axis" else 1
    call = f"topk({count}, {run.at}{draft.pick('', '', ', largest=False')})"
    top = f"{run.name}.{call}.values" if draft.chance(0.5) else f"{_keys(draft, run)}.{call}.indices % 61 * 0.03125"
    return run.cat([top, run[f"{count}:"]])


def _cumsum(draft, run):
    if draft.chance(0.3):
        return f"({run.name} + {_keys(draft, replace(run, axes=None))}.cumsum({run.at}) * {1 / run.length})"
    return f"({run.name}.cumsum({run.at}) * {2.0 ** -(run.length.bit_length() // 2)})"


def _extreme(function):
    def draw(draft, run):
        return f"({run.name} + {_keys(draft, run)}.{function}({run.at}, keepdims=True) % 61 * 0.03125)"

    return draw


FORMS = {
    "cat": (_slices, 3),
    "part": (_part, 1),
    "stack": (_stack, 2),
    "gather": (_gather, 2),
    "index": (_index, 1),
    "sort": (_sort, 2),
    "topk": (_topk, 2),
    "cumsum": (_cumsum, 2),
    "argmax": (_extreme("argmax"), 1),
    "argmin": (_extreme("argmin"), 1),
}


def _rearranged(draft, run):
    name = draft.weighted({name: weight for name, (_, weight) in FORMS.items()})
    draft.note(name, f"{name} along {run.what}")
    return FORMS[name][0](draft, run)


def _dimension(axis):
    return axis.upper() if axis in WHOLE else axis


def _in_segments(draft, text, axes):
    length, shape = draft.pick(2, 2, 4, 4, 8, 16, 32), [_dimension(axis) for axis in axes]
    if not (whole := draft.length(axes[-1])) and not take_blocks(draft, {axes[-1]: length}):
        return text
    if axes[-1] in draft.chunks:  # the join names the chunk, so the tile must have its edge and no other
        if draft.kinds & {"cat along chunks", "topk along chunks"}:
            return text
        text = f"{text} + tw.zeros({axes[-1]})"
    name = draft.name(f"({text}).reshape({', '.join([*shape[:-1], '-1', str(length)])})")
    run, (count, rest) = Run(name, len(axes) + 1, len(axes), length, "segments", None), divmod(whole or 0, length)
    if axes[-1] in WHOLE and count > 1 and not rest and draft.chance(0.5):
        draft.note("across segments")
        run = replace(run, at=len(axes) - 1, length=count)
    return f"{_rearranged(draft, run)}.reshape({', '.join(shape)})"


def _along_a_loop(draft, text, axes):
    draft.note(f"cumsum along a loop{' with bounds for each row' * is_bounded_by_row(draft)}")
    return f"(({text}).cumsum({axes.index(draft.loops[-1][0])}) * 0.125)"


def _along_a_whole_axis(draft, text, axes):
    axis = draft.pick(*filter(draft.length, axes))
    if is_turned := len(axes) == 2 and draft.chance(0.15):
        text, axes = f"({text}).T", axes[::-1]
    what = "chunks" if axis in draft.chunks else "a whole axis"
    run = Run(draft.name(text), len(axes), axes.index(axis), draft.length(axis), what, axes)
    return _rearranged(draft, run) + ".T" * is_turned


def rearranged(draft, text, axes):
    """`text` has all of `axes`. It comes back as it was if nothing can look along any."""
    ways = {_along_a_whole_axis: 6 * any(map(draft.length, axes)), _in_segments: 2}
    if draft.loops and (axis := draft.loops[-1][0]) in axes and axis not in draft.chunks:
        ways[_along_a_loop] = 4 * (not is_bounded_by_row(draft) or draft.rows in axes)
    return draft.weighted(ways)(draft, text, axes)
