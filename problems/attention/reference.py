"""The tensors are bf16 of batch x heads x length x depth. A list of lengths is packed, as tokens x heads x depth."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tilewright.problems._attention import Device, by_torch, count_pairs, one_head

Lengths = int | tuple[int, ...]


class Data(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool
    window: int | None
    starts: torch.Tensor | None
    lse: bool  # whether it is a result too


def generate_input(
    heads: int,
    length: Lengths,
    depth: int,
    causal: int,
    seed: int,
    device: Device,
    batch: int = 1,
    key_heads: int = 0,
    window: int = 0,
    lse: int = 0,
) -> Data:
    torch.manual_seed(seed)
    counts, starts = (heads, key_heads or heads, key_heads or heads), None
    if isinstance(length, int):
        shapes: list[tuple[int, ...]] = [(batch, count, length, depth) for count in counts]
    else:
        shapes = [(sum(length), count, depth) for count in counts]
        starts = torch.tensor([0, *itertools.accumulate(length)], dtype=torch.int32, device=device)
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    return Data(q, k, v, bool(causal or window), window or None, starts, bool(lse))


def outputs(data: Data) -> list[torch.Tensor]:
    return []


def ref_kernel(data: Data) -> torch.Tensor | list[torch.Tensor]:
    def sequence(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        group = len(q) // len(k)
        heads = [one_head(query, k[h // group], v[h // group], data.causal, data.window) for h, query in enumerate(q)]
        return [torch.stack(results) for results in zip(*heads)]

    if data.starts is None:
        o, lse = map(torch.stack, zip(*map(sequence, *data[:3])))
    else:
        pieces = [x.transpose(0, 1).split(data.starts.diff().tolist(), 1) for x in data[:3]]
        o, lse = (torch.cat(results, 1) for results in zip(*map(sequence, *pieces)))
        o = o.transpose(0, 1)
    return [o, lse] if data.lse else o


def work(
    heads: int, length: Lengths, depth: int, causal: int, batch: int = 1, key_heads: int = 0, window: int = 0, **_: int
) -> dict[str, int]:
    lengths = [length] * batch if isinstance(length, int) else length
    pairs = sum(count_pairs(n, causal or window, window) for n in lengths)
    return {"bytes": 4 * (heads + (key_heads or heads)) * sum(lengths) * depth, "flops": 4 * heads * pairs * depth}


def _unpacked(**case: Any) -> Data | None:
    return generate_input(**case) if isinstance(case["length"], int) and not case.get("window") else None


def _cudnn(data: Data) -> Any:
    if data.lse:
        return torch.ops.aten._scaled_dot_product_cudnn_attention(*data[:3], None, True, 0.0, data.causal)[:2]
    return by_torch(SDPBackend.CUDNN_ATTENTION, *data[:4])


def _with_longest(**case: Any) -> tuple[Data, int]:
    return generate_input(**case), case["length"] if isinstance(case["length"], int) else max(case["length"])


def _flash(made: tuple[Data, int]) -> Any:
    (q, k, v, causal, window, starts, _), longest = made
    if starts is None and window is None:
        return by_torch(SDPBackend.FLASH_ATTENTION, q, k, v, causal)
    tensors = [x.transpose(1, 2) if starts is None else x for x in (q, k, v)]
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    o = torch.ops.aten._flash_attention_forward(*tensors, starts, starts, longest, longest, 0.0, causal, False, **sides)
    return o[0].transpose(1, 2) if starts is None else o[0]


@functools.cache
def _flex(length: int, window: int, is_shared: bool, device: Device) -> Callable[..., Any]:
    """The mask of blocks is made here, at no cost."""
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < window), None, None, length, length, device=device)
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=is_shared)


def _windowed(**case: Any) -> tuple[Any, ...] | None:
    if not case.get("window") or not isinstance(case["length"], int):
        return None
    q, k, v, *_ = generate_input(**case)
    return _flex(case["length"], case["window"], q.shape != k.shape, case["device"]), q, k, v


PEERS = {
    "cuDNN": (_unpacked, _cudnn),
    "torch's flash attention": (_with_longest, _flash),
    "flex_attention": (_windowed, lambda data: data[0](*data[1:])),
}
