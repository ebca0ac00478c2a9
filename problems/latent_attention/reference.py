"""The data is (q, cache, table, lens): bf16 of batch x heads x 576 and of pages x page x 576, and then int32."""

from typing import Any

import torch

from tilewright.problems._attention import Device, deal_pages, one_head, sequences

Data = tuple[torch.Tensor, ...]

DEPTH, VALUE_DEPTH = 576, 512


def generate_input(batch: int, tokens: int, heads: int, page: int, seed: int, device: Device, ragged: int = 0) -> Data:
    torch.manual_seed(seed)
    table, lens = deal_pages(batch, tokens, page, ragged, device)
    shapes = (batch, heads, DEPTH), (table.numel(), page, DEPTH)
    q, cache = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    # Large queries single out a few keys, so that the results of a long sequence stay well above the tolerance.
    return q.mul_(2), cache, table, lens


def outputs(data: Data) -> list[torch.Tensor]:
    return []


def ref_kernel(data: Data) -> torch.Tensor:
    q, cache, table, lens = data
    rows = (cache[at] for at in sequences(table, lens, cache.shape[1]))
    return torch.stack([one_head(query, keys, keys[:, :VALUE_DEPTH])[0] for query, keys in zip(q, rows)])


def work(batch: int, tokens: int, heads: int, page: int, seed: int, ragged: int = 0) -> dict[str, int]:
    rows, both = batch * tokens // (2 if ragged else 1), DEPTH + VALUE_DEPTH
    return {"bytes": 2 * (rows * DEPTH + batch * heads * both), "flops": 2 * rows * heads * both}


def _planned(**case: Any) -> tuple[Any, ...]:
    """The first call fills the plan, at no cost."""
    import flash_mla  # type: ignore[import-not-found]

    return flash_mla.flash_mla_with_kvcache, flash_mla.get_mla_metadata()[0], *generate_input(**case)


def _flash_mla(data: tuple[Any, ...]) -> Any:
    decode, plan, q, cache, table, lens = data
    return decode(q[:, None], cache[:, :, None], table, lens, VALUE_DEPTH, plan, use_legacy=True)[0][:, 0]


PEERS = {"FlashMLA": (_planned, _flash_mla)}
