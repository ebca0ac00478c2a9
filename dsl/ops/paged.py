"""`paged_attention`: one query for each sequence and head, over keys and values that lie in pages.

If there would be too few work items for the chip, each takes a part of its sequence's keys, and `join` weighs the
parts' results by their log-sum-exps. A lone part's result is the operator's.
"""

import math
from typing import Any

import torch

import tilewright as tw
from tilewright.core.formats import FP8
from tilewright.core.integers import cdiv
from tilewright.core.locations import public
from tilewright.dispatch.parts import run_for_part
from tilewright.ops.activations import Tile
from tilewright.ops.custom import check_integers, custom_op, describe, refuse
from tilewright.ops.softmax import (
    HALVES,
    LOG2_E,
    attend,
    by_head,
    check_heads,
    checked_scale,
    checked_window,
    finish,
    scaled,
)
from tilewright.scheduling import invariance
from tilewright.targets import TARGETS

Cache = torch.Tensor | tw.Scaled
KEYS = 128  # a part has a multiple of them
LATENT_HEADS = 64  # that one block can hold the sums of
_BUSY = 0.8  # the share of the chip that counts as all of it
_USUAL_PROCESSORS = TARGETS["sm_90a"].processors  # CPU and meta tensors follow an H100


def part_of(lens: tw.Tensor, b: Tile, s: Tile, parts: Tile, room: Tile, window: Tile | None) -> tuple[Tile, Tile, Tile]:
    """The length of sequence b, and the bounds of its part s."""
    length = tw.minimum(lens[b], room)
    seen = length if window is None else tw.minimum(length, window)
    share = (seen + parts * KEYS - 1) // (parts * KEYS) * KEYS
    start = s * share if window is None else s * share + length - seen
    return length, start, start + share


@tw.kernel
def decode(
    q: tw.Tensor,
    keys: tw.Tensor,
    values: tw.Tensor,
    table: tw.Tensor,
    lens: tw.Tensor,
    o: tw.Tensor,
    lse: tw.Tensor,
    k_scale: tw.Tensor | None,
    v_scale: tw.Tensor | None,
    scale: float,
    window: int | None,
) -> None:
    """q is (batch, heads, group, depth), and o is (parts, batch, heads, group, depth)."""
    (parts, batches, heads, group, depth), page = o.shape, keys.shape[1]
    for b, h, s in tw.grid(tw.each(batches), tw.each(heads), tw.each(parts)):
        query, factor = q[b, h, :, :], scaled(scale * LOG2_E, k_scale, h)
        length, start, stop = part_of(lens, b, s, parts, table.shape[1] * page, window)
        top, total, acc = tw.full(group, value=-math.inf), tw.zeros(group), tw.zeros(group, depth)
        for j in tw.loop(length, start=start, stop=stop):
            at = table[b, j.index // page], j.index % page
            top, total, acc = attend(query @ keys[*at, h, :].T, factor, values[*at, h, :], q.dtype, top, total, acc)
        o[s, b, h, :, :], lse[s, b, h, :] = finish(top, total, acc, scaled(1.0, v_scale, h))


@tw.kernel
def decode_latent(
    q: tw.Tensor,
    cache: tw.Tensor,
    table: tw.Tensor,
    lens: tw.Tensor,
    o: tw.Tensor,
    lse: tw.Tensor,
    k_scale: tw.Tensor | None,
    scale: float,
    window: int | None,
    *,
    depth: int,
) -> None:
    """A cached row is a key, and its first `depth` columns are the value. The cache may have an axis of one head."""
    (parts, batches, heads, _), page, head = o.shape, cache.shape[1], [0] * (len(cache.shape) - 3)
    for b, s, h in tw.grid(tw.each(batches), tw.each(parts), heads):
        query, factor = q[b, h, :], scaled(scale * LOG2_E, k_scale, 0)
        length, start, stop = part_of(lens, b, s, parts, table.shape[1] * page, window)
        top, total, acc = tw.full(h, value=-math.inf), tw.zeros(h), tw.zeros(h, depth)
        for j in tw.loop(length, start=start, stop=stop):
            rows = cache[table[b, j.index // page], j.index % page, *head, :]
            top, total, acc = attend(query @ rows.T, factor, rows[:, :depth], q.dtype, top, total, acc)
        o[s, b, h, :], lse[s, b, h] = finish(top, total, acc, scaled(1.0, k_scale, 0))


@tw.kernel
def join(parts: tw.Tensor, part_lse: tw.Tensor, o: tw.Tensor, lse: tw.Tensor) -> None:
    """parts is (parts, rows, depth). One with no key has no weight."""
    for m in tw.grid(o.shape[0]):
        top, total, acc = tw.full(m, value=torch.finfo(torch.float32).min), tw.zeros(m), tw.zeros(m, o.shape[1])
        for s in tw.loop(parts.shape[0]):
            own = part_lse[s, m] * LOG2_E
            new_top = tw.maximum(top, own.max(0))
            weight, decay = tw.exp2(own - new_top[None, :]), tw.exp2(top - new_top)
            acc = acc * decay[:, None] + (weight[:, :, None] * parts[s, m, :]).sum(0)
            top, total = new_top, total * decay + weight.sum(0)
        o[m, :], lse[m] = finish(top, total, acc)


@public
def paged_attention(
    q: torch.Tensor,
    keys: Cache,
    values: Cache | None,
    table: torch.Tensor,
    lens: torch.Tensor,
    *,
    value_depth: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of q, which is (batch, heads, depth), to the first `lens[b]` keys in the pages `table[b]`.

    Caches are (pages, page, heads, depth), in any format. In the latent form `values` is None, and the first
    `value_depth` columns of `keys` stand for them. An empty sequence gives zeros.
    """
    _check(q, keys, values, table, lens, value_depth)
    if values is None and v_scale is not None:
        refuse("v_scale is given, but there are no values.", "Give the latent cache's one scale as k_scale.")
    heads = 1 if values is None else keys.shape[2]
    k_scale, v_scale = by_head("k_scale", k_scale, heads), by_head("v_scale", v_scale, heads)
    options = value_depth, checked_scale(scale, q.shape[2]), checked_window(window)
    o, lse = _paged_attention(q, keys, values, table, lens, k_scale, v_scale, *options)
    return (o, lse) if return_lse else o


def _check(
    q: torch.Tensor, keys: Cache, values: Cache | None, table: torch.Tensor, lens: torch.Tensor, value_depth: int | None
) -> None:
    if not isinstance(q, torch.Tensor) or q.dtype not in HALVES or q.ndim != 3:
        refuse(f"q is {describe(q)}.", "Pass bf16 or fp16 of shape (batch, heads, depth).")
    if (values is None) == (value_depth is None):
        fact = "Neither values nor value_depth is" if values is None else "Both values and value_depth are"
        refuse(
            f"{fact} given.",
            "Give values or, for a latent cache, None and how many of the keys' columns are the value.",
        )
    for name, x in [("keys", keys)] if values is None else [("keys", keys), ("values", values)]:
        if not isinstance(x, tw.Scaled) and (not isinstance(x, torch.Tensor) or x.dtype not in (q.dtype, *FP8)):
            refuse(f"{name} is {describe(x)}.", f"Pass {q.dtype}, as q is, or FP8 or a tw.Scaled.")
    shape, depth = tuple(keys.shape), q.shape[2]
    if values is None:
        if shape[2:] not in ((depth,), (1, depth)):
            refuse(f"The latent cache has shape {shape}.", f"Pass (pages, page, {depth}) or (pages, page, 1, {depth}).")
        if not isinstance(value_depth, int) or not 0 < value_depth <= depth:
            refuse(f"value_depth is {value_depth!r}.", f"Pass an int from 1 to the keys' depth, {depth}.")
    elif len(shape) != 4 or shape[3] != depth or tuple(values.shape[:-1]) != shape[:3]:
        fact = f"keys has shape {shape}, and values {tuple(values.shape)}."
        refuse(fact, f"Pass (pages, page, heads, {depth}), and values that differ from that only in depth.")
    else:
        check_heads(q.shape[1], shape[2])
    if shape[1] == 0:
        refuse(f"keys has shape {shape}, so a page has no slot.", "Give a page at least one.")
    check_integers("table", table, 2, "(batch, pages of a sequence)")
    check_integers("lens", lens, 1, "(batch,)")
    if table.shape[0] != q.shape[0] or lens.shape[0] != q.shape[0]:
        fact = f"q has {q.shape[0]} sequences, table has {table.shape[0]} and lens has {lens.shape[0]}."
        refuse(fact, "Give each the same number.")


def count_parts(items: int, keys: int, processors: int) -> int:
    """The fewest that keep the chip busy, for `items` work items of up to `keys` keys."""
    if invariance.is_on or not isinstance(items * keys, int):  # symbolic shapes launch nothing, and need no guards
        return 1
    parts, most = 1, cdiv(keys, 2 * KEYS) if items < processors else 1
    while parts < most and items * parts < _BUSY * processors * math.ceil(items * parts / processors):
        parts += 1
    return parts


@custom_op("tilewright::paged_attention")
def _paged_attention(
    q: torch.Tensor,
    keys: torch.Tensor | tw.Scaled,
    values: torch.Tensor | tw.Scaled | None,
    table: torch.Tensor,
    lens: torch.Tensor,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
    value_depth: int | None,
    scale: float,
    window: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    batches, heads, _ = q.shape
    depth = value_depth or 0 if values is None else values.shape[3]
    o, lse = q.new_empty(batches, heads, depth), q.new_empty((batches, heads), dtype=torch.float32)
    if not lse.numel():
        return o, lse
    blocks, room = cdiv(heads, LATENT_HEADS) if values is None else keys.shape[2], table.shape[1] * keys.shape[1]

    def run(processors: int) -> None:
        parts = count_parts(batches * blocks, torch.sym_min(room, window) if window else room, processors)
        part_o, part_lse = (x[None] if parts == 1 else lse.new_empty(parts, *x.shape) for x in (o, lse))
        if values is None:
            decode_latent(q, keys, table, lens, part_o, part_lse, k_scale, scale, window, depth=int(depth))
        else:
            groups = blocks, heads // blocks
            results = part_o.unflatten(2, groups), part_lse.unflatten(2, groups)
            decode(q.unflatten(1, groups), keys, values, table, lens, *results, k_scale, v_scale, scale, window)
        if parts > 1:
            join(part_o.flatten(1, 2), part_lse.flatten(1), o.flatten(0, 1), lse.flatten())

    own = torch.cuda.get_device_properties(q.device).multi_processor_count if q.is_cuda else _USUAL_PROCESSORS
    run_for_part(run, own, _USUAL_PROCESSORS)
    return o, lse
