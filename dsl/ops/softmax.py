"""The online softmax that the attention kernels share, in base 2, and the arguments that their operators share."""

import math

import torch

import tilewright as tw
from tilewright.ops.activations import Tile
from tilewright.ops.custom import describe, refuse

LOG2_E = math.log2(math.e)
HALVES = torch.bfloat16, torch.float16
_WIDEST_WINDOW = 2**30  # so that a position and a window add up within 32 bits


def attend(
    score: Tile, scale: Tile, value: Tile, dtype: torch.dtype, top: Tile, total: Tile, acc: Tile
) -> tuple[Tile, Tile, Tile]:
    """Takes in a tile of keys, with probabilities rounded to `dtype`. `scale` includes log2(e), and isn't negative."""
    peak = score.max(1) * scale
    if dtype.itemsize == 1:  # the largest probability goes to the top of FP8's range, so that small ones survive
        peak -= math.floor(math.log2(torch.finfo(dtype).max))
    new_top = tw.maximum(top, peak)
    p, decay = tw.exp2(score * scale - new_top[:, None]), tw.exp2(top - new_top)
    return new_top, total * decay + p.sum(1), acc * decay[:, None] + p.to(dtype) @ value


def finish(top: Tile, total: Tile, acc: Tile, factor: Tile = 1.0) -> tuple[Tile, Tile]:
    """The result times `factor`, and the natural log-sum-exp. A row with no key has zeros and -inf."""
    return acc * tw.where(total == 0, 0, factor / total)[:, None], (top + tw.log2(total)) * math.log(2)


def scaled(x: Tile, scales: tw.Tensor | None, head: Tile) -> Tile:
    return x if scales is None else x * scales[head]


def checked_scale(scale: float | None, depth: int) -> float:
    if scale is not None and not 0 <= scale < math.inf:
        refuse(f"scale is {scale}.", "Pass a finite number that isn't negative, and negate q if need be.")
    return 1 / math.sqrt(max(depth, 1)) if scale is None else scale


def checked_window(window: int | None) -> int | None:
    if window is not None and (isinstance(window, bool) or not isinstance(window, int | torch.SymInt) or window < 1):
        refuse(f"window is {window!r}.", "Pass how many keys a query sees, counting the one at its position, or None.")
    return None if window is None else min(window, _WIDEST_WINDOW)


def by_head(name: str, scales: torch.Tensor | None, heads: int) -> torch.Tensor | None:
    if scales is None:
        return None
    is_fp32 = isinstance(scales, torch.Tensor) and scales.dtype == torch.float32
    if not is_fp32 or (scales.numel() != 1 and scales.shape != (heads,)):
        remedy = f"Pass fp32: one element, such as any of FP8_PER_TENSOR's equal scales, or a vector of {heads}."
        refuse(f"{name} is {describe(scales)}.", remedy)
    return scales.reshape(-1).expand(heads)


def check_heads(heads: int, key_heads: int) -> None:
    if heads % key_heads if key_heads else heads:
        refuse(f"q has {heads} heads, and the keys have {key_heads}.", "Give q a multiple of the keys' heads.")
