import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import tilewright as tw
from tests.support import kernels, quantizing
from tests.support.operands import finite_values, operand, poisoned, swizzle_128x4
from tilewright.core.formats import FP8

CODES, SCALES = torch.zeros(200, 80, dtype=torch.uint8), torch.zeros(200, 10, dtype=torch.uint8)
BY_RUN, BY_SQUARE = (tw.Format(FP8[0], torch.float32, (rows, 128)) for rows in (1, 128))


@tw.kernel
def copy_batches(x, y):
    for batch, m, n in tw.grid(tw.each(y.shape[0]), y.shape[1], y.shape[2]):
        y[batch, m, n] = x[batch, m, n]


def values_of(x):
    (kernels.copy if len(x.shape) == 2 else copy_batches)(x, y := poisoned(x.shape))
    return y.double()


def test_the_references_agree_with_published_values():
    for dtype in (*FP8, torch.float8_e8m0fnu):
        decoded = torch.arange(256, dtype=torch.uint8).view(dtype).double()
        assert finite_values(dtype) == {code: x.item() for code, x in enumerate(decoded) if x.isfinite()}
    assert list(finite_values(torch.float4_e2m1fn_x2).values())[:8] == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    marked = SCALES.clone()
    marked[[1, 32, 0, 128, 165], [0, 0, 4, 0, 6]] = 1
    assert swizzle_128x4(marked, 0).nonzero().flatten().tolist() == [4, 16, 512, 1536, 2134]


def test_it_copies_nothing_and_counts_logical_elements():
    x = tw.Scaled(CODES, SCALES, tw.NVFP4)
    assert x.data is CODES and x.scales is SCALES and x.format is tw.NVFP4 and x.shape == (200, 160)
    assert tw.Scaled(CODES.T, SCALES.T, tw.NVFP4, axis=0).shape == (160, 200)
    assert x.to("meta").data.is_meta and x.to("meta").scales.is_meta


@pytest.mark.parametrize("layout", ["row-major", "128x4"])
def test_transposing(layout):
    x, exact = operand((130, 80), tw.NVFP4, layout=layout, global_scale=2.0)
    assert torch.equal(values_of(x.T), exact.T)


@pytest.mark.parametrize(
    ("shape", "form", "axis", "held"),
    [
        ((5, 40), tw.MXFP8, -1, (128, 4)),
        ((96, 130), tw.MXFP8, -2, (4, 256)),
        ((2, 64, 32), tw.NVFP4, -1, (2, 128, 4)),
        ((5, 96), tw.MXFP4, -1, (256, 8)),
        ((5, 256), BY_RUN, -1, (8, 2)),
        ((130, 256), BY_SQUARE, -1, (2, 4)),
        ((130, 256), BY_SQUARE, -1, (128, 4)),
    ],
)
def test_a_librarys_padding_is_taken_and_not_read(shape, form, axis, held):
    x, exact = operand(shape, form, axis=axis)
    padded = poisoned(held, form.scale)
    padded[..., : x.scales.shape[-2], : x.scales.shape[-1]] = x.scales
    assert torch.equal(values_of(tw.Scaled(x.data, padded, form, axis=axis)), exact.float().double())


@pytest.mark.parametrize(
    ("shape", "form", "part", "read_as", "match"),
    [
        ((256, 256), BY_RUN, ..., BY_SQUARE, r"pass scales\[:2, :2\]"),
        ((128, 512), BY_RUN, ..., BY_SQUARE, r"fit blocks of \(1, 128\)"),
        ((256, 512), BY_RUN, ..., tw.ops.FP8_PER_ROW, r"fit blocks of \(1, 128\)"),
        ((256, 256), tw.NVFP4, ..., tw.MXFP4, r"need \(256, 8\) scales"),
        ((256, 256), tw.MXFP8, slice(128), tw.MXFP8, "Slice codes and scales alike"),
        ((40, 64), tw.NVFP4, (slice(None), slice(16)), tw.NVFP4, "Slice codes and scales alike"),
        ((4, 8, 64), tw.NVFP4, slice(2), tw.NVFP4, r"pass scales\[:2, :8, :4\]"),
        ((256,), tw.NVFP4, slice(16), tw.NVFP4, r"pass scales\[:2\]"),
        ((128, 64), tw.NVFP4, slice(64, None), tw.NVFP4, "a later part"),
        ((256, 256), tw.MXFP4, slice(128, None), tw.MXFP4, "a later part"),
        ((256, 512), BY_SQUARE, (slice(None), slice(256, None)), BY_SQUARE, "a later part"),
    ],
)
def test_scales_of_another_format_or_of_more_codes_are_refused(shape, form, part, read_as, match):
    whole = tw.Scaled.empty(shape, form)
    data, scales = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (whole.data, whole.scales))
    with pytest.raises(tw.ArgumentError, match=match) as caught:
        tw.Scaled(data[part], scales, read_as)
    assert caught.value.location.file == __file__


def test_padding_that_we_make_serves_even_where_it_would_be_refused():
    x, _ = operand((128, 512), torch.bfloat16)
    plain, padded = (tw.ops.quantize(x, BY_SQUARE, padded=is_padded) for is_padded in (False, True))
    assert padded.scales.shape == (128, 4) and torch.equal(values_of(padded), values_of(plain))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_the_check_of_padding(dynamic):
    torch.compiler.reset()
    x = tw.Scaled.empty((2, 65, 96), tw.MXFP8, padded=True)
    wrap = torch.compile(
        lambda data, scales: tw.Scaled(data, scales, tw.MXFP8), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    assert wrap(x.data[1], x.scales[0]).shape == (65, 96)


def test_swizzled_scales_may_be_flat_or_have_a_strided_batch():
    x, exact = operand((3, 130, 80), tw.NVFP4, layout="128x4")
    for scales in x.scales.flatten(), x.scales.view(torch.uint8).repeat_interleave(2, 0)[::2].view(3, 2, 2, 512):
        assert torch.equal(values_of(tw.Scaled(x.data, scales, tw.NVFP4, layout="128x4")), exact)


def test_blocks_may_run_along_any_dimension():
    x, exact = operand((3, 5, 48), tw.NVFP4)
    moved = tw.Scaled(x.data.permute(2, 0, 1), x.scales.permute(2, 0, 1), tw.NVFP4, axis=0)
    assert torch.equal(values_of(moved), exact.permute(2, 0, 1))


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"data": CODES.float()}, "data is torch.float32"),
        ({"data": CODES.numpy()}, "data is no dense tensor"),
        ({"scales": SCALES.view(torch.float8_e8m0fnu)}, "scales is torch.float8_e8m0fnu"),
        ({"scales": SCALES[:, :9]}, r"need \(200, 10\) scales"),
        ({"scales": SCALES.flatten()}, r"need \(200, 10\) scales"),
        ({"scales": SCALES.to("meta")}, "scales is on meta"),
        ({"format": "nvfp4"}, "The format is 'nvfp4'"),
        ({"axis": 2}, "axis is 2"),
        ({"layout": "swizzled"}, "no scale layout"),
        ({"layout": "128x4"}, "take 3072"),
        ({"layout": "128x4", "scales": torch.zeros(12, 256, dtype=torch.uint8).T}, "memory order"),
        ({"layout": "128x4", "format": tw.NVFP4.replace(block=(2, 16))}, "one-row blocks"),
        ({"layout": "128x4", "data": CODES[0]}, "need rows and columns"),
        ({"global_scale": torch.ones(2)}, r"shape \(2,\), which doesn't broadcast to \(200, 1\)"),
        ({"global_scale": torch.ones(1).double()}, "global_scale is torch.float64"),
    ],
)
def test_bad_parts_are_refused_at_the_callers_line(changes, match):
    with pytest.raises(tw.ArgumentError, match=match) as caught:
        tw.Scaled(**{"data": CODES, "scales": SCALES, "format": tw.NVFP4} | changes)
    assert caught.value.location.file == __file__


@pytest.mark.parametrize(
    ("shape", "form", "options", "data", "scales"),
    [
        ((65, 96), tw.MXFP8, {}, (65, 96), (65, 3)),
        ((65, 96), tw.MXFP8, {"padded": True}, (65, 96), (128, 4)),
        ((65, 96), tw.MXFP8, {"padded": True, "axis": 0}, (65, 96), (4, 128)),
        ((48, 160), tw.NVFP4, {"padded": True}, (48, 80), (128, 12)),
        ((2, 200, 160), tw.NVFP4, {"layout": "128x4"}, (2, 200, 80), (2, 256, 12)),
        ((2880, 576), tw.MXFP4, {"layout": "32x8", "data_layout": "16x16"}, (2880, 288), (3072, 24)),
        ((130, 200), tw.Format(FP8[0], torch.float32, (128, 128)), {"padded": True}, (130, 200), (128, 4)),
    ],
)
def test_empty_has_the_vendors_shapes_and_zero_padding(shape, form, options, data, scales):
    made = [tw.Scaled.empty(shape, form, **options), tw.Scaled.empty(shape, form, device="meta", **options)]
    with FakeTensorMode():
        made.append(tw.Scaled.empty(shape, form, **options))
    for x in made:
        assert (x.shape, x.data.shape, x.scales.shape) == (shape, data, scales)
        assert (x.data.dtype, x.scales.dtype) == (form.element, form.scale)
        assert x.data.is_contiguous() and x.scales.is_contiguous()
    assert not quantizing.unpack(made[0])[2].any()


def test_empty_clears_scales_only_where_they_are_padded(monkeypatch):
    cleared, zeros = [], torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda shape, **options: cleared.append(shape) or zeros(shape, **options))
    for rows in 128, 65:
        tw.Scaled.empty((rows, 128), tw.MXFP8, layout="128x4")
    assert cleared == [[128, 4]]


def test_fp4_by_column_is_held_transposed():
    x = tw.Scaled.empty((48, 160), tw.NVFP4, axis=0, padded=True)
    assert (x.shape, x.T.data.shape, x.T.scales.shape) == ((48, 160), (160, 24), (256, 4))
    assert x.T.data.is_contiguous() and x.T.scales.is_contiguous()


def test_aiters_shuffles_are_read():
    """They are made here as aiter makes them: by viewing and permuting."""
    x, exact = operand((64, 512), tw.MXFP4)
    data = x.data.view(torch.uint8).view(4, 16, 8, 2, 16).permute(0, 2, 3, 1, 4).reshape(64, 256)
    scales = torch.nn.functional.pad(x.scales.view(torch.uint8), (0, 0, 0, 192), value=0xFF)
    scales = scales.view(8, 2, 16, 2, 2, 4).permute(0, 3, 5, 2, 4, 1).reshape(256, 16)
    shuffled = tw.Scaled(data, scales, tw.MXFP4, layout="32x8", data_layout="16x16")
    assert torch.equal(values_of(shuffled), exact)
    assert torch.equal(values_of(shuffled.T.to("cpu")), exact.T)


@pytest.mark.parametrize(
    ("shape", "form", "options", "match"),
    [
        ((4, 33), tw.NVFP4, {}, "packed in pairs"),
        (32, tw.NVFP4, {}, "The shape is 32"),
        ((4, -2), tw.NVFP4, {}, "The shape is"),
        ((4, 32), "nvfp4", {}, "The format is"),
        ((24, 32), tw.NVFP4, {"data_layout": "16x16"}, "24 rows of 16 bytes"),
        ((16, 32), tw.NVFP4, {"data_layout": "32x8"}, "no data layout"),
        ((32,), tw.NVFP4.replace(amax_rows=16), {}, "rows and columns"),
        ((4, 32), tw.NVFP4, {"padded": True, "layout": "128x4"}, "padded=True"),
        ((4, 32), tw.MXFP4, {"amax": torch.ones(1)}, "range of FP8 scales"),
        ((4, 32), tw.NVFP4, {"amax": torch.ones(1), "global_scale": 1.0}, "Both amax and global_scale"),
        ((4, 32), tw.NVFP4, {"amax": 1.0}, "amax is no dense tensor"),
        ((4, 32), tw.NVFP4, {"amax": torch.ones(1, device="meta")}, "amax is on meta"),
        ((4, 32), tw.NVFP4, {"seed": torch.ones(1)}, "seed is torch.float32"),
        ((4, 32), tw.NVFP4, {"seed": torch.ones(2, dtype=torch.int64)}, "seed has 2 elements"),
    ],
)
def test_empty_refuses_by_name(shape, form, options, match):
    with pytest.raises(tw.ArgumentError, match=match) as caught:
        tw.Scaled.empty(shape, form, **options)
    assert caught.value.location.file == __file__


@pytest.mark.parametrize("options", [{"global_scale": 0.5}, {"amax": torch.ones(1), "seed": torch.tensor(1)}])
def test_it_is_a_pytree_of_its_tensors(options):
    x = tw.Scaled.empty((32, 64), tw.NVFP4, axis=0, layout="128x4", **options)
    kernels.copy(torch.rand(32, 64), x)
    assert len(pytree.tree_leaves(x)) == (2 if "global_scale" in options else 4)
    copy = pytree.tree_map(lambda part: part.detach(), x)
    assert copy.data is not x.data and torch.equal(values_of(copy), values_of(x))
    assert pytree.tree_structure(copy) == pytree.tree_structure(x) != pytree.tree_structure(x.T)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_it(dynamic):
    def function(x, amax):
        view = tw.Scaled(x.data, x.scales, x.format.replace(amax_rows=16), amax=amax).T
        made = tw.Scaled.empty(x.shape, tw.MXFP8.replace(rule="floor"), layout="128x4", device=amax.device)
        return view, made, x.scales.float().sum() * view.shape[0], pytree.tree_map(torch.clone, made)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in 65, 200:
        x, _ = operand((rows, 96), tw.NVFP4)
        (view, made, total, clone), expected = compiled(x, torch.ones(1)), function(x, torch.ones(1))
        assert torch.equal(values_of(view), values_of(expected[0])) and total == expected[2]
        assert (made.shape, made.format, made.scales.shape) == (x.shape, expected[1].format, expected[1].scales.shape)
        assert clone.shape == made.shape and not quantizing.unpack(made)[2].any()
