"""Private. What the references of the attention problems share: one head in fp64, pages, and cuDNN."""

import math
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Device = torch.device | str


def one_head(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False, window: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and the log-sum-exp, of matrices. All heads' scores at once would take gigabytes."""
    score = q.double() @ k.double().T / math.sqrt(q.shape[1])
    if causal:
        score = score + torch.full_like(score, -math.inf).triu(1)
    if window:
        score = score + torch.full_like(score, -math.inf).tril(-window)
    return score.softmax(1) @ v.double(), score.logsumexp(1)


def count_pairs(length: int, causal: int, window: int = 0) -> int:
    """Of a query and a key that it sees. A window is causal."""
    width = min(window or length, length)
    return width * (width + 1) // 2 + (length - width) * width if causal else length**2


def by_torch(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        is_shared = q.shape[1] != k.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=is_shared)


def deal_pages(batch: int, tokens: int, page: int, ragged: int, device: Device) -> tuple[torch.Tensor, torch.Tensor]:
    """A table of pages in random order, and the lengths. Ragged ones fall evenly from `tokens` to zero."""
    table = torch.randperm(batch * -(-tokens // page), dtype=torch.int32, device=device).view(batch, -1)
    return table, torch.linspace(tokens, 0 if ragged else tokens, batch, device=device).round().int()


def sequences(table: torch.Tensor, lens: torch.Tensor, page: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For each, the page and the slot of every token."""
    for pages, length in zip(table, lens.tolist()):
        tokens = torch.arange(length, device=table.device)
        yield pages[tokens // page], tokens % page
