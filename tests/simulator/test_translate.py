"""Scalars and control flow, for values that are the same in every lane and for values that aren't."""

import fnmatch
import math

import pytest
import torch

from tests.simulator.programs import BLOCK, LANE, Y, fault, launch, loop, op, registers, run
from tilewright.core.dtypes import BOOL, F32, I32, I64
from tilewright.core.index import Const, Var, call, expr, less
from tilewright.ir import instructions
from tilewright.ir.thread import Assign, Declare, Elect, If
from tilewright.simulator import Kind, scalars, table

INF, NAN, LOW, HIGH = math.inf, math.nan, -(2**31), 2**31 - 1


def test_everything_in_the_ir_has_a_meaning():
    assert set(table.INSTRUCTIONS) == set(instructions.INSTRUCTIONS)
    names = [*scalars.FUNCTIONS, *scalars.WARP_FUNCTIONS]
    assert [pattern for pattern in instructions.CALLS if not fnmatch.filter(names, pattern)] == []
    assert {name for pattern in instructions.CALLS for name in fnmatch.filter(names, pattern)} == set(names)


def lanes_of(value, *before):
    y = torch.zeros(32, dtype={I32: torch.int32, I64: torch.int64, F32: torch.float32}[value.type])
    nbytes = y.element_size()
    run(launch([*before, op("store_global", Y + nbytes * LANE, value, True, nbytes=nbytes, type=value.type)]), y=y)
    return y


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize(
    ("function", "type", "arguments", "expected"),
    [
        ("add", I32, (HIGH, 1), LOW),
        ("mul", I32, (65537, 65537), 131073),
        ("mul", I64, (2**62, 6), -(2**63)),
        ("abs", I32, (LOW,), LOW),
        ("floordiv", I32, (-7, 2), -4),
        ("floordiv", I32, (LOW, -1), LOW),
        ("floordiv", I32, (7, 0), 0),
        ("mod", I32, (7, -2), -1),
        ("mod", I32, (7, 0), 0),
        ("shl", I32, (3, 31), LOW),
        ("shr", I32, (-8, 1), -4),
        ("not", I32, (5,), -6),
        ("not", BOOL, (True,), 0),
        ("xor", BOOL, (True, False), 1),
        ("ne", BOOL, (NAN, NAN), 1),
        ("le", BOOL, (NAN, 1.0), 0),
        ("min", I32, (-3, 2), -3),
        ("max", F32, (NAN, -1.0), -1.0),
        ("add", F32, (2.0**24, 1.0), 2.0**24),
        ("div", F32, (-1.0, 0.0), -INF),
        ("sigmoid", F32, (-INF,), 0.0),
        ("rsqrt", F32, (0.25,), 2.0),
        ("select", F32, (False, 1.0, 2.0), 2.0),
        ("to_i32", I32, (-2.9,), -2),
        ("to_i32", I32, (3e9,), HIGH),
        ("to_i32", I32, (NAN,), 0),
        ("to_i32", I32, (2**32 + 2**31,), LOW),
        ("to_i64", I64, (-INF,), -(2**63)),
        ("to_f32", F32, (2**24 + 3,), 2.0**24 + 4),
        ("from_bits", F32, (-0x40800000,), -1.0),
        ("widen_bf16", F32, (-0x1234C080,), 1.0),
        ("widen_e4m3", F32, (0x17E,), 448.0),
        ("widen_e4m3fnuz", F32, (0x7F,), 240.0),
        ("widen_e8m0", F32, (0,), 2.0**-127),
        ("widen_e2m1", F32, (0x2F,), -6.0),
        ("pack_f16", I32, (1.0, -1e6), 0xFC003C00 - 2**32),
        ("pack_bf16", I32, (1 + 2.0**-8, 1 + 3 * 2.0**-8), 0x3F823F80),
    ],
)
def test_functions(function, type, arguments, expected, varying):
    constants = [expr(argument) for argument in arguments]
    if varying:
        constants = [call("select", x.type, less(LANE, 7), x, x) for x in constants]
    value = call(function, type, *constants)
    assert lanes_of(call("to_i32", I32, value) if type == BOOL else value).tolist() == [expected] * 32


def test_only_the_elected_lane_changes():
    total, (r, declare) = Var("total"), registers(1, value=100)
    body = Elect([loop(4, lambda i: [Assign(total, total + i)]), Assign(r[0], expr(200))])
    assert lanes_of(total + r[0], Declare(total, expr(1)), declare, body).tolist() == [207] + [101] * 31


def test_a_variable_keeps_its_value_when_the_register_changes():
    old, (r, declare) = Var("old", F32), registers(1, F32, Const(1, F32))
    assert lanes_of(old, declare, Declare(old, r[0]), Assign(r[0], expr(2.0))).eq(1).all()


UNSET, (ARRAY, DECLARE_ARRAY) = Var("unset"), registers(2)


@pytest.mark.parametrize(
    ("value", "before", "kind"),
    [
        (UNSET, [Declare(UNSET)], Kind.UNWRITTEN_REGISTER),
        (ARRAY[1], [DECLARE_ARRAY, Assign(ARRAY[0], LANE)], Kind.UNWRITTEN_REGISTER),
        (ARRAY[-1], [DECLARE_ARRAY], Kind.OVERRUN),
        (UNSET, [If(less(BLOCK, 1), [Declare(UNSET, LANE)])], Kind.MALFORMED),
        (LANE, [Declare(UNSET, expr(1.5))], Kind.MALFORMED),
        (LANE, [Elect([op("sync_block")])], Kind.MALFORMED),
        (LANE, [op("mbarrier_expect", 0, 0)], Kind.MALFORMED),
        (LANE, [If(less(LANE, 4), [])], Kind.DIVERGENCE),
        (call("uniform", I32, LANE), [], Kind.DIVERGENCE),
        (LANE * 2**27, [], Kind.OVERFLOW),
        (UNSET - 1, [Declare(UNSET, expr(0)), Assign(UNSET, BLOCK + HIGH), Assign(UNSET, UNSET + 1)], Kind.OVERFLOW),
    ],
)
def test_bad_programs(value, before, kind):
    with fault(kind):
        lanes_of(value, *before)
