"""Writes a sort as one of integer keys, whose order is that of the values and then of their positions.

The keys are distinct, so any sorting network is stable. A float's key is its magnitude's bits with its sign, so that
the zeros are equal; the sign is kept again below the position. Where positions aren't wanted, the values alone are
sorted.
"""

from tilewright.core.dtypes import F32, I32, I64
from tilewright.ir.functions import neutral
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Cast, Reinterpret, Sort
from tilewright.ir.planned_ops import SortKeys
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan

_MAGNITUDE = 2**31 - 1


def expand_sorts(launch: Launch, plan: Plan) -> None:
    sorts: dict[object, list[Sort]] = {}
    for block in launch.body.blocks():
        for op in block.own(Sort):
            sorts.setdefault((block, op.operands[0], op.axis, op.new, op.is_descending), []).append(op)
    if not sorts:
        return
    edit = Rewriter(launch.body)
    for ops in sorts.values():
        with edit.before(ops[0]) as build:
            values, positions = _expand(ops[0], any(op.gives_positions for op in ops), build)
        for op in ops:
            own = positions if op.gives_positions else values
            own.name = op.result.name
            edit.replace_uses(op.result, own)
        edit.erase(*ops)


def _expand(op: Sort, has_positions: bool, build: Builder) -> tuple[Value, Value]:
    (x,), compute, axis = op.operands, build.map, op.axis
    dtype, spare = x.dtype, max(0, 32 - x.dtype.bits)
    key, minor, greatest = x, compute("mul", build.index(axis), 2), _MAGNITUDE >> spare << spare
    if dtype.is_float:
        bits = compute("shl", build.add(Reinterpret(), [x], Value(I32, x.axes)), spare) if spare else compute("bits", x)
        size, sign, wide = compute("and", bits, _MAGNITUDE), compute("shr", bits, 31), build.cast(x, F32)
        key = compute("sub", compute("xor", size, sign), sign) if has_positions else compute("xor", size, sign)
        key, minor = compute("select", compute("eq", wide, wide), key, greatest), compute("sub", minor, sign)
    flip = "neg" if dtype.is_float and has_positions else "not"
    key = compute(flip, key) if op.is_descending else key
    if axis.size != axis.extent.low:
        last = build.constant(
            neutral("min", I64) if dtype == I64 else greatest if has_positions else _MAGNITUDE, key.dtype
        )
        key = compute("select", compute("lt", build.index(axis), axis.extent.low), key, last)

    def in_order(*keys: Value) -> list[Value]:
        axes = tuple(op.new if own is axis else own for own in x.axes)
        operands = [build.add(Cast(), [own], Value(own.dtype, x.axes, "keys")) for own in keys]
        build.effect(network := SortKeys(axis, op.new), operands)
        network.results = [Value(own.dtype, axes, "keys") for own in keys]
        return network.results

    if not has_positions:
        (key,) = in_order(key)
    elif 2 * axis.size <= 1 << spare:
        (both,) = in_order(compute("or", key, minor))
        key, minor = compute("and", both, -(1 << spare)), compute("and", both, (1 << spare) - 1)
    elif dtype == I64:
        key, minor = in_order(key, minor)
    else:
        half = build.constant(32, I64)
        (both,) = in_order(compute("or", compute("shl", build.cast(key, I64), half), build.cast(minor, I64)))
        key, minor = build.cast(compute("shr", both, half), I32), build.cast(both, I32)
    key = compute(flip, key) if op.is_descending else key
    if dtype.is_float and has_positions:
        key = compute("or", compute("abs", key), compute("shl", minor, 31))
    elif dtype.is_float:
        key = compute("xor", key, compute("and", compute("shr", key, 31), _MAGNITUDE))
    if spare:
        key = build.add(Reinterpret(), [compute("shr", key, spare)], Value(dtype, key.axes))
    return compute("from_bits", key) if dtype == F32 else key, compute("shr", minor, 1)
