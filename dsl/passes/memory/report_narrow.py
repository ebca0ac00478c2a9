"""Tells `explain` of the accesses that a shape or a stride keeps narrow. It changes nothing."""

from tilewright.analysis.vectors import local_width
from tilewright.core.index import ZERO, divides
from tilewright.ir.hardware import NOT_CONTIGUOUS, ODD_ADDRESS
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Store
from tilewright.ir.planned_ops import AsyncLoad, LocalLoad
from tilewright.passes.plan import Plan, Slow


def report_narrow(launch: Launch, plan: Plan) -> None:
    accesses = [op for op in launch.body.find(Access) if op.plane is op.tensor.data and not op.tensor.is_workspace]
    most = max((len(op.accessed_axes) for op in accesses), default=0)
    known_slow = {(note.location, note.plane) for note in plan.notes if note.slow}
    for op in (op for op in accesses if not isinstance(op, AsyncLoad) and len(op.accessed_axes) == most):
        if op.dimensions and (op.location, op.plane) not in known_slow and (reason := _why_narrow(op)):
            plan.note(op, f"{op.plane} is accessed in pieces of under 16 bytes: {reason}", slow=Slow.NARROW_ACCESS)

    tiles = {op.result for op in accesses if isinstance(op, AsyncLoad) and op.result.dtype.bits < 32}
    for load in launch.body.find(LocalLoad):
        if (tile := load.operands[0]) in tiles and local_width(load, plan.target) == 1:
            text = f"{tile.name} is read from shared memory an element at a time: it is transposed"
            plan.note(load, text, slow=Slow.TRANSPOSED_READ)


def _why_narrow(access: Access) -> str | None:
    plane = access.plane
    if access.is_guarded:
        return None
    if not access.contiguous_axis:
        return NOT_CONTIGUOUS
    if plane.alignment < 16:
        return ODD_ADDRESS.format(16)
    if not divides(16, plane.atoms[plane.inner] * plane.atom_bytes):
        return "its rows are no multiple of 16 bytes long"
    offset = access.index[plane.inner].offset or ZERO
    is_odd = not divides(16 * plane.granules[plane.inner], offset * plane.atom_bytes)
    if is_odd and isinstance(access, Store) and not access.staging:
        return "it is stored at an offset that is no multiple of 16 bytes"
    return None
