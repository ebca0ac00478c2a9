"""`explain` names each shape or stride that costs speed, and no other."""

import pytest
import torch

from tests.support import kernels


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def slow_paths(kernel, arch, *arguments):
    return "\n".join(kernel._plan(arch, arguments, {})[1].plan.told(slow=True))


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (meta(64, 256)[:, ::2], "no axis of the tile is contiguous"),
        (meta(64, 129)[:, 1:], "its address or a stride is no multiple of 16 bytes"),
        (meta(64, 128)[:, :126], "its rows are no multiple of 16 bytes long"),
    ],
)
def test_a_narrow_access_is_named_with_its_cause(arch, x, reason):
    copy = kernels.copy._with_schedule(arch, realign=False)
    assert f"x is accessed in pieces of under 16 bytes: {reason}" in slow_paths(copy, arch, x, meta(*x.shape))
    assert not slow_paths(copy, arch, meta(64, 128), meta(64, 128))


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_a_guarded_access_is_not_called_narrow(arch):
    assert not slow_paths(kernels.copy, arch, meta(64, 128)[:, :126], meta(64, 128)[:, :126])


def test_a_pre_pass_that_an_odd_stride_forces_is_a_slow_path():
    found = slow_paths(kernels.matmul, "sm_90a", meta(4096, 4095), meta(4096, 4096)[:, :4095], meta(4096, 4096))
    assert "a is accessed in pieces" in found
    assert " b " not in found


def test_an_operand_that_is_not_contiguous_along_k_is_slow_only_where_nothing_can_transpose_it():
    arguments = meta(512, 256).T, meta(256, 512), meta(256, 256)
    direct = kernels.matmul._with_schedule("gfx942", engine="lds", prepass=())
    assert "a is read from shared memory an element at a time" in slow_paths(direct, "gfx942", *arguments)
    for arch in "sm_90a", "sm_100a", "gfx942", "gfx950", "gfx1250":
        assert not slow_paths(kernels.matmul, arch, *arguments)
