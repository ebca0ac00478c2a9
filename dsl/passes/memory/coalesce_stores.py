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
    target = plan.target
    stores = [op for op in launch.body.find(Store) if _pays(op, target.rates) or _is_sparse(op, launch, target)]
    if not stores or launch.body.find(Mma):  # warps that multiply can't afford to wait for each other
        return
    edit = Rewriter(launch.body)
    # `insert_barriers` went by the threads that hold each element now.
    for store in (op for op in stores if not _is_ordered(op, launch)):
        (value, *positions), constancy = store.operands, store.constancy
        axes = sorted(value.axes, key=lambda axis: axis is not store.contiguous_axis)
        digits = packed((whole(axis).cut(constancy[axis])[1] for axis in axes), BIT, value.dtype.bits)
        shared = SharedLayout(Layout(digits), volume(digits) * value.dtype.bits // 8, padded_every=_BANK_BYTES)
        guide = None if store.merge and _width(store, target) == 1 else store
        store.layout = coalesced(store.accessed_axes if guide else (*axes[::-1],), guide, target.lanes, launch.warps)
        name = "scales" if store.plane is store.tensor.scales else value.name
        with edit.before(store) as build:
            tile = build.add(LocalStore(), [value], Value(value.dtype, value.axes, name, shared, constancy))
            edit.set_operands(store, [build.add(LocalLoad(), [tile], replace(tile, layout=store.layout)), *positions])


def _is_ordered(store: Store, launch: Launch) -> bool:
    others = (op for op in launch.body.find(Access) if op is not store and op.may_overlap(store))
    return any(not (store.merge and isinstance(op, Store) and op.merge == store.merge) for op in others)


def _width(store: Store, target: Target) -> int:
    is_wide = not store.merge or (store.merge == "add" and store.plane.dtype.is_float and target.widest_merge > 4)
    return global_order(store, store.layout)[1] if is_wide else 1


def _is_sparse(store: Store, launch: Launch, target: Target) -> bool:
    """Whether its lanes write a quarter or less of what they span, or merge half. A small tile isn't worth barriers."""
    value, plane, axes = store.operands[0], store.plane, set(store.accessed_axes)
    is_whole = set(value.axes) == axes and not any(operand.axes for operand in store.operands[1:])
    is_largest = all(len(op.accessed_axes) <= len(axes) for op in launch.body.find(Access))
    is_direct = plane is store.tensor.data and not (plane.atom.digits or store.staging or store.table)
    if not (is_whole and is_direct and (is_largest or store in launch.body.ops)):
        return False
    lanes, nbytes = store.layout.of(LANE), math.prod(axis.size for axis in axes) * plane.atom_bytes
    fits = nbytes <= min(_LARGEST_BYTES, target.shared_bytes // 4)
    if not (fits and lanes and lanes[0].axis is store.contiguous_axis):
        return False
    gap, is_narrow = lanes[0].weight // (width := _width(store, target)), width * plane.dtype.bits < WIDEST_BITS
    return gap >= 2 if store.merge else gap >= 4 and is_narrow


def _pays(store: Store, rates: Rates) -> bool:
    """Whether each warp would write only a few bytes of every row of a matrix, as it does of a tile's scales."""
    plane, along, constancy = store.plane, store.contiguous_axis, store.constancy
    is_matrix = len(constancy) == 2 and set(constancy) == set(store.operands[0].axes) and len(store.operands) == 1
    is_plain = is_matrix and not (plane.atom.digits or store.merge)
    if not (is_plain and along) or constancy[along] < math.prod(constancy.values()):
        return False
    span = next((digit.weight for digit in store.layout.along(along) if digit.unit == WARP), along.size)
    is_narrow = 0 < span // constancy[along] * plane.atom_bytes <= rates.narrow_store_bytes
    return is_narrow and span <= rates.store_elements < along.size and along.size >= _WORTH * constancy[along]
