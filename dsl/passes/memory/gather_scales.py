"""Passes a store's scales through shared memory, where each warp has only a few bytes of every row of them.

The last cache takes about as long over a store of 4 bytes as over one of 32. So a tile that is quantized both ways, of
which each warp has a square, would spend as long on its scales as on its codes.
"""

import math
from dataclasses import replace

from tilewright.analysis.boxes import whole
from tilewright.analysis.vectors import coalesced, constancy
from tilewright.core.layouts import BIT, WARP, Layout, SharedLayout, packed, volume
from tilewright.ir.tile import Builder, Op, Value
from tilewright.passes.plan import Launch, Plan

_SHORT = 64  # elements of a row, in one warp
_WORTH = 8  # scales in a row of the tile. Measured: gathering 4 costs more in registers and barriers than it saves
_BANK_BYTES = 128


def gather_scales(launch: Launch, plan: Plan) -> None:
    # Warps that multiply can't afford to wait for each other.
    for block in launch.body.blocks() if not launch.body.find("mma", "exchange") else ():
        for store in [op for op in block.ops if op.kind == "store" and _is_scattered(op)]:
            (value,), runs = store.operands, constancy(store)
            axes = sorted(value.axes, key=lambda axis: runs[axis] == 1)
            digits = packed((whole(axis).cut(runs[axis])[1] for axis in axes), BIT, value.dtype.bits)
            shared = SharedLayout(Layout(digits), volume(digits) * value.dtype.bits // 8, padded_every=_BANK_BYTES)
            layout = store.attrs["layout"] = coalesced(store.accessed_axes, store, plan.target.lanes, launch.warps)
            build = Builder([], store.location)
            tile = build.add("stash", [value], Value(value.dtype, value.axes, "scales", shared), asynchronous=False)
            store.operands = [build.add("read", [tile], replace(value, name="scales", layout=layout))]
            tile.constancy = store.operands[0].constancy = runs
            block.ops[block.ops.index(store) : block.ops.index(store)] = build.ops


def _is_scattered(store: Op) -> bool:
    plane, along, runs = store["plane"], store.contiguous_axis, constancy(store)
    is_matrix = len(runs) == 2 and set(runs) == set(store.operands[0].axes) and not store.positions
    if plane is not store["tensor"].scales or plane.atom.digits or not is_matrix or not along:
        return False
    span = next((digit.weight for digit in store["layout"].along(along) if digit.unit == WARP), along.size)
    is_split = 1 < runs[along] == math.prod(runs.values()) <= span <= _SHORT < along.size
    return is_split and along.size >= _WORTH * runs[along]
