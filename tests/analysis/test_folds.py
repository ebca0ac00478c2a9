import pytest
import torch

import tilewright as tw
from tests.support.ir import meta, traced
from tilewright.analysis.folds import find_folds, find_grid_folds
from tilewright.ir.ops import Loop

STEPS = {
    "sum": (lambda acc, x: acc + x.sum(1), "add"),
    "two terms": (lambda acc, x: x.max(1) + (acc - x.sum(1)), "add"),
    "product": (lambda acc, x: acc * x.sum(1), "mul"),
    "maximum": (lambda acc, x: tw.maximum(x.max(1), acc), "max"),
    "subtracted from": (lambda acc, x: x.sum(1) - acc, None),
    "two functions": (lambda acc, x: tw.maximum(acc + x.sum(1), 0.5), None),
    "seen by its term": (lambda acc, x: acc + (x - acc[:, None]).sum(1), None),
    "doubled": (lambda acc, x: acc + acc, None),
    "replaced": (lambda acc, x: x.sum(1), None),
}


@pytest.mark.parametrize(("step", "function"), STEPS.values(), ids=STEPS)
def test_a_fold_is_one_function_of_terms_that_never_see_it(step, function):
    def kernel(x, y):
        for m in tw.grid(x.shape[0]):
            acc = tw.zeros(m)
            for k in tw.loop(x.shape[1]):
                acc = step(acc, x[m, k])
            y[m] = acc

    (fold,) = find_folds(traced(kernel, meta(8, 8, dtype=torch.float32), meta(8)).body.find(Loop)[0])
    assert (fold and fold.function) == function


def test_a_grid_folds_into_a_tensor_that_nothing_else_touches():
    def kernel(x, alone, moving, mixed):
        for m in tw.grid(x.shape[0]):
            alone.at[0].max(x[m].max())
            alone.at[1].max(x[m].min())
            moving.at[m].max(x[m])
            mixed.at[0].max(x[m].max())
            mixed.at[1].add(x[m].sum())

    body = traced(kernel, *(meta(8, dtype=torch.float32) for _ in range(4))).body
    assert [store.tensor.name for store in find_grid_folds(body)] == ["alone", "alone", "moving"]
