"""A shorthand for thread programs written by hand."""

import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from tests.support.operands import finite_values
from tilewright.core import dtypes
from tilewright.core.dtypes import I32, I64
from tilewright.core.errors import Location
from tilewright.core.index import Var, call, expr
from tilewright.core.schedule import Schedule
from tilewright.ir import thread
from tilewright.ir.thread import Declare, Function, Instruction, Module
from tilewright.simulator import SimulationError, simulate

THREAD, BLOCK, SHARED = (call(name, I32) for name in ("thread_index", "block_index", "shared_base"))
WARP, LANE = THREAD // 32, THREAD % 32
X, Y, Z = (Var(name, I64) for name in "xyz")
ALL, FIRST, LAST = slice(None), slice(1), slice(-1, None)
TORCH_TYPES = {
    dtypes.F16: torch.float16,
    dtypes.BF16: torch.bfloat16,
    dtypes.E4M3: torch.float8_e4m3fn,
    dtypes.UE4M3: torch.float8_e4m3fn,
    dtypes.E5M2: torch.float8_e5m2,
    dtypes.E4M3_FNUZ: torch.float8_e4m3fnuz,
    dtypes.E5M2_FNUZ: torch.float8_e5m2fnuz,
    dtypes.E8M0: torch.float8_e8m0fnu,
    dtypes.I8: torch.int8,
    dtypes.U8: torch.uint8,
}


def values_of(data, dtype):
    """What rows of bytes hold, in fp64."""
    if dtype == dtypes.E2M1:
        values = torch.tensor([*finite_values(torch.float4_e2m1fn_x2).values()], dtype=torch.float64)
        return values[torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]
    return (data & 0x7F if dtype == dtypes.UE4M3 else data).view(TORCH_TYPES[dtype]).double()


def draw(shape, dtype):
    """Bytes of any finite codes, but that e8m0 and the 16-bit types are of a moderate size."""
    if dtype.bits == 16:
        return torch.randn(*shape[:-1], shape[-1] // 2).to(TORCH_TYPES[dtype]).view(torch.uint8)
    data = torch.randint(*(120, 135) if dtype == dtypes.E8M0 else (0, 256), shape, dtype=torch.uint8)
    return data if dtype == dtypes.E2M1 else data * values_of(data, dtype).isfinite()


def op(name, *inputs, out=None, **attrs):
    """An instruction, located at the caller's line."""
    location = Location("kernel.py", sys._getframe(1).f_lineno)
    return Instruction(name, () if out is None else (out,), tuple(map(expr, inputs)), attrs, location)


def registers(count, type=I32, value=None):
    """An array, and its declaration."""
    array = thread.Array("r", type, count)
    return array, Declare(array, None if value is None else expr(value))


def loop(count, body, unrolled=False):
    """`body` makes the statements of an iteration from its number."""
    iteration = Var("iteration")
    return thread.For(iteration, expr(0), expr(count), expr(1), body(iteration), unrolled)


def launch(body, warps=1, blocks=1, shared_bytes=4096, lanes=32, **options):
    used = [x for statement in thread.statements(body) for e in thread.expressions(statement) for x in _variables(e)]
    parameters = [x for x in dict.fromkeys(used) if x in (X, Y, Z) or isinstance(x, thread.TensorMap)]
    return Function("test", parameters, body, expr(blocks), warps * lanes, shared_bytes, **options)


def _variables(value):
    return [value] if isinstance(value, Var) else [x for arg in value.args for x in _variables(arg)]


def run(*functions, arch="sm_90a", workspaces=(), **tensors):
    values = {pointer: tensors[pointer.name] for pointer in (X, Y, Z) if pointer.name in tensors}
    return simulate(Module("test", arch, Schedule(), [X, Y, Z], list(workspaces), list(functions)), values)


@contextmanager
def fault(kind, match=""):
    with pytest.raises(SimulationError, match=match or None) as caught:
        yield caught
    assert caught.value.kind in (kind if isinstance(kind, tuple) else (kind,)), caught.value


def edited(body, edits):
    """A copy of `body`, with other statements in place of the instructions that `edits` lists."""
    found = []
    for statement in body:
        inner = {f: edited(getattr(statement, f), edits) for f in ("body", "otherwise") if hasattr(statement, f)}
        found += edits.get(statement, [replace(statement, **inner)])
    return found


def planted(function, name=None, which=ALL, edit=None):
    """The function with some of its instructions of that name edited."""
    sites = [s for s in thread.statements(function.body) if isinstance(s, Instruction) and s.name == name][which]
    assert sites or not name
    return replace(function, body=edited(function.body, {site: edit(site) for site in sites}))


def drop(site):
    return []


def operand(position, change):
    def edit(site):
        return [replace(site, inputs=tuple(expr(change(x)) if i == position else x for i, x in enumerate(site.inputs)))]

    return edit


def attribute(**attrs):
    return lambda site: [replace(site, attrs=site.attrs | attrs)]


def as_arrival(site):
    return [op("mbarrier_expect", site.inputs[0], 0)]
