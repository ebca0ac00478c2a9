from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tests.support import kernels


def test_a_copied_e5m2_infinity_stays_one():
    x = torch.tensor([[torch.inf, -torch.inf, 1]]).to(torch.float8_e5m2)
    kernels.copy(x, y := torch.zeros_like(x))
    assert y.float().tolist() == [[torch.inf, -torch.inf, 1]]


def test_formats_are_values():
    assert tw.NVFP4.replace(scale=torch.float8_e8m0fnu, block=[1, 32]) == tw.MXFP4
    assert len({tw.MXFP4, tw.MXFP8, tw.MXFP8.replace(element=torch.float4_e2m1fn_x2)}) == 2
    with pytest.raises(AttributeError):
        tw.NVFP4.block = (1, 32)


@pytest.mark.parametrize(
    "changes", [{"element": torch.int16}, {"scale": torch.int32}, {"block": 16}, {"block": (0, 16)}, {"colour": 1}]
)
def test_bad_fields_are_refused_at_the_callers_line(changes):
    with pytest.raises(tw.ArgumentError, match=next(iter(changes))) as caught:
        tw.NVFP4.replace(**changes)
    assert caught.value.location.file == __file__


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        (tw.MXFP4, {"rule": "nearest"}),
        (tw.NVFP4, {"rule": "floor"}),
        (tw.NVFP4, {"amax_rows": 0}),
        (tw.NVFP4, {"amax_rows": 16, "block": (16, 16)}),
    ],
)
def test_rules_that_dont_apply_are_refused(form, changes):
    with pytest.raises(tw.ArgumentError, match=next(iter(changes))):
        form.replace(**changes)


def test_fp8_dtype_answers_by_chip(monkeypatch):
    for arch in "gfx90a", "gfx940", "gfx942", "gfx942:sramecc+:xnack-":
        assert tw.fp8_dtype(arch) == torch.float8_e4m3fnuz
    for arch in "gfx950", "gfx950:xnack-", "gfx1250", "sm_90a", "sm_100", "cpu", torch.device("meta"), "cuda:0":
        assert tw.fp8_dtype(arch) == torch.float8_e4m3fn
    for arch in "MI300X", None:
        with pytest.raises(tw.ArgumentError, match="neither an architecture nor a device"):
            tw.fp8_dtype(arch)
    chips = [SimpleNamespace(gcnArchName=name) for name in ("gfx950:sramecc+", "gfx942:sramecc+:xnack-")]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: chips[device.index])
    assert [tw.fp8_dtype(f"cuda:{i}") for i in (0, 1)] == [torch.float8_e4m3fn, torch.float8_e4m3fnuz]
