"""An exported file runs a call only on a variant that is valid for it, and otherwise says why."""

import functools
import struct

import pytest
import torch

import tilewright as tw
from tests.export.running import calls_of, exported, simulated
from tests.support.operands import assert_close, is_untouched_around, operand, poisoned
from tilewright.export import ExportError, rules


@tw.kernel
def axpy(x, y, out, alpha: float, shift, *, negate=False):
    for m, n in tw.grid(*out.shape):
        total = x[m, n] * alpha + y[m, n] + shift
        out[m, n] = -total if negate else total


axpy.schedule("sm_90a", m=4, n=64, when=lambda x, *rest, **constants: x.shape[0] < 100)
axpy.schedule("sm_90a", m=16, n=64, when=lambda x, *rest, **constants: x.shape[0] >= 100)


def adapter(data):
    *arguments, negate = data
    axpy(*arguments, negate=negate)


def plain(m=8, n=64, **changes):
    data = {"x": torch.randn(m, n), "y": torch.randn(m, n), "out": poisoned((m, n)), "alpha": 0.5, "shift": 3}
    return list({**data, "negate": False, **changes}.values())


@functools.cache
def axpy_file():
    return exported(adapter, "sm_90a", plain(), plain(m=400))


def run(module, data):
    x, y, out, alpha, shift, _ = data
    want = x.double() * alpha + y + shift
    module.custom_kernel(data)
    assert_close(out, want, x.abs() * abs(alpha) + y.abs() + abs(shift))
    assert is_untouched_around(out)
    return module.ran[-1]


def test_the_nearest_valid_variant_runs():
    module = simulated(axpy_file())
    small, large, aligned, any_extents, any_strides = axpy_file().linked.entries
    assert (small.module.schedule.tiles["m"], large.module.schedule.tiles["m"]) == (4, 16)
    assert run(module, plain(m=11)) is small
    assert run(module, plain(m=130)) is large
    assert run(module, plain(m=1, n=128, alpha=-2, shift=-7)) is small
    assert run(module, plain(n=36)) is aligned
    assert run(module, plain(n=63)) is any_extents
    assert run(module, plain(x=torch.randn(8 * 64 + 1)[1:].view(8, 64))) is any_extents
    assert run(module, plain(x=torch.randn(8, 65)[:, :64])) is any_extents
    assert run(module, plain(y=torch.randn(64).expand(8, 64))) is any_extents
    assert run(module, plain(x=torch.randn(64, 8).T)) is any_strides
    assert run(module, plain(out=poisoned((8, 64), view="transposed"))) is any_strides
    assert run(module, plain(m=11)) is small


def test_a_call_without_work_launches_nothing():
    module = simulated(axpy_file())
    module.custom_kernel(plain(m=0))
    assert not module.ran


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(8, 64, dtype=torch.int32)}, "other types than .*torch.int32"),
        ({"x": torch.zeros(1, 8, 64)}, "other types than .*3-d"),
        ({"negate": True}, "other types"),
        ({"negate": 0}, "other types"),
        ({"shift": 0.5}, "other types"),
        ({"shift": 2**31}, "needs over 32 bits"),
        ({"y": torch.zeros(7, 64)}, r"y.shape\[0\] is 7, but m runs over out.shape\[0\], which is 8"),
        ({"out": torch.zeros(64).expand(8, 64)}, r"out has strides \(0, 1\)"),
        ({"x": torch.zeros(8, 64, device="meta")}, "on one device"),
        ({"x": torch._neg_view(torch.zeros(8, 64))}, "negated"),
    ],
)
def test_a_call_that_no_variant_suits_is_refused(changes, message):
    module = simulated(axpy_file())
    run(module, plain())
    with pytest.raises(module.Unfit, match=message):
        module.custom_kernel(plain(**changes))
    assert len(module.ran) == 1


def test_memory_may_be_shared_only_as_in_a_listed_case():
    module, room = simulated(axpy_file()), torch.randn(16, 64)
    run(module, plain(x=room[:8], y=room[4:12]))
    module.custom_kernel(plain(x=room[:8], out=room[8:]))
    for x, out in (room[:8], room[7:15]), (room[7:15], room[:8]):
        with pytest.raises(module.Unfit, match="writes to memory that another of its arguments shares"):
            module.custom_kernel(plain(x=x, out=out))

    in_place = plain(x=room[:8], out=room[:8])
    module, want = simulated(exported(adapter, "sm_90a", plain(), in_place)), room[:8] * 0.5 + in_place[1] + 3
    module.custom_kernel(in_place)
    torch.testing.assert_close(room[:8], want)


def test_cpu_tensors_never_reach_a_launch():
    namespace = {"load": None, "__name__": __name__}
    exec(axpy_file().host_text, namespace)
    with pytest.raises(ValueError, match="on cpu, but this file's kernels run only on a GPU"):
        namespace["custom_kernel"](plain())


@tw.kernel
def row_sums(q, out):
    for m in tw.grid(q.shape[0]):
        out[m] = q[m, :].sum(1)


def scaled_adapter(data):
    codes, scales, factor, out = data
    row_sums(tw.Scaled(codes, scales, tw.NVFP4, global_scale=factor), out)


def test_scaled_tensors_and_whole_axes_are_checked():
    def data(rows, columns, factor):
        q, values = operand((rows, columns), tw.NVFP4)
        return (q.data, q.scales, factor, poisoned((rows,))), values * float(factor)

    module = simulated(exported(scaled_adapter, "gfx950", data(8, 64, 1.0)[0], data(8, 64, torch.ones(1))[0]))
    for factor in 0.25, 3, torch.tensor(2.0):
        given, values = data(5, 64, factor)
        module.custom_kernel(given)
        assert_close(given[-1], values.sum(1), values.abs().sum(1))

    codes, scales, factor, out = given
    for bad, message in [
        (data(5, 128, 1.0)[0], r"q.shape\[1\] is 128, not 64"),
        ((codes, scales[:4], factor, out), "need \\(5, 4\\) scales"),
        ((codes, scales.view(torch.float8_e5m2), factor, out), "q.scales is torch.float8_e5m2"),
        ((codes, scales, torch.ones(2), out), "one element"),
        ((codes, scales, factor.double(), out), "q.global_scale is torch.float64"),
        ((codes, scales, None, out), "other types"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.custom_kernel(bad)


@tw.kernel
def matmul(a, b, c):
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


matmul.schedule("sm_90a", prepass=("a",))


def test_a_workspace_is_as_large_as_the_build_says():
    def product(data):
        matmul(*data)

    data = operand((24, 256), tw.NVFP4)[0], operand((64, 256), tw.NVFP4)[0], poisoned((24, 64))
    submission, started, sizes = exported(product, "sm_90a", data), [], {}
    module = submission.rehearse(lambda entry, words: started.append(words), 132)
    module.addresses_of = lambda tensors: [sizes.update({x.data_ptr(): x.nbytes}) or x.data_ptr() for x in tensors]
    module.custom_kernel(data)
    entry = submission.linked.entries[0]
    (workspace,), words = entry.module.workspaces, struct.unpack_from(f"{len(entry.passed)}q", *started)
    assert sizes[words[entry.passed.index(workspace.pointer)]] == 24 * 256 * 2
    assert len(calls_of(product, data)) == len(started)


def test_general_variants_give_way_to_the_limit_on_size(monkeypatch):
    whole = axpy_file()
    monkeypatch.setattr(rules, "MOST_BYTES", len(whole.text) - 1)
    smaller = exported(adapter, "sm_90a", plain(), plain(m=400))
    assert len(smaller.variants) == len(whole.variants) - 1 and "left out" in smaller.notes[0]
    monkeypatch.setattr(rules, "MOST_BYTES", 1000)
    with pytest.raises(ExportError, match="1,000 are allowed"):
        exported(adapter, "sm_90a", plain())
