"""Where stochastic rounding stays one operation. tests/support/casts.py has the calls that check its bytes."""

import pytest
import torch

import tilewright as tw
from tests.support import kernels
from tests.support.casts import SEED
from tests.support.quantizing import destination


@pytest.mark.parametrize(
    ("arch", "form", "seed", "is_fused"),
    [
        ("sm_90a", tw.NVFP4, SEED, True),
        ("sm_100a", tw.MXFP4, SEED, True),
        ("sm_90a", tw.NVFP4, None, False),
        ("sm_90a", tw.MXFP8, SEED, False),
        ("gfx950", tw.MXFP4, SEED, False),
    ],
)
def test_it_needs_fp4_a_seed_and_the_instruction(arch, form, seed, is_fused):
    source = kernels.copy.source(arch, torch.empty(64, 128), destination((64, 128), form, seed=seed))
    assert ("dither_e2m1" in source) == is_fused
