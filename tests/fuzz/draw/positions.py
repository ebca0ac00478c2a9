"""Draws what says where a tile lies: offsets, slices, gathers and group ends."""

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


def loaded(draft, number, dtype=None):
    """A scalar that only the device knows."""
    return f"{draft.declare('n', Integers([number], dtype or draft.pick(I32, I64)))}[0]"


def _run_time_offset(draft, axis, may_vary):
    draft.note("run-time offset")
    if may_vary and draft.frame != "plain" and draft.chance(0.5):
        return f"{axis}.offset(g * {draft.pick(64, 64, 8, 3)} - {draft.pick(0, 0, 1, 16)})"
    if draft.chance(0.4, "extremes"):
        draft.note("offset past the end")
        shift = draft.pick(2**31 - 1, 2**31 - 70, -(2**31), 2**32, -(2**32) + 1, 2**63 - 1, -(2**63))
        return f"{axis}.offset({loaded(draft, shift, I32 if -(2**31) <= shift < 2**31 else I64)})"
    shift = draft.pick("{}", "{}", "{} * 8", "{} * 8 + 1", "{}).offset(2").format(
        loaded(draft, draft.pick(-1, 0, 1, 2))
    )
    return f"{axis}.offset({shift})"


def piece(draft, length):
    """A slice that takes `length` elements, and the extent of a dimension that has them."""
    step = draft.pick(1, 1, 1, 2, 2, 3, 4, -1, -2)
    before, after = (draft.pick(*(0, 16, 64) if draft.aligned else (0, 1, 3, 8)) for _ in range(2))
    reach = (length - 1) * abs(step) + 1
    first, last, extent = before, before + reach - 1, before + reach + after
    start, stop = (first, last + 1) if step > 0 else (last, first - 1)
    ends = [draft.pick(end, end, end - extent) if 0 <= end < extent else "" for end in (start, stop)]
    return f"{ends[0]}:{ends[1]}{f':{step}' * (step != 1)}", extent


def offset(draft, axis, *, may_vary):
    """With `may_vary`, each group may have its own."""
    if draft.chance(0.4):
        return _run_time_offset(draft, axis, may_vary)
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
