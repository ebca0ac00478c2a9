"""Which of a kernel's loops several blocks can share, and whether a cluster can add up their parts."""

import math

from tilewright.analysis.axes import segments_along
from tilewright.analysis.default_layouts import followers
from tilewright.analysis.folds import find_folds
from tilewright.analysis.joins import find_joins
from tilewright.core.dtypes import F32, I32
from tilewright.core.integers import power_of_two
from tilewright.ir.launch import Launch
from tilewright.ir.ops import (
    Access,
    Bind,
    Branch,
    Dot,
    Elementwise,
    Grid,
    Load,
    Loop,
    Pick,
    Scan,
    Source,
    Store,
    is_zero,
)
from tilewright.ir.tile import Block, Op, joined_axes
from tilewright.targets.model import Target

MOST_PARTS = 1024  # which one tile of the next launch holds
_JOINING_THREADS, _THREAD_ELEMENTS = 128, 32
_LEAST_ROW = 16  # elements of a joined tile along its last axis


def outer_loops(body: Block) -> list[Loop]:
    """Those of the innermost grid, unless some loop has bounds for each row, or there are lists."""
    has_bounds = any(loop.rows or loop.outer for loop in body.find(Loop))
    return [] if has_bounds or body.find(Pick) else body.find(Grid)[-1].blocks[0].own(Loop)


def can_split(loop: Loop, body: Block) -> bool:
    """Whether an outer loop's parts can run in any order, and all before whatever else the kernel stores."""
    (block,), inside = body.find(Grid)[-1].blocks, set(loop.walk())
    if any(op.axis is loop.axis for op in body.find(Scan)) or find_joins(loop, body.definitions()) is None:
        return False
    # A workspace would need all of such a range's extent for each index that chooses one.
    if any(
        axis.parent or (axis.bounds and not axis.group and len(body.find(Grid)) > 1)
        for axis in joined_axes(loop.results)
    ):
        return False
    # One that carries nothing ends its launch, and so shares that with all the rest.
    around = Block(block.ops[: block.ops.index(loop) + 1] if loop.results else block.ops).find(Access)
    for store in (op for op in around if isinstance(op, Store)):
        others = [op for op in around if op is not store and op.tensor.storage == store.tensor.storage]
        if store not in inside:
            is_apart = all(isinstance(op, Store) and op not in inside for op in others)
        elif store.merge:
            is_apart = all(isinstance(op, Store) and op.merge == store.merge for op in others)
        else:
            is_apart = _moves_with(store, loop) and all(_is_same(op, store, inside) for op in others)
        if not is_apart:
            return False
    return True


def _moves_with(store: Store, loop: Loop) -> bool:
    """Whether no two iterations store the same element."""
    is_fixed = not (loop.blocks[0].find(Bind) and any(entry.offset for entry in store.index))
    return is_fixed and any(entry.axis is loop.axis for entry in store.index)


def _is_same(access: Access, store: Store, inside: set[Op]) -> bool:
    return access in inside and (not access.may_overlap(store) or access.same_elements(store))


def fits_cluster(target: Target, blocks: int) -> bool:
    return blocks <= target.max_cluster and blocks == power_of_two(blocks)


def summing_loop(body: Block) -> Loop | None:
    """The loop whose sums a cluster can add, each block of which then runs the rest of the kernel on a share of them.

    So the rest must be elementwise, and the loop must do nothing but sum matmuls.
    """
    (block,) = body.ops[0].blocks
    loops = [op for op in block.own(Loop) if op.results]
    if len(loops) != 1:
        return None
    (loop,), sums = loops, followers(body, {op.result for op in body.find(Dot)})
    axes, at, plain = set(loop.results[0].axes), block.ops.index(loop), Source | Elementwise | Load | Bind
    before, after = Block(block.ops[:at]), Block(block.ops[at + 1 :])
    stores, late_loads = after.find(Store), after.find(Load)
    written = {op.tensor.storage: op for op in stores}
    reread = [op for op in body.find(Load) if op.tensor.storage in written]
    legal = (
        all(fold and fold.function == "add" and sums >= {x.term for x in fold.steps} for fold in find_folds(loop))
        and all(x.dtype in (F32, I32) and set(x.axes) == axes for x in loop.operands)
        and all(isinstance(op, plain) for op in before.walk())
        and all(isinstance(op, plain | Dot) for op in loop.blocks[0].walk())
        and all(isinstance(op, plain | Branch | Store) for op in after.walk())
        and all(set(op.accessed_axes) == axes for op in stores)
        and len(written) == len(stores)
        # A block may read only what it writes itself.
        and all(op in late_loads and op.same_elements(written[op.tensor.storage]) for op in reread)
    )
    return loop if legal else None


def streamed_loop(body: Block) -> Loop | None:
    """It sums matmuls from zero, over the same range for every tile."""
    loop, definitions = summing_loop(body), body.definitions()
    if not loop or outer_loops(body) != [loop] or body.find(Bind) or not can_split(loop, body):
        return None
    is_fixed = not any(axis.bounds for axis in (loop.axis, *body.ops[0].named_axes))
    return loop if is_fixed and all(is_zero(definitions.get(start)) for start in loop.operands) else None


def fit_joining_tiles(launch: Launch, target: Target) -> None:
    """A launch that only joins parts has too little work for a matmul's few, large tiles."""
    (*_, grid), cut = launch.body.find(Grid), segments_along(launch.body.walk())
    shapes = {value.axes for value in launch.body.definitions()}
    rank = max(len(op.accessed_axes) for op in launch.body.find(Access))
    last = {op.contiguous_axis for op in launch.body.find(Access) if len(op.accessed_axes) == rank}

    def largest() -> int:
        return max(math.prod(axis.size for axis in shape) for shape in shapes)

    for axis in sorted((axis for axis in grid.axes if not axis.each and axis not in cut), key=last.__contains__):
        axis.size = power_of_two(axis.size)
        while largest() > _JOINING_THREADS * _THREAD_ELEMENTS and axis.size > (_LEAST_ROW if axis in last else 1):
            axis.size //= 2
    threads = max(_JOINING_THREADS, power_of_two(largest() // _THREAD_ELEMENTS))
    launch.warps = min(threads // target.lanes, target.warps[-1])
