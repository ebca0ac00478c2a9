"""Orders a work item's accesses to global memory where different threads may touch the same element."""

from tilewright.core.layouts import Layout, volume
from tilewright.ir.tile import Block, Op
from tilewright.passes.layout.assign_layouts import registers_of
from tilewright.passes.plan import Launch, Plan

# One access of each sort that `conflict` tells apart. A key starts with "load", "store" or the function of a merge.
_Pending = dict[tuple[object, ...], Op]


def insert_barriers(launch: Launch, plan: Plan) -> None:
    threads, stored = launch.warps * plan.target.lanes * launch.split_k, launch.stored()

    def holders(access: Op) -> Layout:
        layout: Layout = access["layout"] if access.kind == "store" else registers_of(access.result)
        return layout.threads

    def conflict(first: Op, second: Op) -> bool:
        if not first.may_overlap(second):
            return False
        # Threads that hold different elements of a block still share its scale.
        layout, shared = holders(first), {axis: first["plane"].constancy(d) for d, axis in first.dimensions.items()}
        is_private = volume(d for d in layout.digits if d.weight % shared.get(d.axis, 1) == 0) == threads
        same_thread = first.same_elements(second) and layout == holders(second) and not first.positions
        return not (same_thread and (is_private or first.kind == second.kind))

    def visit(block: Block, pending: _Pending) -> _Pending:
        """Returns the accesses that no barrier follows."""
        ops, block.ops, pending = block.ops, [], dict(pending)
        for op in ops:
            if op.kind == "sync":
                pending = {}
            elif op.kind in ("load", "store") and op["tensor"].storage in stored:
                manner = op.attrs.get("merge") or op.kind
                others = (earlier for (own, *_), earlier in pending.items() if own != manner or own == "store")
                if any(conflict(earlier, op) for earlier in others):
                    block.ops.append(Op("sync", [], [], op.location))
                    pending = {}
                pending[manner, op["plane"], op["index"], holders(op)] = op
            for _ in range(2 if op.kind == "loop" else 1):  # an iteration's start follows the end of the one before
                for inside in [visit(inner, pending) for inner in op.blocks]:
                    pending |= inside
            block.ops.append(op)
        return pending

    visit(launch.body, {})
