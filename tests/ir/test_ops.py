"""Every operation is whole: it has a rule, a meaning in the interpreter, and a way to the threads."""

import numpy as np
import pytest

from tilewright.core.dtypes import F32, I32
from tilewright.interpret.functions import NUMPY_FUNCTIONS
from tilewright.interpret.interpreter import Interpreter
from tilewright.ir import ops, planned_ops
from tilewright.ir.functions import ASSOCIATIVE, FUNCTIONS, neutral
from tilewright.ir.hardware import Space
from tilewright.ir.tile import Op
from tilewright.lowering.control import COMPUTATIONS, STATEMENTS
from tilewright.lowering.copy import LOADERS, STORERS
from tilewright.targets import TARGETS

BASES = {ops.AlongAxis, ops.Source, ops.Elementwise, ops.Reduction, ops.Access, planned_ops.Forward, planned_ops.RingOp}


def kinds(base=Op):
    return {kind for own in base.__subclasses__() for kind in (own, *kinds(own))}


KINDS = sorted(kinds() - BASES, key=lambda kind: kind.name)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_an_operation_has_a_rule_an_interpretation_and_a_lowering(kind):
    """One that only passes make means nothing before them, so it is its lowering that the simulator runs."""
    assert kind.is_well_typed is not Op.is_well_typed
    assert hasattr(Interpreter, f"run_{kind.name}") == (kind.__module__ != planned_ops.__name__)
    assert (kind in COMPUTATIONS) + (kind in STATEMENTS) == (not kind.gone_by)
    assert kind.gone_by or kind.gives_subtiles <= (kind in COMPUTATIONS)
    assert not (kind.has_effect and (kind.is_pure or kind.is_rematerializable))


def test_nothing_is_interpreted_that_is_no_operation():
    assert {name[4:] for name in vars(Interpreter) if name.startswith("run_")} <= {kind.name for kind in KINDS}
    assert set(FUNCTIONS) == set(NUMPY_FUNCTIONS)


@pytest.mark.parametrize("function", ASSOCIATIVE)
def test_a_neutral_element_changes_nothing(function):
    numbers = {F32: np.float32([-np.inf, -3.5, 0, 2, np.inf]), I32: np.int32([-(2**31), -3, 0, 5, 2**31 - 1])}
    for dtype in numbers.keys() & FUNCTIONS[function].dtypes:
        x = numbers[dtype]
        assert np.array_equal(NUMPY_FUNCTIONS[function](x, x.dtype.type(neutral(function, dtype))), x)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_engine_has_its_driver_and_every_unit_its_layouts(target):
    for engine in target.engines:
        assert type(engine) in LOADERS and (type(engine) in STORERS) == bool(engine.stores_for)
    for one in target.instructions:
        assert (bool(one.a), bool(one.b)) == (one.unit.a is Space.REGISTERS, one.unit.b is Space.REGISTERS)
