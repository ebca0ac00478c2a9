"""Draws what a kernel does with a result: stores, merges, and loads of what it has stored.

Each entry of `RELOADS` and `EXTRAS` takes a draft, the name of a float tile near 1, and that tile's axes, which include
the grid's.
"""

import contextlib

import numpy as np
import torch

import tilewright as tw
from tests.fuzz.arguments import Integers, Random
from tests.fuzz.draw import positions
from tests.fuzz.draw.aliases import aliased_output
from tests.fuzz.draw.draft import WHOLE
from tests.fuzz.draw.dtypes import (
    BF16,
    BOOL,
    BYTES,
    DTYPES,
    F16,
    F32,
    FP8,
    I32,
    I64,
    INTEGERS,
    draw_format,
    exponent_of,
    name_of,
)
from tests.fuzz.draw.expressions import (
    around,
    condition,
    positions_of,
    scalar,
    scaled,
    small_integers,
    spread,
    viewed,
    wide_integers,
)
from tests.fuzz.draw.tensors import draw_view, load, output


def perhaps(draft, probability):
    if not draft.chance(probability):
        return contextlib.nullcontext()
    draft.note("guarded statement")
    return draft.block(f"if {condition(draft)}:")


def draw_kind(draft, axes):
    if len(axes) == 2 and (draft.chance(0.7, "formats") or draft.chance(0.2, "reloads")):
        return draw_format(draft)
    return draft.pick(*DTYPES) if draft.chance(0.8, "dtypes") else draft.pick(F32, F32, BF16, F16)


def _gain(place):
    return 0 if isinstance(place.kind, tw.Format) else exponent_of(place.kind)


def put(draft, place, text):
    """Stores floats near 1 so that they fill the place's range, and some pass it."""
    if isinstance(place.kind, tw.Format) and "non-finite input" in draft.kinds:
        draft.note("quantizing what isn't finite")
    draft.write(place.assignment(f"tw.maximum({text}, 0.0)" if place.kind == BOOL else scaled(text, _gain(place))))


def get(place):
    """Undoes `put`."""
    return f"({place} * 1.0)" if place.kind == BOOL else scaled(place, -_gain(place))


def store(draft, text, axes, *, may_alias=True):
    place = (may_alias and aliased_output(draft, axes)) or output(draft, axes, draw_kind(draft, axes))
    with perhaps(draft, 0.05):
        put(draft, place, text)
    return place


def note_reload(draft, place, how):
    if isinstance(place.kind, tw.Format):
        axis = draft.record(place.name).options["axis"]
        draft.note(f"scaled {how}", f"scaled reload along the {'last' if axis == -1 else 'other'} axis")
    else:
        draft.note(f"plain {how}")
    if place.is_transposed:
        draft.note(f"transposed {'scaled' if isinstance(place.kind, tw.Format) else 'plain'} reload")


# Loads of what the work item stores


def _store_then_load(draft, name, axes):
    place = store(draft, name, axes)
    note_reload(draft, place, "store then load")
    store(draft, f"({name} - {get(place)})" if draft.chance(0.5) else around(draft, get(place), axes, 1), axes)


def _load_then_store(draft, name, axes):
    place = output(draft, axes, draw_kind(draft, axes), is_read=True)
    note_reload(draft, place, "load then store")
    old = draft.name(get(place))
    put(draft, place, name if (is_swapped := draft.chance(0.6)) else f"({name} + {old})")
    if is_swapped:
        store(draft, old, axes)


def _reload_in_loop(draft, name, axes):
    place = output(draft, axes, draw_kind(draft, axes), is_read=True)
    note_reload(draft, place, "reload in a loop")
    with draft.block(f"for r in tw.loop(tw.each({draft.declare('i', draft.pick(2, 2, 3))})):"):
        put(draft, place, f"({get(place)} * 0.5 + {name})")


def _load_after_merge(draft, name, axes):
    draft.note("load after a merge")
    place, how = output(draft, axes, F32, is_read=True), draft.pick("add", "max", "min")
    if draft.chance(0.4):
        put(draft, place, around(draft, name, axes, 1))
    draft.write(f"{place.tensor}.at{place.index}.{how}({place.turned(name)})")
    store(draft, str(place), axes)


def _load_other_columns(draft, name, axes):
    """Of the work item's own rows, so that each thread reads what others wrote."""
    place = output(draft, axes, draw_kind(draft, axes), is_direct=True, may_turn=False)
    note_reload(draft, place, "reload of other columns")
    put(draft, place, name)
    if draft.chance(0.6):
        ids = positions.gather(draft, axes[-1], draft.extents[0][axes[-1]], may_repeat=True)
        store(draft, get(place.with_entry(":", ids)), axes)
    else:
        store(draft, f"({name} + {get(place.with_entry(':', '1'))}[:, None])", axes)


RELOADS = {_store_then_load: 5, _load_then_store: 2, _reload_in_loop: 2, _load_after_merge: 1}


# Merges


def _counters(draft, shape, dtype, *, is_zero=False):
    """An output that every work item may merge into."""
    if is_zero:
        return draft.declare("y", Integers(np.zeros(shape).tolist(), dtype))
    return draft.declare("y", Random(shape, dtype, draft.rng.randrange(2**30), draw_view(draft)))


def merge_mutations(target, how, text):
    """Of `target.how(text)`, where `text` reduces one tile."""
    if how != "add":
        return {"extremes merged by add": f"{target}.add({text})"}
    return {
        "sums merged by max": f"{target}.max({text})",
        "nonlinear function before a merge": f"{target}.add(abs({text}))",
        "term merged by each work item": f"{target}.add({text} + 1)",
    }


def _merged(draft, name, axes):
    """How a tile is merged, into which dtype, and its text."""
    how, dtype = draft.pick("add", "add", "max", "min"), draft.pick(F32, F32, F32, I32, I64, F16, BF16)
    draft.note(f"{how} merge", f"merge into {name_of(dtype)}")
    draft.merges_floats |= how == "add" and dtype.is_floating_point
    if dtype.is_floating_point:
        return how, dtype, name
    if draft.chance(0.5):
        return how, dtype, f"tw.where({name} > 0, {small_integers(draft, axes)}, 1)"
    return how, dtype, f"({wide_integers(draft, axes)} + ({name} > 0) * 0).to({dtype})"


def _few_ones(draft, name, axes):
    """So few that 16 bits hold each sum of them."""
    steps = {axis: max(extents[axis] for extents in draft.extents) // 7 + 4 for axis in axes}
    kept = (spread(f"({positions_of(axis)} % {step} == 1)", axis, axes) for axis, step in steps.items())
    return f"tw.where(({name} > 0) & {' & '.join(kept)}, 1.0, 0.0)"


def merge(draft, name, axes):
    how, dtype, name = _merged(draft, name, axes)
    kept, reduction = draft.pick(*axes, axes, "", ""), "sum" if how == "add" else how
    if is_counted := how == "add" and dtype.itemsize == 2 and kept != axes:
        name, kept = _few_ones(draft, name, axes), "" if draft.frame == "list" else kept
    text = name if kept == axes else f"({name}).{reduction}({1 - axes.index(kept) if kept else ''})"
    if not kept:
        draft.note(f"scalar {how} merge")
        at = draft.pick("0", "0", "2", *["g % 3"] * (draft.frame != "plain"))
        target = f"{_counters(draft, (3,), dtype, is_zero=is_counted)}.at[{at}]"
    elif is_counted or (len(kept) == 1 and draft.frame != "list" and draft.chance(0.3)):
        draft.note("merge at repeated positions")
        ids = positions.gather(draft, kept, 7, may_repeat=True)
        target = f"{_counters(draft, (7,), dtype, is_zero=is_counted)}.at[{ids}]"
    else:
        draft.note(f"{how} merge of a {'tile' if kept == axes else 'reduction'}")
        place = output(draft, kept, dtype, is_read=True, may_turn=False)
        target = f"{place.tensor}.at{place.index}"
    is_partial = bool(set(draft.grid) - set(kept)) and not is_counted
    draft.write(f"{target}.{how}({text})", merge_mutations(target, how, text) if is_partial else None)


def scatter(draft, name, axes):
    """A merge of each element, or of each row, at a position that comes from data."""
    how, dtype, name = _merged(draft, name, axes)
    size = draft.pick(1, 7, 256, 256, 1000, 5000, 70000)
    if axes[1:] and draft.frame != "list" and draft.chance(0.4):
        draft.note("merge of rows")
        rows, columns = min(size, 300), ":" if axes[1] in WHOLE else axes[1]
        ids = positions.gather(draft, axes[0], rows, may_repeat=True)
        target = f"{_counters(draft, (rows, draft.extents[0][axes[1]]), dtype)}.at[{ids}, {columns}]"
    else:
        draft.note(f"merge into a {'small' if size <= 1000 else 'large'} target")
        ids = load(draft, axes, kind := draft.pick(torch.uint8, torch.int16, I32, I64))[0]
        ids = ids if kind == torch.uint8 else f"{ids} % {size + 2} - 1"
        target = f"{_counters(draft, (size,), dtype)}.at[{ids}]"
        name = "1" if name.isidentifier() and draft.chance(0.3) else name
    draft.write(f"{target}.{how}({name})")


def _merge_a_scalar(draft, name, axes):
    """One that every work item has. Its maximum doesn't depend on how many they are."""
    draft.note("merge of a scalar argument")
    target, text = f"{_counters(draft, (1,), F32)}.at[0]", scalar(draft)
    draft.write(f"{target}.max({text})", {"work items counted": f"{target}.max({text})\n{target}.add(1.0)"})


# Other results


def _second_store(draft, name, axes):
    store(draft, around(draft, name, axes, 1), axes)


def store_integers(draft, name, axes):
    text, kind = wide_integers(draft, axes), draft.pick(*DTYPES, *INTEGERS)
    draft.write(output(draft, axes, kind).assignment(text))


def store_converted(draft, name, axes):
    """From the whole range of one dtype to another."""
    source, kind = draft.pick(*DTYPES, I64, F32), draft.pick(*DTYPES, *BYTES)
    if draft.chance(0.2):
        text, source = viewed(draft, axes, (F32, F16, BF16, *FP8)), F32
    else:
        text = str(load(draft, axes, source, is_wild=True)[0])
    if source == I64 and kind.itemsize == 1 and kind in INTEGERS:
        draft.note("int64 stored to a byte")
    elif draft.chance(0.4):
        text = f"{text}.to({draft.pick(*DTYPES)})"
    draft.note("full-range conversion")
    draft.write(output(draft, axes, draw_format(draft) if axes[1:] and draft.chance(0.15) else kind).assignment(text))


def _read_a_neighbour(draft, name, axes):
    """No second argument is needed for one work item to read what another writes."""
    if draft.frame == "plain" and draft.is_at_least(2, axes):
        draft.note("unsafe read of a neighbour")
        draft.allow_refusal(tw.ArgumentError, tw.LanguageError, is_required=True)
        place = output(draft, axes, F32, is_read=True, is_direct=True, may_turn=False)
        put(draft, place, f"({name} + {place.with_entry('m', 'm.offset(1)')})")


# Each with its chance, and the feature that it needs.
EXTRAS = (
    (_second_store, 0.15, None),
    (merge, 0.05, None),
    (merge, 0.9, "merges"),
    (merge, 0.3, "merges"),
    (scatter, 0.05, None),
    (scatter, 0.5, "merges"),
    (_merge_a_scalar, 0.15, "merges"),
    (store_integers, 0.2, "dtypes"),
    (store_integers, 0.2, "extremes"),
    (store_converted, 0.3, "dtypes"),
    (_read_a_neighbour, 0.2, "unsafe aliases"),
)


def _result_mutations(draft, axes):
    axis = draft.pick(*(axis for axis in axes if axis in draft.grid))
    position, index = axes.index(axis), f"{axis}.index"
    return {
        "one tile's maximum stored": f"{{0}} = {{0}} - {{0}}.max({position}, keepdims=True)",
        "softmax over one tile": f"{{0}} = tw.exp({{0}}) / tw.exp({{0}}).sum({position}, keepdims=True)",
        "branch on one tile": "if abs({0}).sum() > 20:\n    {0} = {0} * 0.5",
        "choice by one tile": f"{{0}} = tw.where({{0}} < {{0}}.max({position}, keepdims=True) - 0.1, {{0}}, 9.0)",
        "a tile's first position stored": f"{{0}} = {{0}} + {index}.min()",
        "a tile's size stored": f"{{0}} = {{0}} * ({index} >= 0).sum()",
    }


def branch(draft, name, axes):
    """Changes a tile under a run-time `if`. A chunk's keeps its edge, so that both arms have the same."""
    with draft.without(*["rearrangements"] * bool(draft.chunks)):
        for header in [f"if {condition(draft)}:", "else:"][: draft.pick(1, 2)]:
            with draft.block(header):
                draft.write(f"{name} = {around(draft, name, axes, 1)}")


def finish(draft, text, axes):
    """The epilogue."""
    name = draft.name(around(draft, text, axes), axes, _result_mutations(draft, axes))
    if draft.chance(0.15):
        branch(draft, name, axes)
    if draft.chance(0.9, "reloads"):
        draft.weighted(RELOADS | {_load_other_columns: 6 * (axes[-1] in WHOLE)})(draft, name, axes)
    else:
        store(draft, name, axes)
    for extra, probability, feature in EXTRAS:
        if draft.chance(probability, feature):
            extra(draft, name, axes)
