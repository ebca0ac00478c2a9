"""Spells out what a scaled tensor's elements mean.

x = scaled_load a[m, k]    becomes    x = global_scale(decode(load a.data[m, k], load a.scales[m, k]), load factor)

Integer codes are first decoded by themselves: less their zero points, to f16, which holds that exactly.
"""

import math

from tilewright.core.dtypes import F16, F32, I32
from tilewright.core.index import maximum, minimum, narrow, wide
from tilewright.ir.launch import Launch
from tilewright.ir.ops import GlobalScale, Index, Load, ScaledLoad
from tilewright.ir.planned_ops import Decode
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tensors import Plane
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan

_LONGEST_RUN = 32  # of elements that share a test for the edge. It divides any tile that is worth having


def expand_formats(launch: Launch, plan: Plan) -> None:
    edit = Rewriter(launch.body)
    for op in launch.body.find(ScaledLoad):
        tensor, axes, scale = op.tensor, op.result.axes, op.tensor.sole_scale
        assert tensor.scales
        with edit.replacing(op) as build:
            codes, scales = (_load(op, plane, build) for plane in (tensor.data, tensor.scales))
            if not codes.dtype.is_float:
                decoder = plan.target.decoder(codes.dtype, I32, F16)
                codes = build.add(Decode(decoder), [codes, _zero_points(op, tensor.scales, build)], Value(F16, axes))
            values = build.add(Decode(), [codes, scales], Value(F32, axes))
            if isinstance(scale, Plane):
                build.map(GlobalScale(), values, build.add(Load(tensor, (), scale), [], Value(F32)))
            elif scale:
                build.map(GlobalScale(), values, build.scalar(scale))


def _load(op: ScaledLoad, plane: Plane, build: Builder) -> Value:
    return build.add(Load(op.tensor, op.index, plane), op.operands, Value(plane.dtype, op.result.axes))


def _zero_points(op: ScaledLoad, scales: Plane, build: Builder) -> Value:
    """Past an edge a code loads as zero, and so does its scale. In a block that straddles the edge, these must."""
    if isinstance(source := op.tensor.zeros, Plane):
        zeros = build.cast(_load(op, source, build), I32)
    else:
        zeros = build.constant(source, I32, op.result.axes)
    for d, axis in op.dimensions.items() if source else ():
        extent, offset, block = scales.shape[d], op.index[d].offset, scales.constancy(d)
        if offset is not None:
            stop = narrow(maximum(minimum(wide(extent) - offset, axis.stop), 0))
            multiple = math.gcd(extent.multiple, offset.multiple, axis.stop.multiple)
        else:
            stop = axis.stop
            multiple = stop.multiple if axis.bounds else math.lcm(stop.multiple, extent.multiple)
        if multiple % block:
            run = math.gcd(multiple, _LONGEST_RUN)
            inside = build.map("lt", build.add(Index(axis, run), [], Value(I32, (axis,))), build.scalar(stop // run))
            zeros = build.map("select", inside, zeros, 0)
    return zeros
