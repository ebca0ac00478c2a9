"""Proof that the fuzzer can fail, and that its kernels depend on their tile sizes only where it says so."""

import contextlib
import math
import re

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.fuzz.arguments import Random, View, make_arguments, move
from tests.fuzz.cases import Case
from tests.fuzz.draw.dtypes import NAMED_FORMATS, name_of
from tests.fuzz.kinds import HIDING, covering_seeds, drafts, mutation_examples
from tests.fuzz.oracle import Expectation
from tests.fuzz.oracle.bits import uniform
from tests.fuzz.oracle.bounds import between, exactly
from tests.fuzz.oracle.quantize import round_trip
from tests.fuzz.oracle.tiles import Tile, Undecided
from tests.idioms import calls
from tests.support import integer_calls, quantizing
from tests.support.devices import bits
from tests.support.operands import INTEGER_CODES, operand, poisoned
from tilewright.core.formats import PLAIN


def is_compatible(one, other):
    """Whether some result would satisfy both expectations."""
    pairs = [(memory.contents, other.memories[name].contents) for name, memory in one.memories.items()]
    return all(
        ((np.maximum(a.low, b.low) <= np.minimum(a.high, b.high)) | (a.special & b.special > 0)).all() for a, b in pairs
    )


def test_drawn_kernels_store_something_and_do_not_depend_on_their_tile_sizes():
    for case in map(Case, covering_seeds()):
        if not case.draft.must_be_refused:
            assert case.expected.outputs or case.draft.kinds & HIDING, str(case)
            tile = math.lcm(32 if case.draft.is_small else 128, *case.draft.runs.values())
            assert is_compatible(case.expected, case.expect(case.draft.text, tile)), str(case)


@pytest.mark.parametrize("name", mutation_examples())
def test_a_mutant_depends_on_its_tile_size(name):
    """Not on all data: what follows the mutation may hide it."""

    def shows(case, text):
        with contextlib.suppress(Undecided):
            return not is_compatible(case.expect(text), case.expect(text, tile=16))

    assert any(shows(Case(seed), text) for seed, text in mutation_examples()[name])


def test_every_mutation_has_examples():
    assert {name for draft in drafts() for name, *_ in draft.mutations} == set(mutation_examples())


def test_every_argument_is_used():
    """Or a kind might be noted that no kernel has."""
    for draft in drafts():
        assert set(draft.arguments) <= set(re.findall(r"\w+", draft.text.partition("\n")[2])), draft.text


def test_few_calls_may_be_refused():
    assert sum(draft.must_be_refused for draft in drafts()) <= 0.05 * len(drafts())
    assert sum(bool(draft.refusals) for draft in drafts()) <= 0.15 * len(drafts())


def test_the_tolerance_is_narrow():
    shares = []
    for case in map(Case, range(60)):
        for memory in () if case.draft.must_be_refused else case.expected.outputs.values():
            stored = memory.contents.map(lambda part: part[memory.written & memory.contents.may_be_finite])  # noqa: B023
            if stored.size.any():
                shares.append((stored.high * 1.0 - stored.low).mean() / stored.size.mean())
    assert np.median(shares) < 2e-3
    assert np.quantile(shares, 0.9) < 2e-2


def expect_a_copy_of_all_but_a_row(arguments):
    def define(tw):
        def copy(x, y):
            for m, n in tw.grid(x.shape[0] - 1, x.shape[1]):
                y[m, n] = x[m, n]

        return copy

    return Expectation(define, arguments)


@pytest.mark.parametrize("dtype", PLAIN, ids=name_of)
@pytest.mark.parametrize("fault", ["wrong", "unwritten", "too far", "gap", "input"])
def test_one_bad_element_is_found(dtype, fault):
    x, y = torch.arange(35.0).reshape(5, 7) / 8 + 1, poisoned((5, 7), dtype, view="strided")
    expected = expect_a_copy_of_all_but_a_row(arguments := {"x": x, "y": y})
    y[:4] = x[:4].to(dtype)
    expected.check(arguments)
    if fault == "wrong":
        bits(y)[2, 3] += 1
    elif fault == "unwritten":
        bits(y)[2, 3] = -1
    elif fault == "too far":
        bits(y)[4, 0] = 0
    elif fault == "gap":
        bits(y).as_strided((1,), (1,), y.storage_offset() + 1).zero_()
    else:
        x[0, 0] = 0
    with pytest.raises(AssertionError, match="1 of 35 are wrong" if fault in ("wrong", "unwritten") else "^1 elements"):
        expected.check(arguments)


@pytest.mark.parametrize("part", ["data", "scales"])
@pytest.mark.parametrize("row", [0, 4])
def test_one_bad_byte_of_a_scaled_tensor_is_found(part, row):
    x, y = operand((5, 64), torch.float32)[0], operand((5, 64), tw.MXFP8, seed=1)[0]
    expected = expect_a_copy_of_all_but_a_row(arguments := {"x": x, "y": y})
    for own, right in zip((y.data, y.scales), quantizing.quantize(x[:4], tw.MXFP8)):
        bits(own)[:4] = torch.from_numpy(right.view(np.uint8))
    expected.check(arguments)
    bits(getattr(y, part))[row, 1] ^= 1
    with pytest.raises(AssertionError, match="no store reaches" if row == 4 else "are wrong"):
        expected.check(arguments)


@pytest.mark.parametrize("form", [x for x in NAMED_FORMATS.values() if x.element in INTEGER_CODES], ids=name_of)
@pytest.mark.parametrize("zeros", ["each", 3])
def test_bounds_on_integer_codes_hold_the_references_values_and_little_else(form, zeros):
    x, zero = operand((130, 256), torch.float32)[0], 0 if zeros == "each" else zeros
    is_asymmetric = zeros == "each" and not INTEGER_CODES[form.element][0]
    codes, scales, points = integer_calls.quantized(x, form, None if is_asymmetric else zero)
    wanted = ((codes.unflatten(1, (-1, form.block[1])) - points[..., None]) * scales.float()[..., None]).flatten(1)
    bounds = round_trip(exactly(x.numpy()), form, zeros=zeros)
    assert bounds.holds(wanted.numpy()).all()
    assert (bounds.high - bounds.low).mean() < 1e-4


@pytest.mark.parametrize("form", [x for x in NAMED_FORMATS.values() if x.element not in INTEGER_CODES], ids=name_of)
@pytest.mark.parametrize("options", [{}, {"global_scale": 0.3}])
def test_quantized_bounds_hold_the_references_values_and_little_else(form, options):
    x = operand((130, 150), torch.float32)[0]
    bounds = round_trip(exactly(x.numpy()), form, **options)
    assert bounds.holds(quantizing.round_trip(x, form, **options).numpy()).all()
    assert (bounds.high - bounds.low).mean() < 1e-4


@pytest.mark.parametrize(
    ("form", "value", "spoiled"),
    [(tw.MXFP4, math.nan, range(32)), (tw.MXFP8, -math.inf, range(32)), (tw.MXFP8, math.nan, [5])],
)
def test_a_finite_number_is_wrong_where_none_went_in(form, value, spoiled):
    x, y = operand((3, 64), torch.float32)[0], operand((3, 64), form)[0]
    x[0, 5] = value
    stored = expect_a_copy_of_all_but_a_row({"x": x, "y": y}).memories["y"].contents
    assert np.argwhere(~stored.may_be_finite).tolist() == [[0, n] for n in spoiled]


def tile_of(tensor):
    return Tile(exactly(tensor.numpy()), tensor.dtype)


def is_exactly(tile, tensor):
    return all(map(np.array_equal, tile.bounds, exactly(tensor.numpy())))


@pytest.mark.parametrize("is_descending", [False, True])
def test_the_oracle_sorts_as_torch_does(is_descending):
    pool = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5])
    x = pool[torch.randint(len(pool), (9, 20), generator=torch.Generator().manual_seed(0))]
    for found, wanted in zip(tile_of(x).sort(1, is_descending), x.sort(dim=1, descending=is_descending, stable=True)):
        assert is_exactly(found, wanted)


def test_the_oracles_sort_puts_a_missing_element_last():
    x = Tile(exactly(np.array([2, 0, 3, 1])), torch.int32, inside=np.array([True, False, True, True]))
    for found, wanted in zip(x.sort(0), ([1, 2, 3], [3, 0, 2])):
        assert found.numbers[:3].tolist() == wanted and found.inside.tolist() == [True, True, True, False]


def test_a_sort_of_bounds_holds_the_sort_of_any_numbers_within_them():
    low, shares = np.random.default_rng(0).normal(size=(2, 9, 20))
    found = Tile(between(low, low + 0.25), torch.float32).sort(1)
    numbers = low + shares % 0.25
    assert found.values.bounds.holds(np.sort(numbers)).all()
    assert found.indices.bounds.holds(np.argsort(numbers)).all()
    assert (found.values.bounds.high - found.values.bounds.low).max() < 0.26


def test_the_oracles_random_numbers_are_those_of_the_definition():
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63, (5, 20))
    for count in range(2, 6):
        assert uniform(*numbers[:count]).tolist() == [calls.uniform(*own) for own in numbers[:count].T.tolist()]


def test_the_oracle_gives_each_row_its_own_bounds():
    def define(tw):
        def lower_running_sums(x, y):
            for m in tw.grid(x.shape[0]):
                for k in tw.loop(x.shape[1], start=1, stop=m.index + 1):
                    y[m, k] = x[m, k].cumsum(1)

        return lower_running_sums

    x, y = torch.arange(35).reshape(5, 7), torch.zeros(5, 7, dtype=torch.int64)
    expected = Expectation(define, {"x": x, "y": y}, tile=2, rows=-1)
    y[:, 1:] = x[:, 1:].cumsum(1).tril(-1)
    expected.check({"x": x, "y": y})
    y[2, 3] = 1
    with pytest.raises(AssertionError, match="no store reaches"):
        expected.check({"x": x, "y": y})


def test_moved_arguments_overlap_as_they_did():
    buffer = Random((4, 6), torch.int64, seed=0, view="padded")
    records = {"x": View(buffer, np.s_[:, :4]), "y": View(buffer, np.s_[:, 2:], is_transposed=True)}
    moved = move(arguments := make_arguments(records), "cpu")
    moved["y"].zero_()
    assert torch.equal(moved["x"][:, :2], arguments["x"][:, :2])
    assert not moved["x"][:, 2:].any()
    assert arguments["x"].all()
