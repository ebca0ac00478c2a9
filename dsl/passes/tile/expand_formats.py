"""Makes every access name the plane that it touches, and spells out what a scaled tensor's elements mean.

    x = load a[m, k]     becomes     x = mul(decode(load a.data[m, k], load a.scales[m, k]), load a.global_scale)

The matmul with the global scale is marked `after_sum`, so that `select_mma` can move it past a matmul.
"""

from tilewright.core.dtypes import F32
from tilewright.core.index import Var
from tilewright.ir.tile import Builder, Op, Value
from tilewright.passes.plan import Launch, Plan


def expand_formats(launch: Launch, plan: Plan) -> None:
    for block in launch.body.blocks():
        ops, block.ops = block.ops, []
        for op in ops:
            if op.kind == "load" and op["tensor"].scales:
                _expand(op, Builder(block.ops, op.location))
                continue
            if op.kind in ("load", "store"):
                op.attrs.setdefault("plane", op["tensor"].data)
            block.ops.append(op)


def _expand(load: Op, build: Builder) -> None:
    tensor, axes = load["tensor"], load.result.axes
    planes = [
        build.add("load", load.operands, Value(plane.dtype, axes), **load.attrs, plane=plane)
        for plane in (tensor.data, tensor.scales)
    ]
    if tensor.global_scale is None:
        build.add("decode", planes, load.result, decoder=None)
        return
    values = build.add("decode", planes, Value(F32, axes), decoder=None)
    if isinstance(tensor.global_scale, Var):
        factor = build.scalar(tensor.global_scale)
    else:
        factor = build.add("load", [], Value(F32), tensor=tensor, index=(), plane=tensor.global_scale)
    build.add("map", [values, factor], load.result, function="mul", after_sum=True)
