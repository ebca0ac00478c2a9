"""The arithmetic of stores to a tw.Scaled, in the interpreter: published examples, a NumPy reference, and torchao."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

import tilewright as tw
from tests.language.tracing import run, traced
from tests.support import casts, kernels, quantizing
from tests.support.casts import BY_128, E4M3, E5M2, FNUZ, SEED, quantized
from tests.support.operands import poisoned
from tests.support.quantizing import FP4, assert_quantized, assert_same_bytes, destination, unpack, wild
from tilewright.core.formats import FP8
from tilewright.interpret import interpret

RULES = ("up", "floor", "even")
CASES = casts.cases()


def hexadecimal(tensor):
    return bytes(tensor.view(torch.uint8).flatten().tolist()).hex(" ").upper()


def blocks(form, *starts):
    """One row of blocks that are zero but for their first elements."""
    return torch.tensor([[x for start in starts for x in (*start, *[0.0] * (form.block[1] - len(start)))]])


@pytest.mark.parametrize(
    ("elements", "element", "rule", "scale", "codes"),
    [
        ((1, -0.5, 0.3125, 0.001), E4M3, "up", "77", "78 F0 6A 28"),
        ((1, -0.5, 0.3125, 0.001), FNUZ, "up", "78", "78 F0 6A 28"),
        ((1, -0.5, 0.3125, 0.001), E5M2, "up", "70", "78 F4 71 50"),
        ((448, 1, -3, 0.0625), E4M3, "up", "7F", "7E 38 C4 18"),
        ((448, 1, -3, 0.0625), E4M3, "floor", "7F", "7E 38 C4 18"),
        ((480, 1, -3, 0.0625), E4M3, "up", "80", "77 30 BC 10"),
        ((480, 1, -3, 0.0625), E4M3, "floor", "7F", "7E 38 C4 18"),
        ((math.inf, 1, -3, 0), E4M3, "up", "FF", "7E 00 80 00"),
        ((0, -0.0), E4M3, "up", "00", "00 80"),
        *(((6, 1, -2.5, 0.25), FP4, rule, "7F", "27 0C") for rule in RULES),
        *(((6.5, 1, -2.5, 0.25), FP4, rule, "7F", "27 0C") for rule in ("floor", "even")),
        ((6.5, 1, -2.5, 0.25), FP4, "up", "80", "15 0A"),
        ((7, 1, -2.5, 0.25), FP4, "floor", "7F", "27 0C"),
        *(((7, 1, -2.5, 0.25), FP4, rule, "80", "16 0A") for rule in ("even", "up")),
        *(((1, -0.3125, 0.625, -0.03125), FP4, rule, "7D", "A6 84") for rule in RULES),
        ((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6), FP4, "up", "7F", "20 42 64 76"),
    ],
)
def test_mx_examples(elements, element, rule, scale, codes):
    form = tw.MXFP8.replace(element=element, rule=rule)
    y = quantized(x := blocks(form, elements), form)
    assert (hexadecimal(y.scales), hexadecimal(y.data).rstrip(" 0")) == (scale, codes.rstrip(" 0"))
    assert_quantized(y, x)


@pytest.mark.parametrize(
    ("scale", "scales", "second"),
    [
        (E4M3, "7E 61 00 00", [0.96428573, 0.48214287, -0.32142857, 0.08035714]),
        (FNUZ, "7F 62 00 00", [1, 0.5, -0.33333334, 0.083333336]),
    ],
)
def test_the_nvfp4_example(scale, scales, second):
    form = tw.NVFP4.replace(scale=scale)
    x = blocks(form, (12, -6, 1, 3.5), (1, 0.5, -0.3125, 0.0625), (), (2**-20, -(2**-21)))
    y = quantized(x, form, amax=12.0)
    assert hexadecimal(y.scales) == scales
    assert hexadecimal(y.data.view(torch.uint8).view(4, 8)[:, :2]) == "D7 41 57 1C 00 00 F7 00"
    assert_quantized(y, x)
    kernels.copy(y, back := poisoned(x.shape))
    assert torch.equal(back[0, 16:20], torch.tensor(second))


def test_the_hadamard_example():
    signs = [-1 if 0xD7E8 >> i & 1 else 1 for i in range(16)]
    h = torch.tensor([[signs[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)])
    y = destination((1, 16), tw.NVFP4, amax=torch.tensor([17.5]))
    kernels.hadamard_columns(torch.arange(1, 17, dtype=torch.bfloat16)[:, None], h.bfloat16(), y)
    assert (hexadecimal(y.scales), hexadecimal(y.data)) == ("7E", "DF 85 85 5F 75 11 A1 F6")


@pytest.mark.parametrize(("element", "codes", "scale"), [(E4M3, "7E F1 57 00", 448 / 3), (FNUZ, "7F F2 58 00", 80)])
def test_the_current_scaling_example(element, codes, scale):
    y = quantized(torch.tensor([[3, -1, 0.1, 0]]), BY_128.replace(element=element))
    assert (hexadecimal(y.data), y.scales.item()) == (codes, np.float32(1) / np.float32(scale))


@pytest.mark.parametrize("name", CASES)
def test_a_call_gives_the_references_bytes(name):
    call = CASES[name]()
    run(call.kernel, *call.arguments, **call.constants)
    call.check(*call.arguments)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("element", [*FP8, FP4])
def test_every_exponent_and_its_boundaries(element, rule):
    """A block's amax lies on, and a bit either side of, each significand at which some rule steps."""
    steps = torch.tensor([0, 1 << 22, 3 << 21, 7 << 20, 15 << 19])
    tops = ((torch.arange(256) << 23)[:, None, None] + steps[:, None] + torch.arange(-2, 3)).clamp(0, 255 << 23)
    x = tops.int().view(torch.float32).reshape(-1, 1) * torch.tensor([1, -0.3, 2**-9, 0.77])
    assert_quantized(quantized(x, tw.MXFP8.replace(element=element, rule=rule)), x)


@pytest.mark.parametrize("amax", [0.0, 1e-45, 1e-37, 0.3, 3e38, math.inf, math.nan])
def test_any_amax(amax):
    x = wild((64, 192), seed=3)
    assert_quantized(quantized(x, tw.NVFP4, amax=amax), x)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.data())
def test_any_format_shape_and_layout(data):
    def choose(*choices):
        return data.draw(st.sampled_from(choices))

    scale, rows = choose(*[tw.MXFP8.scale] * 3, *FP8, torch.float32, torch.float16, torch.bfloat16), choose(1, 1, 3, 16)
    form = tw.Format(choose(FP4, FP4, *FP8), scale, (rows, choose(2, 6, 16, 32, 128)))
    form = form.replace(rule=choose(*RULES) if scale == tw.MXFP8.scale else "up")
    form = form.replace(amax_rows=choose(1, 1, 16) if rows == 1 else 1)
    options = {"axis": choose(-1, -2), "seed": choose(None, None, SEED), "data_layout": choose("row-major", "16x16")}
    options |= choose({}, {"padded": True}, *[{"layout": x} for x in ("128x4", "32x8") if scale.itemsize == rows == 1])
    options |= choose({}, {"global_scale": choose(0.3, -(2.0**70))}, *[{"amax": torch.tensor(7.0)}] * (scale in FP8))
    step = 32 if options["data_layout"] == "16x16" else 2 if form.element == FP4 else 1
    shape = (2, *(data.draw(st.integers(1, 160 // step)) * step for _ in range(2)))
    x = choose(wild, casts.moderate)(shape, choose(torch.float32, torch.bfloat16, torch.float16), seed=choose(0, 1, 2))
    run(copy_batches, x, y := destination(shape, form, **options))
    assert_quantized(y, x)
    copy_batches(y, back := poisoned(shape))
    casts.same(back, quantizing.values(y))


@tw.kernel
def copy_batches(x, y):
    for batch, m in tw.grid(tw.each(x.shape[0]), x.shape[1]):
        y[batch, m, :] = x[batch, m, :]


@pytest.mark.parametrize(
    ("element", "rule"),
    [(E4M3, "up"), (E5M2, "up"), (FP4, "up"), (E4M3, "floor"), (FP4, "floor"), (FP4, "even"), (E4M3, "even")],
)
def test_torchao_agrees(element, rule):
    """Away from NaN, infinity and the least scale, where it departs from Transformer Engine."""
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(200, 256, generator=generator) * torch.exp2(torch.arange(-100, 100))[:, None]).bfloat16()
    scales, codes = to_mx(x, element, 32, ScaleCalculationMode["RCEIL" if rule == "up" else rule.upper()])
    y = quantized(x, tw.MXFP8.replace(element=element, rule=rule))
    assert (hexadecimal(y.scales), hexadecimal(y.data)) == (hexadecimal(scales), hexadecimal(codes))


def test_the_references_philox_gives_the_published_words():
    """Random123's known answers."""
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert quantizing.philox(counter, key).tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]
    assert quantizing.philox((0, 0, 0, 0), (0, 0)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("element", [FP4, E4M3, E5M2])
def test_stochastic_results_are_neighbours_and_unbiased(element):
    form, rows = tw.MXFP8.replace(element=element), 16384
    grid = np.unique(
        np.arange(256 if element != FP4 else 16, dtype=np.uint8).view(quantizing.TYPES[element]).astype("f")
    )
    grid = grid[np.isfinite(grid)]
    wanted = np.interp(np.linspace(0, len(grid) - 1, 32), np.arange(len(grid)), grid).astype("f")
    wanted[15:18] = np.array([-0.3, 0, 0.9]) * grid[grid > 0][0]
    found = quantizing.values(quantized(torch.from_numpy(wanted).expand(rows, -1), form, seed=SEED)).double().numpy()
    below, above = grid[np.searchsorted(grid, wanted, "right") - 1], grid[np.searchsorted(grid, wanted)]
    assert ((found == below) | (found == above)).all()
    assert (np.abs(found.mean(0) - wanted) <= (above - below) * (1 / 256 + 4 * 0.5 / math.sqrt(rows))).all()


def test_stochastic_bytes_follow_the_seed_and_not_the_tiles():
    x = casts.moderate((70, 160))

    def codes(seed, tile_size):
        y = destination(x.shape, tw.NVFP4, seed=torch.tensor([seed]))
        interpret(*traced(kernels.copy, x, y), tile_size=tile_size)
        return unpack(y)[0]

    assert_same_bytes(codes(1, 16), codes(1, 48))
    assert_same_bytes(codes(1, 16), codes(1, 256))
    assert all((codes(1, 64) != codes(other, 64)).any() for other in (2, 1 + 2**32))


def test_stochastic_bytes_differ_along_every_dimension():
    @tw.kernel
    def fill(y):
        for a, b, c, d, n in tw.grid(*map(tw.each, y.shape[:3]), *y.shape[3:]):
            y[a, b, c, d, n] = tw.where(n.index % 16 == 0, 6.0, 2.5)

    fill(y := destination((2, 3, 2, 2, 64), tw.NVFP4, seed=SEED))
    assert len(y.data.view(torch.uint8).flatten(0, 3).unique(dim=0)) == 24
    assert_quantized(y, torch.where(torch.arange(64) % 16 == 0, 6.0, 2.5).expand(y.shape))
