"""Draws what says where a tile lies: offsets, gathers, group ends and the extents of loops."""

import contextlib

import tilewright as tw
from tests.fuzz.arguments import Integers
from tests.fuzz.draw.dtypes import I32, I64

# Each of these sums is within a few of 2^32 or -2^32, so one that wraps lands inside the tensor.
_WRAPPING = {
    "offset({} * {})": ((2**16, 2**16), (-(2**30), 4), (2**31 - 1, 2)),
    "offset({} + {})": ((2**31 - 1, 2**31 - 1), (-(2**31), -(2**31)), (2**31 - 1, -(2**31))),
    "offset({}).offset({})": ((2**31 - 1, 2**31 - 1), (-(2**31), -(2**31) + 1), (2**31 - 1, -(2**31))),
}


def near_limit(draft):
    """An int32 at or near one end of its range. A call may refuse to compute positions from it."""
    draft.allow_refusal(tw.ArgumentError)
    distance = draft.pick(0, 1, 15, 63, 64, 255, 1023, 2**16 - 1)
    return draft.pick(2**31 - 1 - distance, -(2**31) + distance)


def offset(draft, axis):
    if not draft.chance(0.7, "extremes"):
        draft.note("offset")
        return f"{axis}.offset({draft.pick(0, 64) if draft.aligned else draft.pick(-3, 1, 16, 40)})"
    extent, form = draft.extents[0][axis], draft.weighted({"limit": 4, "negative": 2, "past": 2, "wrapping": 1})
    if form == "wrapping":
        draft.note("offset that would wrap")
        draft.allow_refusal(tw.ArgumentError)
        text = draft.pick(*_WRAPPING)
        return f"{axis}.{text.format(*(draft.declare('i', shift) for shift in draft.pick(*_WRAPPING[text])))}"
    if form == "limit":
        shift = near_limit(draft)
        draft.note("offset near 2^31" if shift > 0 else "offset near -2^31")
    else:
        draft.note("negative offset" if form == "negative" else "offset past the end")
        # The larger ones are a multiple of 2^32 bytes away, or nearly, for some strides.
        shift = draft.pick(extent // 2 + 1, extent + 130, 2**24, 2**30) * (-1 if form == "negative" else 1)
    return f"{axis}.offset({draft.declare('i', shift) if draft.chance(0.75) else shift})"


def gather(draft, axis, length, *, may_repeat=False):
    """An index for each position of `axis`, into a dimension of `length`. Some are out of range."""
    extent, dtype = draft.extents[0][axis], draft.pick(I32, I64)
    ids = (draft.rng.choices if may_repeat else draft.rng.sample)(range(-2, length + 2), k=extent)
    draft.note("gather")
    if "extremes" in draft.features:
        draft.note("gather beyond 32 bits" if dtype == I64 else "gather near 2^31")
        top = 2 ** (8 * dtype.itemsize - 1)
        shifts = (2**32, -(2**32), 2**31, 2**40) if dtype == I64 else (2**30, -(2**30), 2**24)
        ids = [draft.pick(top - 1, -top, *(i + x for x in shifts)) if draft.chance(0.3) else i for i in ids]
    return f"{draft.declare('ids', Integers(ids, dtype))}[{':' if axis in 'de' else axis}]"


def ends(draft, axis):
    step, extent, dtype = draft.pick(1, 1, 8, 64), draft.extents[0][axis], draft.pick(I32, I32, I64)
    found = sorted(draft.rng.randint(0, extent * 5 // 4) // step * step for _ in range(draft.groups))
    if draft.chance(0.6):
        found[-1] = max(found[-1], extent)
    if draft.chance(0.6, "extremes"):
        draft.note("extreme group ends")
        dtype = draft.pick(I32, I64)
        found[0] = draft.pick(found[0], -(2**32) + 3 if dtype == I64 else -(2**31))
        found[-1] = 2**32 + 1 if dtype == I64 else 2**31 - 1
    if found[-1] <= 0:
        draft.note("empty range")
    return draft.declare("ends", Integers(found, dtype))


@contextlib.contextmanager
def loop(draft, axis, extent=None):
    """With no `extent`, it may run over some of its axis, or past the end."""
    if not extent and draft.frame == "batch" and draft.chance(0.3):
        draft.note("ragged loop")
        extent = f"tw.ragged({axis.upper()}, {ends(draft, axis)})[g]"
    elif not extent and draft.chance(0.06):
        draft.note("loop to a loaded extent")
        length = draft.rng.randint(0, draft.extents[0][axis] + 20) - 2**32 * draft.chance(0.3, "extremes")
        if length <= 0:
            draft.note("empty range")
        extent = f"{draft.declare('length', Integers([length], I64))}[0]"
    draft.tiles.append(axis)
    with draft.block(f"for {axis} in tw.loop({extent or axis.upper()}):"):
        yield
