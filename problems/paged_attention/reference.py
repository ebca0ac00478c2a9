"""The data is (q, keys, values, table, lens). q is bf16 of batch x heads x depth, and the table and lens are int32."""

from typing import Any, NamedTuple

import torch

from tilewright.problems import _nvfp4 as nvfp4
from tilewright.problems._attention import Device, deal_pages, one_head, sequences

BITS = {"bf16": 16, "fp8": 8, "nvfp4": 4.5}


class Cache(NamedTuple):
    data: torch.Tensor  # pages x page x heads x depth, or bytes of half that depth
    block_scales: torch.Tensor | None  # NVFP4's
    scale: torch.Tensor | None  # fp32, of the whole


Data = tuple[torch.Tensor, Cache, Cache, torch.Tensor, torch.Tensor]


def _cache(kind: str, shape: torch.Size, device: Device) -> Cache:
    """Its values' deviation is about one."""
    if kind == "nvfp4":
        codes, scales = (x.view(*shape[:3], -1) for x in nvfp4.matrix(shape[:3].numel(), shape[3], 448, device))
        return Cache(codes, scales, torch.full((1,), 1 / 750, device=device))
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    if kind == "fp8":
        return Cache(x.mul_(60).to(torch.float8_e4m3fn), None, torch.full((1,), 1 / 60, device=device))
    return Cache(x, None, None)


def generate_input(
    batch: int,
    tokens: int,
    heads: int,
    key_heads: int,
    depth: int,
    page: int,
    cache: str,
    seed: int,
    device: Device,
    ragged: int = 0,
) -> Data:
    torch.manual_seed(seed)
    table, lens = deal_pages(batch, tokens, page, ragged, device)
    keys, values = (_cache(cache, torch.Size([table.numel(), page, key_heads, depth]), device) for _ in range(2))
    # Large queries single out a few keys, so that the results of a long sequence stay well above the tolerance.
    return torch.randn(batch, heads, depth, dtype=torch.bfloat16, device=device).mul_(2), keys, values, table, lens


def outputs(data: Data) -> list[torch.Tensor]:
    return []


def _read(cache: Cache, at: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """Those tokens in fp64, as heads x tokens x depth."""
    if cache.block_scales is None:
        x = cache.data.view(torch.uint8)[at].view(cache.data.dtype).double().transpose(0, 1)
    else:
        scales = cache.block_scales.view(torch.uint8)[at].view(torch.float8_e4m3fn)
        x = nvfp4.decode(cache.data[at].mT, scales.mT)
    return x if cache.scale is None else x * cache.scale


def ref_kernel(data: Data) -> torch.Tensor:
    q, keys, values, table, lens = data
    o, (_, page, key_heads, _) = torch.zeros_like(q, dtype=torch.float64), keys.data.shape
    for b, at in enumerate(sequences(table, lens, page)):
        if len(at[0]):
            o[b] = torch.cat([one_head(*x)[0] for x in zip(q[b].chunk(key_heads), _read(keys, at), _read(values, at))])
    return o


def work(
    batch: int, tokens: int, heads: int, key_heads: int, depth: int, cache: str, ragged: int = 0, **_: int
) -> dict[str, int]:
    columns = batch * tokens * depth // (2 if ragged else 1)
    cached = int(2 * columns * key_heads * BITS[cache] / 8)
    return {"bytes": cached + 4 * batch * heads * depth, "flops": 4 * columns * heads}


def _planned(**case: Any) -> tuple[Any, ...] | None:
    """A cache of bf16, whatever ours is. The plan is made here, at no cost."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper  # type: ignore[import-not-found]

    if case.get("ragged"):
        return None
    q, keys, values, table, lens = generate_input(**{**case, "cache": "bf16"})
    wrapper = BatchDecodeWithPagedKVCacheWrapper(q.new_zeros(2**28, dtype=torch.uint8), "NHD", use_tensor_cores=True)
    starts = torch.arange(len(table) + 1, dtype=torch.int32, device=q.device) * table.shape[1]
    sizes = [case[key] for key in ("heads", "key_heads", "depth", "page")]
    last = (lens - 1) % case["page"] + 1
    wrapper.plan(starts, table.flatten(), last, *sizes, q_data_type=q.dtype, kv_data_type=q.dtype)
    return wrapper, q, (keys.data, values.data)


PEERS = {"FlashInfer in bf16": (_planned, lambda data: data[0].run(*data[1:]))}
