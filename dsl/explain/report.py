"""Reads a finished launch's roles, rings, addresses and layouts, for `explain`. It changes nothing."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.layouts import Layout, SharedLayout
from tilewright.ir.anatomy import LaunchReport, Region
from tilewright.ir.tile import Op, Value
from tilewright.passes.plan import COMPUTE, LOAD, MULTIPLY, Launch, Plan, Ring

_SIDES = {LOAD: "the copies", COMPUTE: "the computing warps", MULTIPLY: "the matrix unit"}


def describe(launch: Launch, plan: Plan) -> LaunchReport:
    sums = [ring for ring in launch.handoffs if ring.slot_columns]
    in_tensor_memory = [Region(x.offset, x.stages * x.slot_columns, f"{_slots(x)} of sums") for x in sums]
    if rest := launch.tensor_columns - (used := sum(region.size for region in in_tensor_memory)):
        in_tensor_memory.append(Region(used, rest, "scales, or rounding up"))
    return LaunchReport(
        tuple(_roles(launch)),
        tuple(_pipeline(launch, plan)),
        tuple(sorted(set(_shared_memory(launch)))),
        tuple(in_tensor_memory),
        _layouts(launch),
    )


def _roles(launch: Launch) -> Iterator[str]:
    first = 0
    for role in launch.roles:
        warps = f"warp {first}" if role.warps == 1 else f"warps {first} to {first + role.warps - 1}"
        traded = f", with {role.registers} registers a thread" if role.registers else ""
        yield f"{warps}: {role.name}{traded}{', while the launch before still runs' * role.early}"
        first += role.warps


def _pipeline(launch: Launch, plan: Plan) -> Iterator[str]:
    yield "each block takes one work item after another" if launch.persistent else "each block takes one work item"
    if launch.cluster > 1:
        yield f"{launch.cluster} blocks {'multiply as one' if launch.pair else 'fetch their common operand once'}"
    if launch.split_k > 1:
        yield f"{launch.split_k} blocks share each sum"
    for ring in launch.all_rings:
        source = f"{plan.target.engine.name} copies" if ring.producer == LOAD else _SIDES[ring.producer]
        users = " and ".join(_SIDES[side] for side in ring.consumers or [COMPUTE])
        yield f"{_contents(ring)}: {_slots(ring)}, from {source} to {users}"


def _slots(ring: Ring) -> str:
    return f"{ring.stages} slot{'s' * (ring.stages > 1)}"


def _name(op: Op) -> str:
    return str(op.attrs.get("plane") or op.results[0].name or "a tile")


def _contents(ring: Ring) -> str:
    return ", ".join(dict.fromkeys(_name(op) for channel in ring.channels for op in channel)) or "sums"


def _shared_memory(launch: Launch) -> Iterator[Region]:
    for ring in (ring for ring in launch.all_rings if ring.channels):
        places = dict.fromkeys(f"{_name(op)} at {op['offset']:,}" for channel in ring.channels for op in channel)
        holds = f"{_slots(ring)} of {ring.slot_bytes:,} bytes, with {', '.join(places)}"
        yield Region(ring.offset, ring.stages * ring.slot_bytes, holds)
    purposes = {"store": "on its way out", "stash": "between threads", "combine": "from each warp"}
    for op in launch.body.find(*purposes, "exchange"):
        if "offset" in op.attrs and "ring" not in op.attrs:
            layout = op.results[0].layout if op.results else None
            size = layout.nbytes if isinstance(layout, SharedLayout) else op["nbytes"]
            yield Region(op["offset"], size, f"{_name(op)}, {purposes.get(op.kind, 'from the other blocks')}")
    starts = [ring.barriers for ring in launch.all_rings] + [op["barrier"] for op in launch.body.find("exchange")]
    if first := min(filter(None, starts), default=0):
        yield Region(first, (launch.tensor_base or launch.shared_bytes) - first, "barriers")


def _layouts(launch: Launch) -> dict[str, Layout | SharedLayout]:
    """Of the tiles at which data enters or leaves memory or a matrix instruction. Equal ones are listed once."""
    found: list[tuple[str, Layout | SharedLayout | None]] = []
    for op in launch.body.walk():
        if op.kind in ("fetch", "load", "stash"):
            found.append((_name(op), op.result.layout))
        elif op.kind == "mma":
            found += zip(("rows' operand", "columns' operand"), (_if_held(x) for x in op.multiplied))
            found += [("sums", _if_held(x)) for x in op.results]
        elif op.kind == "store":
            found += (_name(op), op["layout"]), (_name(op), op["box"].layout if "staging" in op.attrs else None)
    names: dict[Layout | SharedLayout, dict[str, None]] = {}
    for name, layout in found:
        if layout and getattr(layout, "bits", layout) != Layout():
            names.setdefault(_by_name(layout), {})[name] = None
    layouts: dict[str, Layout | SharedLayout] = {}
    for layout, own in names.items():
        label = f"{', '.join(own)} in {'shared memory' if isinstance(layout, SharedLayout) else 'registers'}"
        labels = (f"{label} {number}" if number > 1 else label for number in itertools.count(1))
        layouts[next(x for x in labels if x not in layouts)] = layout
    return layouts


def _if_held(value: Value) -> Layout | None:
    return value.layout if isinstance(value.layout, Layout) else None


def _by_name(layout: Layout | SharedLayout) -> Layout | SharedLayout:
    own = layout.bits if isinstance(layout, SharedLayout) else layout
    named = own.rename({axis: str(axis) for axis in own.axes})
    return replace(layout, bits=named) if isinstance(layout, SharedLayout) else named
