import dataclasses

import pytest

import tilewright as tw
from tests.support import calls, kernels
from tilewright.core.dtypes import F16, I32, I64
from tilewright.core.errors import Location
from tilewright.core.index import TRUE, Var
from tilewright.ir.ops import Branch, Cast, Dot, Grid, Load, Loop, Map, Scalar, Store
from tilewright.ir.planned_ops import AsyncLoad
from tilewright.ir.tile import Phase
from tilewright.ir.verifier import verify
from tilewright.lowering.writer import Writer


def first(body, kind):
    return body.find(kind)[0]


def use_before_definition(body):
    first(body, Loop).blocks[0].ops.reverse()


def use_outside_its_loop(body):
    first(body, Store).operands[0] = first(body, Load).result


def use_of_the_other_branch(body):
    taken, other = first(body, Branch).blocks
    other.yields = taken.yields


def axis_outside_its_loop(body):
    first(body, Grid).blocks[0].ops.insert(0, first(body, Loop).blocks[0].ops.pop(0))


def load_of_another_dtype(body):
    first(body, Load).result.dtype = F16


def short_index(body):
    first(body, Store).index = first(body, Store).index[:1]


def sum_over_a_kept_axis(body):
    first(body, Dot).axis = first(body, Dot).result.axes[0]


def forgotten_yield(body):
    first(body, Loop).blocks[0].yields.clear()


def branch_on_a_float(body):
    first(body, Branch).operands = [first(body, Scalar).result]


def missing_operand(body):
    first(body, Map).operands.pop()


def integer_function_of_floats(body):
    first(body, Map).function = "xor"


def narrow_float_to_integer(body):
    first(body, Cast).result.dtype = I32


def store_without_rounding(body):
    first(body, Store).operands[0] = first(body, Branch).result


FAULTS = {
    use_before_definition: "`map` uses a value",
    use_outside_its_loop: "`store` uses a value",
    use_of_the_other_branch: "`branch` yields a value",
    axis_outside_its_loop: "`load` has an axis",
    load_of_another_dtype: "`load` breaks",
    short_index: "`store` breaks",
    sum_over_a_kept_axis: "`dot` breaks",
    forgotten_yield: "`loop` breaks",
    branch_on_a_float: "`branch` breaks",
    missing_operand: "`map` breaks",
    integer_function_of_floats: "`map` breaks",
    narrow_float_to_integer: "`cast` breaks",
    store_without_rounding: "`store` breaks",
}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_named_at_the_authors_line(body, plant):
    verify(body, "as traced")
    plant(body)
    with pytest.raises(tw.CompilerBug, match=rf"^kernels.py:\d+: The IR is broken after a test: {FAULTS[plant]}"):
        verify(body, "after a test")


@pytest.mark.parametrize(
    ("spoil", "phase", "fact"),
    [
        (lambda launch: setattr(first(launch.body, Cast).result, "layout", None), Phase.LAID_OUT, "with no layout"),
        (lambda launch: delattr(first(launch.body, Store), "layout"), Phase.LAID_OUT, "`store` has no layout"),
        (lambda launch: delattr(first(launch.body, AsyncLoad), "ring"), Phase.PIPELINED, "`async_load` has no ring"),
        (lambda launch: delattr(first(launch.body, Grid), "items"), Phase.PIPELINED, "`grid` has no items"),
        (lambda launch: launch.memory.shared.pop(first(launch.body, AsyncLoad)), Phase.ALLOCATED, "has no address"),
    ],
)
def test_a_missing_decision_is_a_fault_from_its_phase_on(spoil, phase, fact):
    call = dataclasses.replace(calls.matmul(64, 64, 64, out=calls.BF16), kernel=tw.kernel(kernels.matmul.__wrapped__))
    launch = call.plan("sm_90a").main
    spoil(launch)
    verify(launch.body, "earlier", Phase(phase - 1), launch.memory)
    with pytest.raises(tw.CompilerBug, match=fact):
        verify(launch.body, "then", phase, launch.memory)


def test_an_operation_may_not_outlast_the_pass_that_replaces_it(body):
    with pytest.raises(tw.CompilerBug, match="`dot` should have been replaced"):
        verify(body, "after a test", Phase.TILED)


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        ((Var("address"), TRUE), {}),
        ((Var("pointer", I64),), {}),
        ((Var("pointer", I64), Var("valid")), {}),
        ((Var("pointer", I64), TRUE), {"type": "f32"}),
        ((Var("pointer", I64), TRUE), {"cache": True}),
    ],
)
def test_a_thread_instruction_is_held_to_its_signature(inputs, attrs):
    write, right = Writer(Location("kernel.py", 1)), {"nbytes": 4, "type": I32, "hint": "once"}
    words = write.array("words", I32, 1).span()
    write.do("load_global", Var("pointer", I64), TRUE, out=words, **right)
    with pytest.raises(tw.CompilerBug, match="kernel.py:1: `load_global` can't take"):
        write.do("load_global", *inputs, out=words, **right | attrs)
