"""Orders a work item's accesses to global memory where different threads may touch the same element."""

from tilewright.ir.tile import Block, Op
from tilewright.layouts import Layout, volume
from tilewright.passes.assign_layouts import registers_of
from tilewright.passes.plan import Launch, Plan


def insert_barriers(launch: Launch, plan: Plan) -> None:
    threads = launch.warps * plan.target.lanes * launch.split_k

    def holders(access: Op) -> Layout:
        layout: Layout = access["layout"] if access.kind == "store" else registers_of(access.result)
        return layout.threads

    def conflict(first: Op, second: Op) -> bool:
        if not first.may_overlap(second) or first.kind == second.kind == "load":
            return False
        if first.attrs.get("merge") and first["merge"] == second.attrs.get("merge"):
            return False
        # Threads that hold different elements of a block still share its scale.
        layout, shared = holders(first), {axis: first["plane"].grain(d) for d, axis in first.dimensions.items()}
        is_private = volume(d for d in layout.digits if d.weight % shared.get(d.axis, 1) == 0) == threads
        same_thread = first.same_elements(second) and layout == holders(second) and not first.positions
        return not (same_thread and (is_private or first.kind == second.kind))

    def visit(block: Block, pending: list[Op]) -> list[Op]:
        """Returns the accesses that no barrier follows."""
        for op in list(block.ops):
            if op.kind == "sync":
                pending = []
            elif op.kind in ("load", "store"):
                if any(conflict(earlier, op) for earlier in pending):
                    block.ops.insert(block.ops.index(op), Op("sync", [], [], op.location))
                    pending = []
                pending = [*pending, op]
            for _ in range(2 if op.kind == "loop" else 1):  # a trip's start follows the end of the one before
                inside = [access for inner in op.blocks for access in visit(inner, pending)]
                pending = list(dict.fromkeys([*pending, *inside]))
        return pending

    visit(launch.body, [])
