"""Gathers the block scales of a ragged operand into rows, with no word to the host.

PyTorch pads and swizzles each group's scales by themselves, and lays the groups end to end. So where a scale lies
depends on the sizes of all the groups before it, which only the device knows.
"""

import torch

import tilewright as tw
from tilewright.core.integers import cdiv
from tilewright.ops.activations import Tile
from tilewright.ops.custom import refuse

ROWS, BLOCKS = 128, 4  # of a swizzled tile


def locate(position: Tile, ends: tw.Tensor, unit: int, span: int) -> tuple[Tile, Tile, Tile]:
    """For positions counted in `unit`s: that within the group, and the tiles of `span` before the group and in it."""
    within = before = own = position * 0
    start = tiles = 0
    for g in tw.loop(tw.each(ends.shape[0])):
        end = (ends[g].to(torch.int32) + unit - 1) // unit
        count, reached = (end - start + span - 1) // span, position >= start
        within = tw.where(reached, position - start, within)
        before, own = tw.where(reached, tiles, before), tw.where(reached, count, own)
        start, tiles = end, tiles + count
    return within, before, own


def word_of(words: tw.Tensor, first_tile: Tile, tiles_across: Tile, row: Tile, column: Tile) -> Tile:
    """The four scales of one row of a tile. Only the device knows if the buffer is too short: then they are NaN."""
    place = (first_tile + row // ROWS * tiles_across + column) * ROWS + row % 32 * 4 + row % ROWS // 32
    return tw.where(place >= words.shape[0], -1, words[place])


def byte_weight(byte: Tile) -> Tile:
    return tw.where(byte & 1, 2**8, 1) * tw.where(byte & 2, 2**16, 1)


@tw.kernel
def ungroup_rows(words: tw.Tensor, ends: tw.Tensor, out: tw.Tensor) -> None:
    for m, w in tw.grid(*out.shape):
        row, before, _ = locate(m.index, ends, 1, ROWS)
        out[m, w] = word_of(words, before[:, None] * out.shape[1], out.shape[1], row[:, None], w.index[None, :])


@tw.kernel
def ungroup_blocks(words: tw.Tensor, ends: tw.Tensor, out: tw.Tensor, *, block: int) -> None:
    """A group may start in the middle of a word of `out`, so each byte is fetched by itself."""
    tiles_down = (out.shape[0] + ROWS - 1) // ROWS
    for m, w in tw.grid(*out.shape):
        total = tw.full(m, w, value=0)
        for byte in range(BLOCKS):
            column, before, own = (t[None, :] for t in locate(w.index * BLOCKS + byte, ends, block, BLOCKS))
            word = word_of(words, before * tiles_down, own, m.index[:, None], column // BLOCKS)
            total += word // byte_weight(column % BLOCKS) % 256 * 256**byte
        out[m, w] = total


def ungrouped_scales(
    name: str, scales: torch.Tensor, ends: torch.Tensor, rows: int, blocks: int, form: tw.Format, is_by_k: bool
) -> torch.Tensor:
    """Row-major scales, of `rows` by `blocks`. torchao's room after the last group may end in part of a tile."""
    columns, tiles, spare = cdiv(blocks, BLOCKS), scales.numel() // (ROWS * BLOCKS), scales.numel() % (ROWS * BLOCKS)
    is_short = spare and tiles < cdiv(rows, ROWS) * columns
    if not scales.is_contiguous() or is_short or spare % BLOCKS or scales.storage_offset() % BLOCKS:
        fact = f"scale_{name} has shape {tuple(scales.shape)} and strides {scales.stride()}."
        refuse(fact, f"Pass whole tiles of {ROWS} x {BLOCKS}, contiguous and aligned, group after group.")
    words, out = scales.view(-1).view(torch.int32), scales.new_empty((rows, columns), dtype=torch.int32)
    if is_by_k:
        ungroup_blocks(words, ends, out, block=form.block[1])
    else:
        ungroup_rows(words, ends, out)
    return out.view(scales.dtype)[:, :blocks]
