"""The vendors' tiled arrangements of scales and codes, as data.

A shuffle cuts a matrix of bytes into tiles, which follow one another along the blocks and then down the rows. Within
a tile, each digit of a row or column number has a stride of its own. In "128x4", byte (i, j) of a tile lies at

    i % 32 * 16 + i // 32 * 4 + j
"""

from typing import NamedTuple

ROW_MAJOR = "row-major"
Digits = tuple[tuple[int, int], ...]  # (extent, bytes), least significant first


class Shuffle(NamedTuple):
    rows: int
    columns: int
    row_digits: Digits
    column_digits: Digits
    allocated_rows: int  # its vendor pads a whole tensor to a multiple of this


SCALE_SHUFFLES = {
    "128x4": Shuffle(128, 4, ((32, 16), (4, 4)), ((4, 1),), 128),  # cuBLAS
    "32x8": Shuffle(32, 8, ((16, 4), (2, 1)), ((4, 64), (2, 2)), 256),  # aiter
}
DATA_SHUFFLES = {"16x16": Shuffle(16, 16, ((16, 16),), ((16, 1),), 16)}  # aiter
