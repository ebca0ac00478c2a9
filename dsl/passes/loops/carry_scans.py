"""Lets a loop carry the total that running sums along its axis have reached.

y = scan(x)    becomes    y, total = prefix_sum(x, total)
"""

from dataclasses import replace

from tilewright.ir.launch import Launch
from tilewright.ir.ops import Loop, Scan
from tilewright.ir.planned_ops import PrefixSum
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.plan import Plan


def carry_scans(launch: Launch, plan: Plan) -> None:
    if not (scans := launch.body.find(Scan)):
        return
    edit, loops = Rewriter(launch.body), {op.axis: op for op in launch.body.find(Loop)}
    for scan in scans:
        op = PrefixSum(scan.axis, operands=scan.operands[:], results=scan.results, location=scan.location)
        edit.insert_before(scan, op)
        edit.erase(scan)
        if loop := loops.get(scan.axis):
            (body,), axes = loop.blocks, tuple(axis for axis in scan.result.axes if axis is not scan.axis)
            with edit.before(loop) as build:
                loop.operands.append(build.constant(0, scan.result.dtype, axes))
            body.parameters.append(total := Value(scan.result.dtype, axes, "running"))
            op.operands.append(total)
            op.results = [scan.result, replace(total)]
            body.yields.append(_at_end(body, op, total))
            loop.results.append(replace(total))


def _at_end(block: Block, scan: Op, total: Value) -> Value:
    """The total when the block has run, through any branches around the scan."""
    op = next((op for op in block.ops if scan in op.walk()), None)
    if op and op is not scan:
        for inner in op.blocks:
            inner.yields.append(_at_end(inner, scan, total))
        op.results.append(replace(total))
    return op.results[-1] if op else total
