"""Orders a work item's accesses to global memory where different threads may touch the same element."""

from tilewright.core.layouts import Layout, volume
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Load, Loop, Store
from tilewright.ir.planned_ops import Barrier
from tilewright.ir.tile import Block
from tilewright.passes.plan import Plan

# One access of each sort that `conflict` tells apart. A key starts with "load", "store" or the function of a merge.
_Pending = dict[tuple[object, ...], Access]


def insert_barriers(launch: Launch, plan: Plan) -> None:
    threads, stored = launch.warps * plan.target.lanes * launch.split_k, launch.stored()

    def holders(access: Access) -> Layout:
        return (access.layout if isinstance(access, Store) else access.result.register_layout).threads

    def conflict(first: Access, second: Access) -> bool:
        if not first.may_overlap(second):
            return False
        # Threads that hold different elements of a block still share its scale.
        layout, shared = holders(first), {axis: first.plane.constancy(d) for d, axis in first.dimensions.items()}
        is_private = volume(d for d in layout.digits if d.weight % shared.get(d.axis, 1) == 0) == threads
        same_thread = first.same_elements(second) and layout == holders(second) and not first.positions
        return not (same_thread and (is_private or type(first) is type(second)))

    def visit(block: Block, pending: _Pending) -> _Pending:
        """Returns the accesses that no barrier follows."""
        ops, block.ops, pending = block.ops, [], dict(pending)
        for op in ops:
            if isinstance(op, Barrier):
                pending = {}
            elif isinstance(op, Load | Store) and op.tensor.storage in stored:
                manner = (isinstance(op, Store) and op.merge) or op.name
                others = (earlier for (own, *_), earlier in pending.items() if own != manner or own == "store")
                if any(conflict(earlier, op) for earlier in others):
                    block.ops.append(Barrier(location=op.location))
                    pending = {}
                pending[manner, op.plane, op.index, holders(op)] = op
            for _ in range(2 if isinstance(op, Loop) else 1):  # an iteration's start follows the end of the one before
                for inside in [visit(inner, pending) for inner in op.blocks]:
                    pending |= inside
            block.ops.append(op)
        return pending

    visit(launch.body, {})
