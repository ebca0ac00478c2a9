import pytest

import tilewright as tw
from tilewright.core.dtypes import F16, I32
from tilewright.ir.verifier import verify


def first(body, kind):
    return body.find(kind)[0]


def use_before_definition(body):
    first(body, "loop").blocks[0].ops.reverse()


def use_outside_its_loop(body):
    first(body, "store").operands[0] = first(body, "load").result


def use_of_the_other_branch(body):
    taken, other = first(body, "if").blocks
    other.yields = taken.yields


def axis_outside_its_loop(body):
    first(body, "grid").blocks[0].ops.insert(0, first(body, "loop").blocks[0].ops.pop(0))


def load_of_another_dtype(body):
    first(body, "load").result.dtype = F16


def short_index(body):
    first(body, "store").attrs["index"] = first(body, "store")["index"][:1]


def sum_over_a_kept_axis(body):
    first(body, "dot").attrs["axis"] = first(body, "dot").result.axes[0]


def forgotten_yield(body):
    first(body, "loop").blocks[0].yields.clear()


def branch_on_a_float(body):
    first(body, "if").operands = [first(body, "scalar").result]


def missing_operand(body):
    first(body, "map").operands.pop()


def integer_function_of_floats(body):
    first(body, "map").attrs["function"] = "xor"


def narrow_float_to_integer(body):
    first(body, "cast").result.dtype = I32


def store_without_rounding(body):
    first(body, "store").operands[0] = first(body, "if").result


def unknown_kind(body):
    first(body, "dot").kind = "outer"


FAULTS = {
    use_before_definition: "`map` uses a value",
    use_outside_its_loop: "`store` uses a value",
    use_of_the_other_branch: "`if` yields a value",
    axis_outside_its_loop: "`load` has an axis",
    load_of_another_dtype: "`load` breaks",
    short_index: "`store` breaks",
    sum_over_a_kept_axis: "`dot` breaks",
    forgotten_yield: "`loop` breaks",
    branch_on_a_float: "`if` breaks",
    missing_operand: "`map` breaks",
    integer_function_of_floats: "`map` breaks",
    narrow_float_to_integer: "`cast` breaks",
    store_without_rounding: "`store` breaks",
    unknown_kind: "`outer` breaks",
}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_named_at_the_authors_line(body, plant):
    verify(body, "as traced")
    plant(body)
    with pytest.raises(tw.CompilerBug, match=rf"^kernels.py:\d+: The IR is broken after a test: {FAULTS[plant]}"):
        verify(body, "after a test")
