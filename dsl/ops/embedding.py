"""`embedding_bag` over a table of any format."""

import torch

import tilewright as tw
from tilewright.ops.custom import check_integers, custom_op, describe, refuse


@tw.kernel
def sum_bags(
    table: tw.Tensor, ids: tw.Tensor, ends: tw.Tensor, weights: tw.Tensor | None, y: tw.Tensor, *, mean: bool
) -> None:
    for bag, d in tw.grid(tw.each(y.shape[0]), y.shape[1]):
        total, count = tw.zeros(d), 0
        for j in tw.loop(tw.ragged(ids.shape[0], ends)[bag]):
            rows = table[ids[j], d]
            total += (rows if weights is None else rows * weights[j][:, None]).sum(0)
            count += tw.full(j, value=1).sum()
        y[bag, d] = total / tw.maximum(count, 1) if mean else total


@custom_op("tilewright::embedding_bag")
def embedding_bag(
    table: torch.Tensor | tw.Scaled,
    ids: torch.Tensor,
    ends: torch.Tensor,
    *,
    weights: torch.Tensor | None = None,
    mode: str = "sum",
    out_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """The sum or mean of rows `ids[ends[i - 1]:ends[i]]` of `table`, for each bag i. A row out of range is zeros."""
    if mode not in ("sum", "mean"):
        refuse(f"There is no mode {mode!r}.", 'Use "sum" or "mean".')
    if not isinstance(table, torch.Tensor | tw.Scaled) or len(table.shape) != 2:
        refuse(f"table is {describe(table)}.", "Pass a matrix.")
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.ndim != 1:
        refuse(f"ids is {describe(ids)}.", "Pass one vector of integers, with the bags end to end.")
    check_integers("ends", ends, 1, "(bags,)")
    y = ids.new_empty((ends.shape[0], table.shape[1]), dtype=out_dtype)
    sum_bags(table, ids, ends, weights, y, mean=mode == "mean")
    return y
