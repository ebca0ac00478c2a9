"""Tells `explain` of the accesses that a shape or a stride keeps narrow, and each `read` of its `run`."""

from tilewright.analysis.vectors import in_memory_order, transposing_load
from tilewright.core.index import divides
from tilewright.ir.tile import Op
from tilewright.passes.layout.assign_layouts import registers_of
from tilewright.passes.memory.stage_stores import has_core_matrices
from tilewright.passes.plan import Launch, Plan


def note_narrow(launch: Launch, plan: Plan) -> None:
    accesses = [op for op in launch.body.find("load", "store", "fetch") if op["plane"] is op["tensor"].data]
    most = max((len(op.accessed_axes) for op in accesses), default=0)
    for op in accesses:
        is_main = op.kind != "fetch" and len(op.accessed_axes) == most and op.dimensions
        if is_main and not plan.is_slow(op) and (reason := _why_narrow(op)):
            plan.note(op, f"{op['plane']} is accessed in pieces of under 16 bytes: {reason}", slow=True)

    fetches = {op.result: op for op in accesses if op.kind == "fetch"}
    for op in launch.body.find("read"):
        (tile,), layout = op.operands, registers_of(op.result).coarsen(op.result.constancy)
        read = layout, tile.shared_layout.bits, tile.dtype.bits
        as_matrices = plan.target.moves_matrices and tile.dtype.bits == 16 and has_core_matrices(layout)
        is_turned = as_matrices or transposing_load(*read, plan.target)
        op.attrs["run"] = 32 // tile.dtype.bits if is_turned else in_memory_order(*read)[1]
        if tile in fetches and op["run"] == 1 and tile.dtype.bits < 32:
            text = f"{tile.name} is read from shared memory an element at a time: it lies the other way round"
            plan.note(op, text, slow=True)


def _why_narrow(access: Op) -> str | None:
    plane = access["plane"]
    if not access.contiguous_axis:
        return "no axis of the tile is contiguous"
    if plane.alignment < 16:
        return "its address or a stride is no multiple of 16 bytes"
    if not divides(16, plane.atoms[plane.contiguous] * plane.atom_bytes):
        return "its rows are no multiple of 16 bytes long"
    return None
