"""Draws tensor arguments, each with the index at which the kernel takes a tile of it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

import tilewright as tw
from tests.fuzz.arguments import Poisoned, Random
from tests.fuzz.draw import positions
from tests.fuzz.draw.draft import WHOLE
from tests.fuzz.draw.dtypes import BF16, E4M3, F16, F32, FP4, FP8, exponent_of, name_of
from tests.support.operands import INTEGER_CODES, NIBBLES, VIEWS


@dataclass(frozen=True)
class Place:
    """A tile of an argument. Its text is a load."""

    name: str
    tensor: str  # the name, or the list's item
    entries: tuple[str, ...]
    axes: str  # in the order of the tensor's dimensions
    kind: object
    is_transposed: bool  # whether the kernel's tile has them in the other order

    @property
    def index(self):
        return f"[{', '.join(self.entries)}]"

    @property
    def is_direct(self):
        """Whether it has neither an offset nor a gather."""
        return all(len(entry) == 1 for entry in self.entries)

    def with_entry(self, old, new):
        return replace(self, entries=tuple(new if entry == old else entry for entry in self.entries))

    def turned(self, text):
        return f"({text}).T" if self.is_transposed else text

    def assignment(self, text):
        return f"{self.tensor}{self.index} = {self.turned(text)}"

    def __str__(self):
        return f"{self.tensor}{self.index}{'.T' * self.is_transposed}"


def draw_view(draft):
    weights = (16, 3, 3, 0, 0) if draft.aligned else (12, 3, 2, 1, 1) if draft.is_odd else (4, 2, 5, 1, 1)
    return draft.rng.choices(VIEWS, weights)[0]


def leading_shape(draft, axes):
    """The dimension of groups that an output over `axes` needs, if it needs one."""
    return (draft.groups,) if draft.frame == "batch" or (draft.frame == "ragged" and "m" not in axes) else ()


def place_of(draft, name, entries, axes, kind, is_transposed):
    place = Place(name, f"{name}[g]" if draft.frame == "list" else name, tuple(entries), axes, kind, is_transposed)
    for position, axis in enumerate(axes, len(entries) - len(axes)):
        draft.sizes.setdefault(axis, f"{place.tensor}.shape[{position}]")
    return place


def direct_entries(lead, axes):
    return ["g"] * len(lead) + [":" if axis in WHOLE else axis for axis in axes]


def _access(draft, prefix, axes, kind, make, *, lead, is_transposed, fixed=""):
    """Declares the tensor that `make` draws from a shape. Axes that aren't `fixed` may be moved or gathered."""
    packed = axes if isinstance(kind, tw.Format) and kind.element in NIBBLES else ""  # their extents stay even
    entries, margins = direct_entries(lead, axes), dict.fromkeys(axes, 0)
    for position, axis in enumerate(axes, len(lead)):
        if axis in WHOLE and axis not in fixed + packed and axis in draft.sizes and draft.chance(0.3, "rearrangements"):
            entries[position], extent = positions.piece(draft, draft.length(axis))
            margins[axis] = extent - draft.length(axis)
            draft.note(f"sliced {'input' if prefix == 'x' else 'output'}")
        if (
            axis in WHOLE + fixed
            or axis not in draft.sizes
            or not (draft.chance(0.07) or draft.chance(0.15, "extremes"))
        ):
            continue
        margins[axis] = draft.pick(64, 128) if draft.aligned else draft.pick(0, 2, 16, 34)
        if draft.frame == "list" or draft.chance(0.6):
            entries[position] = positions.offset(draft, axis, may_vary=prefix == "x")
        else:
            entries[position] = positions.gather(draft, axis, draft.extents[0][axis] + margins[axis])
    records = [make((*lead, *(extents[axis] + margins[axis] for axis in axes))) for extents in draft.extents]
    name = draft.declare(prefix, records if draft.frame == "list" else records[0])
    return place_of(draft, name, entries, axes, kind, is_transposed)


def _note(draft, place, role):
    record, name = draft.record(place.name), name_of(place.kind)
    draft.note(f"{name} {role}", f"{record.view} view")
    if len(place.axes) == 2 and record.view == "contiguous" and record.shape[-1] % 2:
        draft.note(f"{name} with odd rows", *[f"{name} with odd rows in a product"] * (role in ("operand", "mask")))


def _packable(draft, form, axis):
    """A format of 4 bits needs an even extent."""
    is_odd = any(extents[axis] % 2 for extents in draft.extents)
    return (
        form.replace(element=E4M3 if form.element == FP4 else torch.int8)
        if form.element in NIBBLES and is_odd
        else form
    )


def _scaling(draft, form, exponent):
    """The options that divide a tensor's values by 2 to the `exponent`."""
    factor = 0.7 * 2.0**-exponent
    if form.scale in FP8 and draft.chance(0.25):
        draft.note("amax")
        return {"amax": [factor * 448 * (6 if form.element == FP4 else 448)]}
    draft.note("global scale")
    return {"global_scale": [factor] if draft.chance(0.5) else factor}


def _layout(draft, form):
    """The options that say how its parts lie in memory, and which zero points it has."""
    if codes := INTEGER_CODES.get(form.element):
        zeros = draft.pick(None, "each", *[None, None] if codes[0] else ["each", len(codes) // 2], 3)
        draft.note({None: "no zero point", "each": "zero point for each block"}.get(zeros, "one zero point"))
        return {"zeros": zeros, "words": form.element in NIBBLES and draft.frame != "list" and draft.chance(0.5)}
    return {"layout": "128x4"} if form.scale.itemsize == 1 and form.block[0] == 1 and draft.chance(0.35) else {}


def _several_scales(draft, shape, options):
    """One for each group, or for each position across the blocks."""
    varying = 0 if len(shape) > 2 and draft.chance(0.8) else -3 - options["axis"]
    draft.note(f"global scale for each {'row' if varying else 'group'}")
    factors = np.array([draft.rng.uniform(0.5, 1.5) for _ in range(max(shape[varying], 1))]) * options["global_scale"]
    return {"global_scale": np.moveaxis(factors.reshape(-1, *[1] * (len(shape) - 1)), 0, varying).tolist()}


def load(draft, axes, kind=None, *, role="input", is_unit=False, is_wild=False):
    """Gives a new input's place, and the exponent of its typical value, which `is_unit` makes 0 for a format."""
    kind, view, options = kind or draft.pick(BF16, BF16, F16, F32), draw_view(draft), {}
    is_transposed = len(axes) == 2 and draft.chance(0.2)
    axes = axes[::-1] if is_transposed else axes
    if isinstance(kind, tw.Format):
        axis = -2 if is_transposed != draft.chance(0.1) else -1
        kind = _packable(draft, kind, axes[axis])
        options = {"axis": axis} | _layout(draft, kind)
    exponent = exponent_of(kind)
    if options and (is_unit or draft.chance(0.4)):
        options, exponent = options | _scaling(draft, kind, exponent), 0
    is_finite = not ((options or kind.is_floating_point) and draft.chance(0.5, "non-finite"))
    if not is_finite:
        draft.note(f"non-finite {'format' if options else 'FP8' if kind in FP8 else 'float'}", f"non-finite {role}")

    is_several = "global_scale" in options and draft.frame != "list" and draft.chance(0.35)

    def make(shape):
        own = options | (_several_scales(draft, shape, options) if is_several else {})
        return Random(shape, kind, draft.rng.randrange(2**30), view, own, is_wild, is_finite)

    lead = leading_shape(draft, axes) if draft.chance(0.7) else ()
    draft.inputs.append(place := _access(draft, "x", axes, kind, make, lead=lead, is_transposed=is_transposed))
    _note(draft, place, role)
    return place, exponent


def blocked_axes(form, axes, axis):
    """The extent of a block along each of the axes that it spans."""
    runs = {axes[axis]: form.block[1], axes[-1 - (axis == -1)]: form.block[0] * form.amax_rows}
    return {own: run for own, run in runs.items() if run > 1}


def take_blocks(draft, runs):
    """Whether a store can have these blocks. If so, schedules will allow for them."""
    if runs.keys() & {*draft.unaligned, draft.rows, *"m" * (draft.frame == "ragged")}:
        return False
    if any(draft.chunks.get(axis, run) % run for axis, run in runs.items()):
        return False
    draft.runs |= {axis: math.lcm(run, draft.runs.get(axis, 1)) for axis, run in runs.items()}
    return True


def output(draft, axes, kind, *, is_read=False, is_direct=False, may_turn=True):
    """Declares an output. If it is read before it is written, or is scaled, it starts with random values."""
    view, options, runs = draw_view(draft), {}, {}
    is_transposed = len(axes) == 2 and may_turn and draft.chance(0.2)
    axes = axes[::-1] if is_transposed else axes
    if isinstance(kind, tw.Format):
        axis = draft.pick(-1, -2)
        runs = blocked_axes(kind, axes, axis)
        may_have_gaps = "cat along chunks" in draft.kinds and runs.keys() & draft.chunks
        if not may_have_gaps and take_blocks(draft, runs):
            kind = _packable(draft, kind, axes[axis])
            options = {"axis": axis} | _layout(draft, kind)
            if is_read or draft.chance(0.3):
                options |= _scaling(draft, kind, exponent_of(kind) if is_read else 3)
            if not is_read and kind.element not in INTEGER_CODES and draft.chance(0.1):
                draft.note("stochastic rounding")
                options["seed"] = [draft.rng.randrange(-(2**63), 2**63)]
        else:
            kind = F32

    def make(shape):
        if is_read or options:
            return Random(shape, kind, draft.rng.randrange(2**30), view, options)
        return Poisoned(shape, kind, view)

    lead, fixed = leading_shape(draft, axes), axes if is_direct else "".join(runs)
    draft.outputs.append(
        place := _access(draft, "y", axes, kind, make, lead=lead, is_transposed=is_transposed, fixed=fixed)
    )
    _note(draft, place, "output")
    return place
