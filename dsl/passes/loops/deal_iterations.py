"""Gives each part of a split loop its range: an equal share of the tiles, or else the one that `stream_k` chose.

That comes late, so that masks and pre-passes are those of the whole loop.
"""

from tilewright.core.index import Expr, Var, ceil_div, minimum
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Loop
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensors import MAX_EXTENT
from tilewright.ir.tile import Axis
from tilewright.passes.plan import Plan


def deal_iterations(launch: Launch, plan: Plan) -> None:
    for loop in launch.body.find(Loop):
        if ends := _equal_share(loop, loop.part, launch) if loop.part else loop.share:
            axis, (first, last) = loop.axis, ends
            axis.bounds = axis.start + first * axis.size, minimum(axis.start + last * axis.size, axis.stop)


def _equal_share(loop: Loop, part: Axis, launch: Launch) -> tuple[Expr, Expr]:
    axis, count = loop.axis, ceil_div(loop.axis.stop - loop.axis.start, loop.axis.size)
    first, last = (Var(f"{axis}_{end}", high=MAX_EXTENT // axis.size + 1) for end in ("first", "last"))
    with Rewriter(launch.body).before(loop) as build:
        total, share = build.scalar(count), build.scalar(ceil_div(count, part.extent.low))
        start = build.map("min", build.map("mul", build.index(part), share), total)
        build.effect(Bind(first), [start])
        build.effect(Bind(last), [build.map("add", start, build.map("min", share, build.map("sub", total, start)))])
    return first, last
