"""Draws an output that shares memory with an input that the kernel has already loaded.

A call is safe if the two are disjoint, or if each of the grid's axes runs along the same dimension of both, from the
same position. Then it must run. Otherwise a work item reads what another writes, and the call must be refused.
"""

from dataclasses import replace

import numpy as np

import tilewright as tw
from tests.fuzz.arguments import View
from tests.fuzz.draw.tensors import blocked_axes, direct_entries, leading_shape, place_of, take_blocks


def _share(draft, source, shape, *, dimension=-1, starts=(0, 0), step=1, is_transposed=False):
    """Puts the input and an output of `shape` in one buffer, from `starts` on along `dimension`. Gives the output."""
    record, views = draft.arguments[source.name], []
    for extents, start in zip((record.shape, shape), starts):
        views.append([slice(extent) for extent in extents])
        views[-1][dimension] = slice(start, start + step * extents[dimension], step)
    buffer = replace(record, shape=tuple(max(one.stop, other.stop) for one, other in zip(*views)))
    draft.arguments[source.name] = View(buffer, tuple(views[0]))
    return View(buffer, tuple(views[1]), is_transposed)


def _is_aligned(draft, source, axes):
    return source.is_direct and all(source.axes.find(axis) == axes.find(axis) >= 0 for axis in draft.grid)


def _same(draft, source, axes, shape):
    record = draft.arguments[source.name]
    if not (source.is_direct and source.axes == axes and set(draft.grid) <= set(axes) and record.shape == shape):
        return None
    if not isinstance(record.kind, tw.Format):
        return "same tensor in and out", record
    has_one_scale = np.size(record.options.get("global_scale")) == 1
    if has_one_scale and take_blocks(draft, blocked_axes(record.kind, axes, record.options["axis"])):
        return "same scaled tensor in and out", record
    return None


def _in_place(draft, source, axes, shape):
    if not _is_aligned(draft, source, axes):
        return None
    if len(axes) == 2 and draft.chance(0.5):
        return "in place through a transpose", _share(draft, source, shape, is_transposed=True)
    return "in place through a view", _share(draft, source, shape)


def _halves(draft, source, axes, shape):
    dimension = -draft.rng.randint(1, len(axes))
    starts = draft.pick((0, draft.arguments[source.name].shape[dimension]), (shape[dimension], 0))
    kind = "halves side by side" if dimension == -1 and axes[1:] else "halves one after the other"
    return kind, _share(draft, source, shape, dimension=dimension, starts=starts)


def _interleaved(draft, source, axes, shape):
    dimension = -draft.rng.randint(1, len(axes))
    view = _share(draft, source, shape, dimension=dimension, starts=draft.pick((0, 1), (1, 0)), step=2)
    return f"interleaved {'columns' if dimension == -1 else 'rows'}", view


def _shifted(draft, source, axes, shape):
    if not _is_aligned(draft, source, axes):
        return None
    dimension, starts = axes.index(draft.pick(*draft.grid)) - len(axes), draft.pick((0, 1), (1, 0))
    return "unsafe shifted overlap", _share(draft, source, shape, dimension=dimension, starts=starts)


def _crossed(draft, source, axes, shape):
    if not source.is_direct or _is_aligned(draft, source, axes) or set(source.axes) == set(axes):
        return None
    return "unsafe overlap with an operand", _share(draft, source, shape)


def _transposed(draft, source, axes, shape):
    if not source.is_direct or source.axes != axes[::-1] or len(axes) == 1:
        return None
    return "unsafe transposed overlap", _share(draft, source, shape)


SAFE, UNSAFE = (*(_same, _in_place) * 4, _halves, _interleaved), (*[_shifted, _transposed] * 3, _crossed)


def aliased_output(draft, axes):
    """A place for a tile of `axes`, which has each of the grid's and of the open loops'. None if it draws no alias."""
    is_unsafe = draft.frame == "plain" and draft.is_at_least(2, "mnkj") and draft.chance(0.9, "unsafe aliases")
    lead = leading_shape(draft, axes)
    sources = [x for x in draft.inputs if (len(x.axes), len(x.entries)) == (len(axes), len(lead) + len(axes))]
    if not sources or draft.frame == "list" or not (is_unsafe or draft.chance(0.8, "aliases")):
        return None
    for source in draft.rng.choices(sources, k=8):
        record, draw = draft.arguments[source.name], draft.pick(*(UNSAFE if is_unsafe else SAFE))
        own = draft.pick(axes, axes, axes[::-1])  # as they lie in the buffer
        shape = (*lead, *(draft.extents[0][axis] for axis in own))
        if (draw is _same or not isinstance(record.kind, tw.Format)) and (found := draw(draft, source, own, shape)):
            kind, view = found
            draft.note(kind)
            draft.inputs = [place for place in draft.inputs if place != source]
            if is_unsafe:
                draft.allow_refusal(tw.ArgumentError, is_required=True)
            own = own[::-1] if isinstance(view, View) and view.is_transposed else own
            place = place_of(draft, draft.declare("y", view), direct_entries(lead, own), own, record.kind, own != axes)
            draft.outputs.append(place)
            return place
    return None
