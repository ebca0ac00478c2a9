"""What a call's sizes must stay within, for a lowered kernel to be launched and for its 32-bit counts not to wrap.

They are read from the plan as expressions of the program's parameters. So a direct call and an exported file check the
same ones, and neither looks at a limit that the bounds of its expression already keep.

    The grid over i, j has 4,294,967,296 work items, and the most for sm_90a is 2,147,483,647.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.core.errors import ArgumentError, Location
from tilewright.core.index import ZERO, Expr, Sum, Var, evaluate, minimum, substitute, variables, walk
from tilewright.core.schedule import Schedule
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.ir.tile import Op, Program, Value
from tilewright.passes import plan_kernel
from tilewright.passes.plan import Launch
from tilewright.targets.model import Engine, Target

_MOST_I32 = 2**31 - 1
_MOST_DEALT = 2**31 - 2**24  # items of a persistent launch, whose blocks count on past the last one as they fetch ahead
_LONGEST_OFFSET = 2**31 - 16  # which stands for a chunk that is out of range
_NO_PREPASS = "Give the kernel a schedule with prepass=()."


class Limit(NamedTuple):
    """`fact` has a {} for the count that passes `most`. Where a list's items differ in it, each has a count."""

    counts: tuple[Expr, ...]
    most: int
    fact: str
    remedy: str


def find_limits(program: Program, target: Target, schedule: Schedule) -> list[Limit]:
    """Those of every launch, the author's own first."""
    plan, found = plan_kernel(program, target, schedule, None, trial=True), list[Limit]()
    for launch in reversed(plan.launches):
        is_prepass = launch is not plan.launches[-1]
        limits = [x for grid in launch.body.find("grid") for x in _of_grid(grid, launch, target, is_prepass)]
        limits += [*_of_tiles(launch), *_of_offsets(launch)]
        limits += [x for op in launch.body.walk() if "box" in op.attrs for x in _of_copy(op, plan.target.engine)]
        for limit in limits:
            counts = (x for count in limit.counts if count.high > limit.most for x in _on_host(count, launch))
            if own := tuple(dict.fromkeys(count for count in counts if count.high > limit.most)):
                found.append(limit._replace(counts=own))
    return list(dict.fromkeys(found))


def check_limits(limits: Sequence[Limit], target: Target, values: Mapping[Var, Any], location: Location) -> None:
    for counts, most, fact, remedy in limits:
        if (count := max(evaluate(count, values) for count in counts)) > most:
            fact = fact.replace("{}", f"{count:,}")
            raise ArgumentError(f"{fact}, and the most for {target.name} is {most:,}.", remedy, location)


def _of_grid(grid: Op, launch: Launch, target: Target, is_prepass: bool) -> Iterator[Limit]:
    items, names = grid["items"], ", ".join(axis.name for axis in grid["axes"])
    title = f"The pre-pass {launch.name} over {names}" if is_prepass else f"The grid over {names}"
    fact = f"{title} has {{}} work items"
    if any(axis.bounds for axis in grid["axes"]):
        fact += " if one group takes every row"
    most, threads = _MOST_DEALT, launch.threads * launch.blocks_together
    if not launch.persistent:
        most = min(target.largest_grid.blocks // launch.blocks_together, target.largest_grid.threads // threads)
        if most < target.largest_grid.blocks:
            fact += f" of {launch.blocks_together} blocks" if launch.blocks_together > 1 else f" of {threads} threads"
    remedy = "Use larger tiles or tiles in place of tw.each, move an extent to a tw.loop, or split the call."
    remedy = _NO_PREPASS if is_prepass else remedy
    yield Limit((items.count,), most, fact, remedy)

    # Other matmuls of sizes are at most the count, but a band is as high as the tile allows, whatever the grid is.
    sizes = dict(items.sizes)
    parts = [part for _, step in items.steps for part in walk(step) if isinstance(part, Sum)]
    bands = tuple(substitute(part, sizes) for part in parts if sizes.keys() >= {*variables(part)})
    remedy = f"Use larger tiles, or split the call along {grid['axes'][-1]}."
    yield Limit(bands, _MOST_I32, f"{title} is taken in bands of {{}} work items", remedy)


def _of_tiles(launch: Launch) -> Iterator[Limit]:
    """The longest extent leaves room to round it up to any tile but the very largest."""
    axes = [axis for op in launch.body.find("grid", "loop") for axis in op.attrs.get("axes") or [op["axis"]]]
    for axis in axes:
        if (most := 2**31 - axis.size) < MAX_EXTENT:
            yield Limit((axis.extent,), most, f"{axis} runs over {{}} in tiles of {axis.size:,}", "Use a smaller tile.")


def _of_offsets(launch: Launch) -> Iterator[Limit]:
    """Those made of sizes. Any other is clamped on the device."""
    bound = {op["var"] for op in launch.body.find("bind")}
    for entry in dict.fromkeys(x for op in launch.body.walk() for x in op.attrs.get("index", ())):
        sizes = variables(entry.offset) if entry.offset and not entry.may_stray else []
        if (axis := entry.axis) and sizes and not axis.open and bound.isdisjoint(sizes):
            fact = f"{axis} with its offset reaches {{}}"
            yield Limit((axis.extent + entry.offset,), 2**31 - axis.size, fact, "Index a view that starts there.")


def _of_copy(access: Op, engine: Engine) -> Iterator[Limit]:
    own = access["plane"]
    planes, name = own.items or [own], f"The workspace {own}" if access["tensor"].storage < 0 else str(own)
    if engine.moves_boxes:
        unit = min(4, own.atom_bytes, own.alignment)  # of its coordinates, which are i32
        rows = tuple(plane.atoms[own.contiguous] * own.atom_bytes for plane in planes)
        fact = f"{name} has rows of {{}} bytes for {engine.name.upper()} to copy"
        yield Limit(rows, MAX_EXTENT * unit, fact, "Split the call along its contiguous dimension.")
        strides = tuple(stride for plane in planes for stride in plane.strides)
        fact = f"{name} has a stride of {{}} bytes for {engine.name.upper()} to follow"
        yield Limit(strides, engine.longest_stride, fact, "Pass a contiguous copy, or split the call.")
    else:  # only a workspace's can pass this: a tensor of long strides is not fetched
        box, axes = access["box"], access.dimensions
        spans = tuple(sum((minimum(box.atoms[d], x.atoms[d]) * x.strides[d] for d in axes), ZERO) for x in planes)
        yield Limit(spans, _LONGEST_OFFSET, f"{name} has tiles that span {{}} bytes", _NO_PREPASS)


def _on_host(count: Expr, launch: Launch) -> Iterator[Expr]:
    """A count for each choice of lists' items. Groups' ends are on the device, so any may take the whole extent."""
    axes = [axis for grid in launch.body.find("grid") for axis in grid["axes"] if axis.bounds]
    count = substitute(count, {x: y for axis in axes for x, y in ((axis.start, ZERO), (axis.stop, axis.extent))})
    used, picked = variables(count), defaultdict[Value, dict[Expr, list[Expr]]](dict)
    for pick in (op for op in launch.body.find("pick") if op["tensor"].storage >= 0):
        for var, *extents in zip(pick["tensor"].shape, *(item.shape for item in pick["tensor"].items), strict=True):
            if var in used:
                picked[pick.operands[0]][var] = extents
    choices = ([dict(zip(extents, item)) for item in zip(*extents.values())] for extents in picked.values())
    for chosen in itertools.product(*choices):
        yield substitute(count, {var: extent for item in chosen for var, extent in item.items()})
