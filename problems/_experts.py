"""Private. What the mixtures of experts share: a router's choices, and MXFP4 weights."""

import torch

from tilewright.problems import _mxfp4 as mxfp4
from tilewright.problems._casts import Device

_CHUNK = 2**27  # weights that are drawn at once: all of them in fp32 would take tens of gigabytes


def routed(tokens: int, hidden: int, experts: int, top_k: int, shared: int, device: Device) -> list[torch.Tensor]:
    """The tokens, and the weights and numbers of their experts. Shared experts come last, with weight one."""
    x, router = (torch.randn(rows, hidden, dtype=torch.bfloat16, device=device) for rows in (tokens, experts))
    weights, chosen = (x @ (router * hidden**-0.5).T).softmax(1).topk(top_k, sorted=False)
    always = torch.arange(experts, experts + shared, device=device).expand(tokens, -1)
    return [x, torch.cat([weights, torch.ones_like(always)], 1).float(), torch.cat([chosen, always], 1).int()]


def matrices(count: int, rows: int, k: int, device: Device) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales. The scales have two dimensions, with the experts end to end."""
    codes, scales = (torch.empty(count * rows, k // x, dtype=torch.uint8, device=device) for x in (2, mxfp4.BLOCK))
    for some_codes, some_scales in zip(codes.split(_CHUNK // k), scales.split(_CHUNK // k)):
        values = torch.randn(len(some_codes), k, dtype=torch.bfloat16, device=device).mul_(k**-0.5)
        some_codes[:], some_scales[:] = mxfp4.quantize(values, threshold=1.5)
    return codes.view(count, rows, -1), scales


def work(tokens: int, hidden: int, width: int, experts: int, top_k: int, shared: int) -> dict[str, int]:
    """Counts the weights of as many experts as random tokens choose on average."""
    chosen = shared + experts * (1 - (1 - top_k / experts) ** tokens)
    return {
        "bytes": round(chosen * mxfp4.operand_bytes(3 * width, hidden)) + 4 * tokens * hidden,
        "flops": 6 * tokens * (top_k + shared) * hidden * width,
    }
