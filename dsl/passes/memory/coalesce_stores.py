"""Passes a tile through shared memory before it is stored, where each warp would write only a few bytes of every row.

The last cache takes about as long over a store of 4 bytes as over one of 32. So a tile that is quantized both ways, of
which each warp has a square, would spend as long on its scales as on its codes.
"""

import math
from dataclasses import replace

from tilewright.analysis.boxes import whole
from tilewright.analysis.vectors import coalesced
from tilewright.core.layouts import BIT, WARP, Layout, SharedLayout, packed, volume
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Store
from tilewright.ir.planned_ops import LocalLoad, LocalStore, Mma
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan
from tilewright.targets.model import Rates

_WORTH = 8  # stored elements in a row of the tile. Measured: 4 cost more in registers and barriers than they save
_BANK_BYTES = 128


def coalesce_stores(launch: Launch, plan: Plan) -> None:
    stores = [op for op in launch.body.find(Store) if _pays(op, plan.target.rates)]
    if not stores or launch.body.find(Mma):  # warps that multiply can't afford to wait for each other
        return
    edit = Rewriter(launch.body)
    for store in stores:
        (value,), constancy = store.operands, store.constancy
        axes = sorted(value.axes, key=lambda axis: axis is not store.contiguous_axis)
        digits = packed((whole(axis).cut(constancy[axis])[1] for axis in axes), BIT, value.dtype.bits)
        shared = SharedLayout(Layout(digits), volume(digits) * value.dtype.bits // 8, padded_every=_BANK_BYTES)
        store.layout = coalesced(store.accessed_axes, store, plan.target.lanes, launch.warps)
        name = "scales" if store.plane is store.tensor.scales else value.name
        with edit.before(store) as build:
            tile = build.add(LocalStore(), [value], Value(value.dtype, value.axes, name, shared, constancy))
            edit.set_operands(store, [build.add(LocalLoad(), [tile], replace(tile, layout=store.layout))])


def _pays(store: Store, rates: Rates) -> bool:
    plane, along, constancy = store.plane, store.contiguous_axis, store.constancy
    is_matrix = len(constancy) == 2 and set(constancy) == set(store.operands[0].axes) and not store.positions
    if (
        plane.atom.digits
        or store.merge
        or not is_matrix
        or not along
        or constancy[along] < math.prod(constancy.values())
    ):
        return False
    span = next((digit.weight for digit in store.layout.along(along) if digit.unit == WARP), along.size)
    is_narrow = 0 < span // constancy[along] * plane.atom_bytes <= rates.narrow_store_bytes
    return is_narrow and span <= rates.store_elements < along.size and along.size >= _WORTH * constancy[along]
