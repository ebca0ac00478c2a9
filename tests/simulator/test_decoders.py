"""Each target's decoders and dot products, against the formats' definitions."""

import pytest
import torch

from tests.simulator.programs import (
    THREAD,
    TORCH_TYPES,
    X,
    Y,
    Z,
    fault,
    launch,
    op,
    registers,
    run,
    values_of,
)
from tilewright.core.dtypes import BF16, BOOL, E2M1, E4M3, E8M0, F16, I32
from tilewright.simulator import Kind
from tilewright.targets import TARGETS
from tilewright.targets.model import HALF_A_WORD_APART

WORD = {"nbytes": 4, "type": I32}


def decode(target, element, scale, dtype, spread=True):
    """A random word of codes under each of the 256 scales."""
    (r, declare), count = registers(6), 16 // element.bits
    body = [
        declare,
        op("load_global", X + 4 * THREAD, True, out=r[4], **WORD),
        op("spread_scale", THREAD + 0x7700, out=r[5], scale=scale, dtype=dtype),
        op("decode", r[4], r[5] if spread else 0x38, out=r.span(0, count), element=element, dtype=dtype, scale=scale),
        op("store_global", Y + 4 * count * THREAD, r.span(0, count), True, nbytes=4 * count, type=I32),
    ]
    x, y = torch.randint(0, 256, (256, 4), dtype=torch.uint8), torch.empty(256, 2 * count, dtype=TORCH_TYPES[dtype])
    run(launch(body, warps=256 // target.lanes, lanes=target.lanes), arch=target.name, x=x, y=y)
    return values_of(x, element) * values_of(torch.arange(256).byte()[:, None], scale), y


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_decoder_takes_every_scale(target):
    for decoder in (x for x in target.decoders if x.element.is_float and x.scale != BOOL):
        exact, found = decode(target, decoder.element, decoder.scale, decoder.dtype)
        order = [0, 4, 1, 5, 2, 6, 3, 7] if decoder.order == HALF_A_WORD_APART else slice(None)
        torch.testing.assert_close(
            found, (exact * decoder.gain)[:, order].to(found.dtype), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize(("element", "dtype", "spread"), [(E2M1, F16, True), (E4M3, BF16, True), (E2M1, BF16, False)])
def test_a_decoder_that_the_chip_lacks(element, dtype, spread):
    with fault(Kind.MALFORMED):
        decode(TARGETS["gfx942"], element, E8M0, dtype, spread)


def dot(arch, total, z):
    (r, declare), form = registers(7), {"element": E2M1, "total": total}
    body = [
        declare,
        *(op("load_global", pointer + 4 * THREAD, True, out=r[4 + i], **WORD) for i, pointer in enumerate((X, Y, Z))),
        op("spread_codes", r[5], out=r.span(0, 4), **form),
        op("dot_codes", r[6], r[4], r.span(0, 4), out=r[6], **form),
        op("store_global", Z + 4 * THREAD, r[6], True, **WORD),
    ]
    x, y = torch.randint(0, 256, (2, 32, 4), dtype=torch.uint8)
    run(launch(body), arch=arch, x=x, y=y, z=z)
    return values_of(x, E2M1) * values_of(y, E2M1)


def test_codes_are_summed_as_integers():
    z = torch.full((32,), 2**30 + 1, dtype=torch.int32)
    products = dot("sm_90a", I32, z)
    assert torch.equal(z, (4 * products.sum(1)).int() + 2**30 + 1)


def test_codes_are_summed_in_two_halves_that_round_at_each_step():
    z = torch.tensor([2048.0, 0.25]).half().repeat(32, 1)
    expected = z.clone()
    for pair in dot("sm_100a", F16, z).split(2, 1):
        expected = (expected + pair).half()
    assert torch.equal(z, expected)
    with fault(Kind.MALFORMED, "no dot product"):
        dot("sm_90a", F16, z)
