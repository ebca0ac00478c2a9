"""Sends results out through shared memory and the copy engine, so that they leave in whole rows.

Where each warp hands over its own, that is for a matmul's 16-bit results, and for tiles that are added: it writes a
subtile with `store_matrix`, and waits for no other warp. Where the block does, it hands over any large tile, whole.
Whatever doesn't qualify, such as the last tile of a ragged group, is stored straight from registers.
"""

from tilewright.analysis.boxes import find_box, is_large, make_box
from tilewright.analysis.folds import find_grid_folds
from tilewright.analysis.vectors import has_core_matrices
from tilewright.core.dtypes import BF16, F16, F32
from tilewright.core.index import ZERO, divides
from tilewright.core.layouts import LANE, REG, WARP, Layout, take, volume
from tilewright.ir.hardware import Staging
from tilewright.ir.launch import SUBTILE_REGISTERS, Launch
from tilewright.ir.ops import Load, Loop, Store
from tilewright.ir.planned_ops import Mma
from tilewright.passes.plan import Plan, Slow
from tilewright.targets.model import Target

_TOUCHED_AGAIN = "the kernel touches it again"
_ODD_ROWS = "its rows don't start and end on multiples of 16 bytes"


def stage_stores(launch: Launch, plan: Plan) -> None:
    target, engine = plan.target, plan.target.engine
    for store in (op for op in launch.body.find(Store) if engine.stores_for and not op.is_masked):
        is_matmul = has_core_matrices(store.layout) and volume(store.layout.of(WARP)) == launch.warps
        dtype = store.plane.dtype
        is_large_sum = store.merge == "add" and dtype in (F32, F16, BF16) and is_large(store, merges=True)
        is_worth = is_large_sum if store.merge else dtype.bits == 16
        if engine.stores_for == "warp" and is_matmul and is_worth and not store.tensor.scales:
            staging = engine.obstacle(store) or _by_warps(store, launch, target)
        elif engine.stores_for == "block" and is_large(store, any_rank=bool(launch.body.find(Mma))):
            staging = engine.obstacle(store) or _by_block(store, launch, target)
        else:
            continue
        if isinstance(staging, str):
            kind = Slow.MISALIGNED_STORE if staging == _ODD_ROWS else Slow.OTHER
            plan.note(store, f"{store.plane} is stored straight from registers: {staging}", slow=kind)
        else:
            store.staging = staging


def _by_warps(store: Store, launch: Launch, target: Target) -> Staging | str:
    plane, layout, axes = store.plane, store.layout, store.dimensions
    edges = plane.shape[plane.inner], axes[plane.inner].start + (store.index[plane.inner].offset or ZERO)
    if not all(divides(16, edge * plane.atom_bytes) for edge in edges):
        return _ODD_ROWS
    if _is_touched_again(store, launch):
        return _TOUCHED_AGAIN
    count = SUBTILE_REGISTERS * 16 // plane.dtype.bits
    while not _is_dense(subtile := Layout([*layout.of(LANE), *take(layout.of(REG), count)[0]])):
        count //= 2
    atoms = [subtile.span(axes[d]) if d in axes else 1 for d in range(len(store.index))]
    if atoms[plane.inner] * plane.atom_bytes % 16:
        return "a warp has under 16 bytes of each row"
    return Staging(make_box(store, atoms, target.engine, target), subtile)


def _by_block(store: Store, launch: Launch, target: Target) -> Staging | str:
    plane, box = store.plane, find_box(store, [], target.engine, target)
    # A barrier there waits for no load, so even an earlier one could see the store.
    if _is_touched_again(store, launch) or any(op.may_overlap(store) for op in launch.body.find(Load)):
        return _TOUCHED_AGAIN
    if isinstance(box, str):
        return box
    is_window = any(box.atoms[d] * plane.granules[d] > axis.size for d, axis in store.dimensions.items())
    if is_window or set(plane.atom.axes) - {plane.contiguous}:
        return "the copy engine would write more than its elements"
    return Staging(box, store.layout)


def _is_dense(layout: Layout) -> bool:
    return all(layout.span(axis) == volume(layout.along(axis)) for axis in layout.axes)


def _is_touched_again(store: Store, launch: Launch) -> bool:
    if store.merge:
        return store not in find_grid_folds(launch.body)
    accesses = [op for op in launch.body.find(Load, Store) if op is store or op.may_overlap(store)]
    loops = [loop for loop in launch.body.find(Loop) if store in loop.walk()]
    moves = {entry.axis for entry in store.index}
    repeats = any(loop.axis not in moves or len(set(accesses) & set(loop.walk())) > 1 for loop in loops)
    return repeats or accesses[-1] is not store or any(isinstance(op, Store) for op in accesses[:-1])
