"""Kernels over rows that don't start and end on multiples of 16 bytes, with references in fp64."""

import math

import torch

import tilewright as tw
from tests.support import calls
from tests.support.calls import BF16, F32, Call, draw, expect
from tests.support.operands import as_view, is_untouched_around, poisoned


@tw.kernel
def cross_entropy(x, labels, loss, gradient):
    for m in tw.grid(x.shape[0]):
        top, total = tw.full(m, value=-math.inf), tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            new = tw.maximum(top, x[m, n].max(1))
            top, total = new, total * tw.exp(top - new) + tw.exp(x[m, n] - new[:, None]).sum(1)
        lse = top + tw.log(total)
        loss[m] = lse - x[m.index, labels[m]]
        for n in tw.loop(x.shape[1]):
            gradient[m, n] = tw.exp(x[m, n] - lse[:, None]) - tw.where(n.index[None, :] == labels[m][:, None], 1, 0)


def losses(m, n, kind=BF16, out=BF16, view="contiguous", out_view="contiguous"):
    (x,), (exact,) = draw(((m, n), kind, {"view": view}))
    labels = torch.tensor([0, n - 1, *range(m)][:m]) % n

    def check(x, labels, loss, gradient):
        expect(loss, torch.nn.functional.cross_entropy(exact, labels, reduction="none"), exact.abs().amax(1) + 9)
        expect(gradient, exact.softmax(1) - torch.nn.functional.one_hot(labels, n), torch.ones(()))

    return Call(cross_entropy, [x, labels, poisoned((m,)), poisoned((m, n), out, view=out_view)], check)


@tw.kernel
def scale_in_place(x, w, keep):
    for b, m, n in tw.grid(tw.each(x.shape[0]), *x.shape[1:]):
        x[b, m, n] = tw.where(keep[b, m, n] > 0, x[b, m, n] * w[n][None, :], n.index[None, :] % 64)


def scaled(m, n, kind=BF16, view="contiguous"):
    arguments, (x, w, keep) = draw(((2, m, n), kind, {"view": view}), ((n,), F32), ((2, m, n), torch.int8))
    wanted = torch.where(keep > 0, x * w, torch.arange(n) % 64)
    return Call(scale_in_place, arguments, lambda x, *_: expect(x, wanted))


@tw.kernel
def least(x, values, places):
    for m in tw.grid(x.shape[0]):
        values[m], places[m] = x[m, :].min(1), x[m, :].argmin(1)


def minima(m, n, kind=torch.uint8):
    """Nothing is zero, which is what a load gives outside its row. The least lie at the rows' ends."""
    x = torch.randint(9, 99, (m, n), generator=torch.Generator().manual_seed(n))
    x[0::3, 0], x[1::3, -1] = 3, 4

    def check(_, values, places):
        assert (values.tolist(), places.tolist()) == (x.amin(1).tolist(), x.argmin(1).tolist())
        assert is_untouched_around(values)

    return Call(least, [as_view(x.to(kind), "misaligned"), *(poisoned((m,), torch.int32) for _ in range(2))], check)


@tw.kernel
def add(x, y, z):
    for i in tw.grid(z.shape[0]):
        z[i] = x[i] + y[i]


def added(n, view="contiguous"):
    arguments, (x, y) = draw(((n,), BF16), ((n,), F32))
    return Call(add, [*arguments, poisoned((n,), BF16, view=view)], lambda _, __, z: expect(z, x + y))


CALLS = {
    "two passes": lambda: losses(9, 2311),
    "wider results, of another stride": lambda: losses(5, 1027, BF16, F32, "misaligned"),
    "padded results": lambda: losses(3, 1027, F32, BF16, out_view="padded"),
    "padded inputs": lambda: losses(3, 1027, view="padded"),
    "in place": lambda: scaled(3, 4095),
    "in place, and padded": lambda: scaled(3, 77, view="padded"),
    "a whole axis of bytes": lambda: minima(17, 1101),
    "a whole axis with no room": lambda: minima(3, 2047, BF16),
    "a norm": lambda: calls.rms_norm(4, 1203),
    "a vector": lambda: added(4099),
    "a misaligned vector": lambda: added(4099, "misaligned"),
}
