import gc
import itertools
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.dispatch.fast_call import shapes_of, write_fast_call
from tilewright.language import bind, trace
from tilewright.language.binding import parameters_of
from tilewright.language.state.watch import Watch


def kernel(x, y, number=1, *, flag=0):
    for _ in tw.grid(1):
        repr(flag)


def fast_call_of(*args, function=kernel, written=None, ranges=(), **kwargs):
    """A function that gives what a call would launch with, or None if the call is refused."""
    binding, launched = bind(function, args, kwargs), []
    written = range(len(binding.tensors)) if written is None else written
    trace(function, binding, watch := Watch())
    fast_call = write_fast_call(
        function, binding, watch.holds, lambda *x: launched.append(x), written, dict(ranges), False, None
    )

    def call(*args, **kwargs):
        return launched.pop() if fast_call(parameters_of(function).order(args, kwargs), args, kwargs) else None

    return call


def test_a_fast_call_accepts_its_own_call_and_only_those_of_its_signature_and_sizes():
    x, flat, codes = torch.zeros(4, 8), torch.zeros(99), torch.zeros(4, 8, dtype=torch.uint8)
    xs = [x, x.clone(), x.T, x.half(), x[:3], flat[:32].view(4, 8), flat[1:33].view(4, 8), None, 2, 2.0, True]
    xs += [torch.nn.Parameter(x, requires_grad=False), [x], [x, x], [x, x.clone()], [], np.float32(3)]
    xs += [tw.Scaled(codes, codes, tw.MXFP4.replace(block=(1, 2)))]
    factors = None, 1, 2.0, torch.ones(1)
    xs += [tw.Scaled(codes, codes[:, :1].clone(), tw.NVFP4, global_scale=factor) for factor in factors]
    ys = [flat[:32], flat[64:96], [flat[64:96]], None]
    calls = [((x, y), {}) for x in xs for y in ys]
    options = [{"number": 2}, {"number": 0.5}, *({"flag": flag} for flag in (False, 0.0, -0.0, (1, abs), (1.0, abs)))]
    calls += [((x, None), kwargs) for kwargs in options]
    cases = [(call, bind(kernel, *call), fast_call_of(*call[0], **call[1])) for call in calls]
    shared = 0
    for (call, first, fast_call), ((args, kwargs), second, _) in itertools.product(cases, repeat=2):
        if (launch := fast_call(*args, **kwargs)) or first is second:
            assert (first.signature, first.sources) == (second.signature, second.sources)
            assert launch == (tuple(tensor.data_ptr() for tensor in second.tensors), tuple(second.numbers))
            assert shapes_of(call[0]) == shapes_of(args)
            shared += first is not second
    assert shared >= 20


def test_bad_arguments_are_refused():
    x, y = torch.zeros(4, 8), torch.zeros(4, 8)
    fast_call, freed = fast_call_of(x, y, 5), x.clone()
    freed.untyped_storage().resize_(0)
    assert fast_call(x.clone(), y, 2**31 - 1) and not fast_call(x, y, 2**31)
    for bad in x._neg_view(), x.to_sparse(), x.to("meta"), freed, "x", x.double():
        assert not fast_call(bad, y, 5)


def test_only_what_is_written_may_not_overlap():
    flat = torch.zeros(64)
    fast_call = fast_call_of([flat[:8], flat[16:24]], flat[32:40], written=[2])
    starts = [start for start in range(0, 56, 4) if not fast_call([flat[start : start + 8], flat[16:24]], flat[32:40])]
    assert starts == [28, 32, 36]


def test_a_deciding_number_must_stay():
    fast_call = fast_call_of(y := torch.zeros(4), 5, 6, ranges={0: range(5, 6)})
    assert fast_call(y, 5, 7) and not fast_call(y, 4, 6)


def test_a_change_of_mode_refuses_the_call_and_no_tensor_is_kept():
    fast_call = fast_call_of(y := torch.zeros(4), None)
    with tw.set_batch_invariant(True):
        assert not fast_call(y, None)
    assert fast_call(y, None) and y._version == 1
    reference = weakref.ref(y)
    del y
    gc.collect()
    assert reference() is None


def test_a_warm_call_tells_autograd_of_a_tracked_tensor_that_it_overwrites():
    leaf = torch.zeros(4, requires_grad=True)
    with torch.no_grad():
        fast_call = fast_call_of(leaf, None)
        assert fast_call(leaf, None)
    y = leaf * 1
    assert not fast_call_of(torch.zeros(4), None)(y, None) and fast_call(y, None)
    with pytest.raises(RuntimeError, match="A gradient has reached kernel"):
        y.sum().backward()
    with pytest.raises(tw.ArgumentError, match="overwrite x, a leaf"):
        fast_call(leaf, None)


SOURCE = """
import tilewright as tw
FACTOR, TABLE = 2, (1, 2.0)
def helper(x, bias=0, *, gain=1): return x * FACTOR
def other(x): return x
def make(number):
    def kernel(y, *, act=abs):
        for i in tw.grid(4): y[i] = act(helper(number + sum(TABLE)))
    return kernel
"""


@pytest.mark.parametrize(
    "change",
    [
        lambda scope, function: scope.update(FACTOR=3),
        lambda scope, function: scope.update(FACTOR=2.0),
        lambda scope, function: scope.update(TABLE=(1, 3.0)),
        lambda scope, function: scope.update(helper=scope["other"]),
        lambda scope, function: setattr(scope["helper"], "__code__", scope["other"].__code__),
        lambda scope, function: setattr(scope["helper"], "__defaults__", (1,)),
        lambda scope, function: scope["helper"].__kwdefaults__.update(gain=2),
        lambda scope, function: setattr(function.__closure__[0], "cell_contents", 2),
        lambda scope, function: delattr(function.__closure__[0], "cell_contents"),
    ],
)
def test_a_fast_call_follows_what_its_function_reaches(change, tmp_path):
    (path := tmp_path / "kernel.py").write_text(SOURCE)
    exec(compile(SOURCE, path, "exec"), scope := {})
    function, y = scope["make"](1), torch.zeros(4)
    fast_call = fast_call_of(y, function=function, act=lambda v: v)
    assert not fast_call(y, act=lambda v: -v)
    fast_call = fast_call_of(y, function=function)
    assert fast_call(y)
    change(scope, function)
    assert not fast_call(y)


def test_a_lambda_made_afresh_keeps_a_call_warm_and_a_changed_list_does_not():
    def make():
        return lambda v: v * factors[0]

    def activate(y, *, act):
        for i in tw.grid(4):
            y[i] = act(y[i])

    factors, y = [1], torch.zeros(4)
    fast_call = fast_call_of(y, function=activate, act=make())
    assert fast_call(y, act=make())
    factors[0] = 2
    assert not fast_call(y, act=make())
