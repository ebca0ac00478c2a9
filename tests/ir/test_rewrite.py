import random
from collections import Counter

import pytest

from tilewright.core.dtypes import F32
from tilewright.ir.ops import Map
from tilewright.ir.printer import print_block
from tilewright.ir.rewrite import Rewriter, clone
from tilewright.ir.verifier import verify


def test_a_clone_prints_alike_and_shares_no_value_or_axis(body):
    other = clone(body)
    assert print_block(other) == print_block(body)
    assert not set(other.definitions()) & set(body.definitions())
    assert not {x for op in other.walk() for x in op.named_axes} & {x for op in body.walk() for x in op.named_axes}


@pytest.mark.parametrize("seed", range(8))
def test_the_rewriter_keeps_its_uses_true_through_any_edits(body, seed):
    rng, edit = random.Random(seed), Rewriter(body)
    for _ in range(30):
        op = rng.choice([op for op in body.find(Map) if op.result.dtype == F32])
        if rng.random() < 0.5:
            with edit.replacing(op) as build:
                build.map("neg", build.map("neg", build.map(op.function, *op.operands)))
        else:
            with edit.before(op) as build:
                twin = build.map(op.function, *op.operands)
            edit.replace_uses(op.result, twin)
            edit.erase(op)
    verify(body, "after the edits")
    fresh = Rewriter(body)
    assert fresh.parents == edit.parents and fresh.definitions.items() <= edit.definitions.items()
    assert all(Counter(fresh.users[x]) == Counter(edit.users[x]) for x in {*fresh.users, *edit.users})
