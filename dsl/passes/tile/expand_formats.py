"""Spells out what a scaled tensor's elements mean.

x = scaled_load a[m, k]    becomes    x = global_scale(decode(load a.data[m, k], load a.scales[m, k]), load factor)
"""

from tilewright.core.dtypes import F32
from tilewright.ir.launch import Launch
from tilewright.ir.ops import GlobalScale, Load, ScaledLoad
from tilewright.ir.planned_ops import Decode
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan


def expand_formats(launch: Launch, plan: Plan) -> None:
    edit = Rewriter(launch.body)
    for op in launch.body.find(ScaledLoad):
        tensor, axes, scale = op.tensor, op.result.axes, op.tensor.global_scale
        with edit.replacing(op) as build:
            planes = filter(None, (tensor.data, tensor.scales))
            tiles = [build.add(Load(tensor, op.index, x), op.operands, Value(x.dtype, axes)) for x in planes]
            values = build.add(Decode(), tiles, Value(F32, axes))
            if isinstance(scale, Plane):
                build.map(GlobalScale(), values, build.add(Load(tensor, (), scale), [], Value(F32)))
            elif scale:
                build.map(GlobalScale(), values, build.scalar(scale))
