"""Marks the tiles that are never held whole.

A tile that is loaded or computed elementwise for the sake of one later operation is fused into it. That operation then
asks for one subtile at a time: an epilogue loads, computes and stores 32 elements a thread before it starts on the next
32, and an operand is decoded while the instructions for the subtile before it run.
"""

from tilewright.analysis.registers import fused_inputs
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Index, Load, Reduction, Store, is_map
from tilewright.ir.planned_ops import Barrier, DotCodes, Mma, Release, TmemLoad
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.plan import Plan

_LONGEST_CHAIN = 64  # of operations that are fused into one, since lowering recurses through them


def fuse_elementwise(launch: Launch, plan: Plan) -> None:
    edit = Rewriter(launch.body)
    for block in launch.body.blocks():
        _fuse(block, edit.users)
    # An accumulator that is loaded a subtile at a time keeps its slot until the last.
    for release in (op for op in launch.body.find(Release) if op.ring.accumulators):
        block = edit.parents[release]
        tiles = {op.result for op in block.own(TmemLoad) if op.ring is release.ring}
        if later := [op for op in block.ops if not op.is_fused and tiles & fused_inputs(op, edit.definitions)[1]]:
            edit.erase(release)
            edit.insert_after(later[-1], release)


def _fuse(block: Block, users: dict[Value, list[Op | Block]]) -> None:
    roots, depths = dict[Op | Block, Op](), dict[Op | Block, int]()
    places, next_write = {op: at for at, op in enumerate(block.ops)}, len(block.ops)
    for op in reversed(block.ops):
        if any(isinstance(inner, Store | Barrier) for inner in op.walk()):
            next_write = places[op]
        if op.takes_subtiles:
            roots[op] = op
        if not op.gives_subtiles or not op.result.axes:
            continue
        root, *others = {roots.get(user) for user in users[op.result]}
        if root and others and all(others) and (isinstance(op, Index) or is_map(op, "abs", "neg")):
            op.is_fused = True  # into each user, whose instruction takes it for nothing
        if root is None or others or (isinstance(root, Mma) and op.result in root.added[:1]):
            continue
        if any(isinstance(user, DotCodes) for user in users[op.result]):
            continue  # it is asked for one element of each segment, and needs them all
        # Loads for a sum are all issued first, so that their latencies overlap.
        is_summed = isinstance(root, Reduction) or (isinstance(root, Mma) and len(root.added) > 1)
        depth = 1 + max(depths.get(user, 0) for user in users[op.result])
        if depth <= _LONGEST_CHAIN and not (isinstance(op, Load) and (is_summed or next_write < places[root])):
            op.is_fused, roots[op], depths[op] = True, root, depth
