"""Passes a tile through shared memory before it is stored, where each warp would write only a few bytes of every row.

The last cache takes about as long over a store of 4 bytes as over one of 32. So a tile that is quantized both ways, of
which each warp has a square, would spend as long on its scales as on its codes. And where a thread has 16 bytes of
a row but can store only one element at a time, each of its warp's stores would touch every sector.
"""

import math
from dataclasses import replace

from tilewright.analysis.boxes import whole
from tilewright.analysis.vectors import WIDEST_BITS, coalesced, global_order
from tilewright.core.layouts import BIT, LANE, WARP, Layout, SharedLayout, packed, volume
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Store
from tilewright.ir.planned_ops import LocalLoad, LocalStore, Mma
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan
from tilewright.targets.model import Rates, Target

_WORTH = 8  # stored elements in a row of the tile. Measured: 4 cost more in registers and barriers than they save
_BANK_BYTES, _LARGEST_BYTES = 128, 2**15


def coalesce_stores(launch: Launch, plan: Plan) -> None:
    stores = [
        op for op in launch.body.find(Store) if _pays(op, plan.target.rates) or _is_sparse(op, launch, plan.target)
    ]
    if not stores or launch.body.find(Mma):  # warps that multiply can't afford to wait for each other
        return
    edit = Rewriter(launch.body)
    for store in stores:
        (value, *positions), constancy = store.operands, store.constancy
        axes = sorted(value.axes, key=lambda axis: axis is not store.contiguous_axis)
        digits = packed((whole(axis).cut(constancy[axis])[1] for axis in axes), BIT, value.dtype.bits)
        shared = SharedLayout(Layout(digits), volume(digits) * value.dtype.bits // 8, padded_every=_BANK_BYTES)
        guide = None if store.merge and _width(store, plan.target) == 1 else store
        store.layout = coalesced(
            store.accessed_axes if guide else (*axes[::-1],), guide, plan.target.lanes, launch.warps
        )
        name = "scales" if store.plane is store.tensor.scales else value.name
        with edit.before(store) as build:
            tile = build.add(LocalStore(), [value], Value(value.dtype, value.axes, name, shared, constancy))
            edit.set_operands(store, [build.add(LocalLoad(), [tile], replace(tile, layout=store.layout)), *positions])


def _width(store: Store, target: Target) -> int:
    is_wide = not store.merge or (store.merge == "add" and store.plane.dtype.is_float and target.widest_merge > 4)
    return global_order(store, store.layout)[1] if is_wide else 1


def _is_sparse(store: Store, launch: Launch, target: Target) -> bool:
    """Whether it is of one of the launch's largest tiles, and its lanes write a quarter or less of what they span."""
    value, plane, axes = store.operands[0], store.plane, set(store.accessed_axes)
    is_whole = set(value.axes) == axes and not any(position.axes for position in store.positions)
    is_largest = all(len(op.accessed_axes) <= len(axes) for op in launch.body.find(Access))
    is_gathered = store.merge and all(axis.whole for axis in store.named_axes)  # in registers, from item to item
    if not (is_whole and is_largest) or is_gathered or plane is not store.tensor.data or plane.atom.digits:
        return False
    lanes, nbytes = store.layout.of(LANE), math.prod(axis.size for axis in axes) * plane.atom_bytes
    if not lanes or lanes[0].axis is not store.contiguous_axis or nbytes > _LARGEST_BYTES:
        return False
    width = _width(store, target)
    return lanes[0].weight >= 4 * width and width * plane.dtype.bits < WIDEST_BITS


def _pays(store: Store, rates: Rates) -> bool:
    plane, along, constancy = store.plane, store.contiguous_axis, store.constancy
    is_matrix = len(constancy) == 2 and set(constancy) == set(store.operands[0].axes) and len(store.operands) == 1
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
