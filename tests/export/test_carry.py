"""An adapter means in the exported file what it meant in its own, or is refused at the line that can't be carried."""

import collections
import dataclasses
import enum
import functools
import math
import operator
from dataclasses import KW_ONLY
from math import prod as product
from typing import ClassVar, NamedTuple

import pytest
import torch
import torch.nn.functional as F
import yaml

import tilewright as tw
from tests.export.running import exported, on_hip_cpu, simulated
from tests.support import operands
from tilewright.export import ExportError
from tilewright.export.carry import Carrier
from tilewright.ops import paged


@tw.kernel
def apply(x, out, *, function=None):
    for i in tw.grid(x.shape[0]):
        out[i] = function(x[i]) if function else x[i]


class Span(NamedTuple):
    start: int
    step: int = 2


@dataclasses.dataclass(frozen=True)
class Cut:
    span: Span
    dtype: torch.dtype = torch.float32

    def of(self, x):
        return x[self.span.start :: self.span.step].to(self.dtype)


class Side(enum.Enum):
    LEFT = 0
    RIGHT = 1


def doubled(function):
    @functools.wraps(function)
    def wrapper(x):
        return torch.cat([function(x)] * 2)

    return wrapper


def padder(amount):
    return lambda x, value=-math.inf: F.pad(x, (0, amount), value=max(value, amount))


@doubled
def require(x: tw.Tensor) -> torch.Tensor:  # the file has a `require` of its own, and a `load`
    return x.flip(0)


@functools.cache
def load(n):
    return n if n < 2 else load(n - 1) + load(n - 2)


STEPS = {"pad": [padder(n) for n in (1, 2)], "first": operator.getitem}
STEPS["cuts"] = {Side.RIGHT: Cut(Span(1)), Side.LEFT: Cut(Span(0, 3))}
FUNCTIONS = (lambda x: x * 2), (lambda x: tw.maximum(x, 0.0) + 1), tw.exp
apply_op = tw.ops.custom_op("export_tests::apply", mutates=["out"])


@apply_op
def copy(x: torch.Tensor, out: torch.Tensor) -> None:
    apply(x, out)


@torch.no_grad()
def elaborate(data):
    """Upstream's tuple."""
    upstream, choice = data  # a STREAM of values
    Stream: torch.Tensor = STEPS["cuts"][Side.RIGHT].of(upstream)
    as_view = operands.matmul(Stream[None, :2], Stream[None, :2])[0]
    matmul = operands.matmul(as_view[None], as_view[None])[0]
    x = torch.cat([matmul, *(pad(require(Stream)) for pad in STEPS["pad"])])
    out, again = (x.new_empty(product(x.shape)) for _ in range(load(3)))
    apply(x, out=out, function=FUNCTIONS[choice])
    copy(out, again)
    return again, f"{STEPS['first'](x.shape, 0)} of {Span(0).step}"


def test_an_elaborate_adapter_means_the_same():
    submission = exported(elaborate, "sm_90a", *((torch.empty(64), choice) for choice in range(3)))
    assert "stream" not in submission.text.lower()
    module = simulated(submission)
    for choice in range(3):
        data = torch.rand(23), choice
        (got, got_text), (want, want_text) = module.custom_kernel(data), elaborate(data)
        torch.testing.assert_close(got, want)
        assert got_text == want_text == "48 of 2"


def test_a_kernels_names_may_have_the_forbidden_letters_or_be_the_files_own():
    @tw.kernel
    def streaming(upstream, expect, processors, *, STREAM=1.0):
        for stream in tw.grid(upstream.shape[0]):
            upStream = upstream[stream] * STREAM
            expect[stream] = upStream + processors

    def adapter(data):
        streaming(upstream=data[0], expect=data[1], processors=4, STREAM=2.0)

    for arch in "sm_90a", "gfx950":
        x, out, started = torch.randn(10), torch.empty(10), {}
        submission = exported(adapter, arch, (x, out))
        assert "stream" not in submission.text.lower()
        compile(submission.text, "submission.py", "exec")
        module = submission.rehearse(started.setdefault, 1)
        module.custom_kernel((x, out))
        assert list(started) == ["rippleing_1"]


def test_an_adapter_may_have_a_name_that_the_hip_template_defines():
    class Entry(NamedTuple):
        value: int

    def adapter(x):
        apply(x, torch.empty_like(x))
        return Entry(7).value

    x = torch.randn(8)
    assert on_hip_cpu(exported(adapter, "gfx950", x), "gfx950", runs=False).custom_kernel(x) == 7


@dataclasses.dataclass
class Limited:
    most: ClassVar[int] = 4
    count: int = 1


@dataclasses.dataclass
class LimitedInWords:
    most: "ClassVar[int]" = 4
    count: int = 1


@dataclasses.dataclass
class Halved:
    twice: dataclasses.InitVar[int]
    _: KW_ONLY
    most: int = 4

    def __post_init__(self, twice):
        self.count = twice // 2


@pytest.mark.parametrize("kind", [Limited, LimitedInWords, Halved])
def test_what_is_no_field_of_a_dataclass_stays_none(kind):
    def adapter(x):
        apply(x, torch.empty_like(x))
        return kind(8).most, kind(8).count

    x = torch.randn(8)
    assert simulated(exported(adapter, "gfx950", x)).custom_kernel(x) == adapter(x)


def test_operators_come_along():
    def adapter(x):
        q = tw.ops.quantize(x, tw.MXFP8, activation="relu")
        return tw.ops.dequantize(q)

    x = torch.randn(5, 96)
    module = simulated(exported(adapter, "gfx950", torch.empty(8, 64)))
    assert torch.equal(module.custom_kernel(x), adapter(x))
    assert len(module.ran) == 2


def test_scaled_products_come_along_in_both_forms():
    def adapter(x):
        q, recipe, swizzle = tw.ops.quantize(x, tw.MXFP8), F.ScalingType.BlockWise1x32, F.SwizzleType.NO_SWIZZLE
        first = tw.ops.scaled_mm(q.data, q.data.T, q.scales, recipe, q.scales, recipe, swizzle, swizzle)
        q = tw.ops.quantize(first, tw.ops.FP8_PER_ROW)
        return tw.ops.scaled_mm(q.data, mat2=q.data.T, scale_a=q.scales, scale_b=q.scales.T, out_dtype=torch.float32)

    x = torch.randint(-1, 2, (16, 64)).float()
    module = simulated(exported(adapter, "gfx950", x))
    torch.testing.assert_close(module.custom_kernel(x), adapter(x), rtol=1e-3, atol=0.1)


TABLE, QUEUE, calls = torch.ones(4), collections.deque(), 0


def uses_a_queue(x):
    apply(x, x.clone())
    return torch.cuda.current_stream


def uses_a_key(x):
    apply(x, x.clone())
    return {"upstream": x}


def uses_a_tensor(x):
    apply(x, x.clone())
    return TABLE


def uses_an_object(x):
    apply(x, x.clone())
    return QUEUE


def uses_a_package(x):
    apply(x, x.clone())
    return yaml.safe_load


def imports(x):
    apply(x, x.clone())
    import os

    return os


def counts(x):
    apply(x, x.clone())
    global calls
    calls = 0


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (uses_a_queue, "current_stream, and the leaderboard rejects"),
        (uses_a_key, "'upstream', and the leaderboard rejects"),
        (uses_a_tensor, "TABLE holds a tensor from outside the call"),
        (uses_an_object, "QUEUE holds a deque"),
        (uses_a_package, "uses yaml, which the leaderboard's runner may not have"),
        (imports, "an `import` inside a function"),
        (counts, "a `global` statement"),
    ],
)
def test_what_cannot_be_carried_is_refused_at_its_line(adapter, message):
    with pytest.raises(ExportError, match=message) as caught:
        exported(adapter, "gfx950", torch.empty(64))
    assert (caught.value.location.file, caught.value.location.line) == (__file__, adapter.__code__.co_firstlineno + 2)


def test_a_kernel_that_no_case_calls_says_so():
    @tw.kernel
    def rare(x):
        for i in tw.grid(x.shape[0]):
            x[i] = 0.0

    def adapter(x):
        return rare(x) if len(x) < 4 else apply(x, x.clone())

    module = simulated(exported(adapter, "gfx950", torch.empty(64)))
    with pytest.raises(module.Unfit, match="No listed case calls rare"):
        module.custom_kernel(torch.empty(3))


def test_paged_attention_brings_nothing_of_the_compiler():
    carrier = Carrier(["custom_kernel"], {x: x.__name__ for x in (paged.decode, paged.decode_latent, paged.join)}, [])
    carrier.define("custom_kernel", lambda data: tw.ops.paged_attention(*data))
    text = "\n".join(carrier.finish()[0])
    assert "def count_parts" in text and "MatrixInstruction" not in text and "MissingCompiler" not in text
