"""Calls in which one access can't be wide: it has an odd offset or address, or it merges."""

import torch
from torch.nn import functional

import tilewright as tw
from tests.support.calls import BF16, F32, Call, draw, expect
from tests.support.operands import as_view, poisoned


@tw.kernel
def read_shifted(x, z, y, shift: int, *, fixed=None):
    for m, n in tw.grid(*y.shape):
        y[m, n] = x[m, n.offset(shift if fixed is None else fixed)] + z[m, n]


@tw.kernel
def write_shifted(x, z, y, *, shift):
    for m, n in tw.grid(*x.shape):
        y[m, n.offset(shift)] = x[m, n] + z[m, n]


@tw.kernel
def merge(x, z, y):
    for m, n in tw.grid(*x.shape):
        y.at[m, n].add(x[m, n] + z[m, n])


def read(m, n, shift, kind=BF16, *, is_fixed=False, view="contiguous", more=0):
    """x is `more` columns longer than the others."""
    inputs, (x, z) = draw(((m, n + more), kind, {"view": view}), ((m, n), BF16))
    margin = 2 * n + abs(more)
    moved = functional.pad(x, (margin, 2 * margin))[:, margin + max(-margin, min(shift, margin)) :][:, :n]

    def check(_, __, y, ___):
        expect(y, moved + z, moved.abs() + z.abs())

    return Call(read_shifted, [*inputs, poisoned((m, n), BF16), shift], check, {"fixed": shift} if is_fixed else {})


def write(m, n, shift, view="contiguous"):
    inputs, (x, z) = draw(*[((m, n), BF16)] * 2)

    def check(_, __, y):
        expect(y[:, shift:], (x + z)[:, : n - shift], (x.abs() + z.abs())[:, : n - shift])

    return Call(write_shifted, [*inputs, poisoned((m, n), BF16, view=view)], check, {"shift": shift})


def merged(m, n, view="misaligned"):
    inputs, (x, z) = draw(*[((m, n), BF16)] * 2)
    ones = as_view(torch.ones(m, n, dtype=F32), view)
    return Call(merge, [*inputs, ones], lambda _, __, y: expect(y, x + z + 1, x.abs() + z.abs() + 1))
