"""Private. What the references of the NVFP4 products share: the leaderboards' layouts and an exact decoder.

It is written from the format's definition and uses nothing of the compiler. The leaderboards index a tensor as
(row, column, batch), but keep the batch outermost in memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tilewright.problems._casts import MAGNITUDES

Device = torch.device | str
Draw = Callable[[tuple[int, ...], Device], torch.Tensor]

BLOCK = 16


class Operand(NamedTuple):
    codes: torch.Tensor  # (rows, k / 2, batches), two to a byte
    scales: torch.Tensor  # (rows, k / 16, batches)
    tiled_scales: torch.Tensor  # the same, in tiles of 128 x 4: (32, 4, row tiles, 4, column tiles, batches)


def integers(low: int, high: int) -> Draw:
    """Draws from low to high, both included."""
    return lambda shape, device: torch.randint(low, high + 1, shape, dtype=torch.uint8, device=device)


def small_codes(shape: tuple[int, ...], device: Device) -> torch.Tensor:
    """Draws pairs of codes of either sign, up to 1.5."""
    return integers(0, 254)(shape, device) & 0xBB


def operand(rows: int, k: int, batches: int, draw_codes: Draw, draw_scales: Draw, device: Device) -> Operand:
    """The tiles' padding is drawn like the scales, so a kernel can't count on zeros there."""
    codes = draw_codes((batches, rows, k // 2), device).view(torch.float4_e2m1fn_x2)
    row_tiles, column_tiles = -(-rows // 128), -(-k // (4 * BLOCK))
    padded = draw_scales((batches, 128 * row_tiles, 4 * column_tiles), device).float().to(torch.float8_e4m3fn)
    scales = padded[:, :rows, : k // BLOCK].clone(memory_format=torch.contiguous_format)
    tiles = padded.view(batches, row_tiles, 4, 32, column_tiles, 4).permute(0, 1, 4, 3, 2, 5)
    tiles = tiles.clone(memory_format=torch.contiguous_format)
    return Operand(codes.permute(1, 2, 0), scales.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0))


def matrix(rows: int, k: int, top: float, device: Device) -> tuple[torch.Tensor, torch.Tensor]:
    """Row-major bytes of any codes, and scales that are uniform up to `top` before rounding."""
    scales = torch.rand(rows, k // BLOCK, device=device).mul_(top).to(torch.float8_e4m3fn)
    return integers(0, 255)((rows, k // 2), device), scales


def output(m: int, n: int, batches: int, device: Device) -> torch.Tensor:
    return torch.randn(batches, m, n, dtype=torch.float16, device=device).permute(1, 2, 0)


def decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The values in fp64, as (batches, rows, k). A byte's low half comes first, and a scale has no sign."""
    pairs = codes.view(torch.uint8).permute(2, 0, 1).int()
    table = torch.tensor([*MAGNITUDES, *(-x for x in MAGNITUDES)], dtype=torch.float64, device=codes.device)
    values = table[torch.stack([pairs & 15, pairs >> 4], -1)].reshape(*pairs.shape[:2], -1, BLOCK)
    return values.mul_(scales.to(codes.device).permute(2, 0, 1).double().abs()[..., None]).flatten(2)


def product(a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor) -> torch.Tensor:
    """a @ b.T in fp64, as (m, n, batches)."""
    return (decode(a, a_scales) @ decode(b, b_scales).mT).permute(1, 2, 0)


def operand_bytes(rows: int, k: int) -> int:
    return rows * (k // 2 + k // BLOCK)


def bf16_copy(rows: int, k: int, device: Device) -> torch.Tensor:
    """What a peer multiplies in an operand's place: as many values, decoded ahead of time and at no cost."""
    return torch.randn(rows, k, dtype=torch.bfloat16, device=device)
