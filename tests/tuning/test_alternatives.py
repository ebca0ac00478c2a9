import itertools

import pytest
import torch

import tilewright as tw
from tests.runtime.kernels import is_product, matmul, nvfp4, operands
from tests.support import kernels
from tilewright.scheduling.alternatives import alternatives


def listed(kernel, arch, args, count):
    x = kernel._job(arch, args, {})
    found = alternatives(x.program, x.target, x.constraints, x.sizes, x.location)
    return [schedule.choices for schedule in itertools.islice(found, count)]


def varying(schedules):
    return {name for name in schedules[0] if len({str(x.get(name)) for x in schedules}) > 1}


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_a_products_list_is_wide_and_each_entry_spells_itself(arch):
    kernel, args = tw.kernel(matmul), operands(512, 4096, 4096, "meta")
    schedules = listed(kernel, arch, args, 16)
    assert len({str(x) for x in schedules}) == 16 and varying(schedules) >= {"m", "n", "k", "warps"}
    assert schedules[0] == kernel._lower(arch, args, {})[0].schedule.choices
    for choices in schedules:
        job = kernel._with_schedule(arch, **choices)._job(arch, args, {})
        assert job.choose(None)[0].schedule.choices == choices


def test_a_kernel_with_no_product_has_alternatives():
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    copies = listed(kernels.copy, "sm_90a", (x, torch.empty_like(x)), 12)
    assert varying(copies) >= {"m", "n", "warps"} and {tuple(choices) for choices in copies} == {("m", "n", "warps")}
    norm = x, torch.empty_like(x[0]), torch.empty_like(x), 1e-6
    assert varying(listed(kernels.rms_norm, "sm_90a", norm, 8)) >= {"m", "warps"}


def test_the_authors_constraints_bind_every_entry_and_a_small_list_ends():
    kernel = tw.kernel(matmul)._with_schedule("sm_90a", n=128, stages=3, swap=False)
    schedules = listed(kernel, "sm_90a", operands(512, 512, 4096, "meta"), 8)
    assert len(schedules) == 8 and not varying(schedules) & {"n", "stages", "swap"}
    assert len(listed(kernels.copy, "sm_90a", (torch.empty(1, 2), torch.empty(1, 2)), 1000)) < 100


def test_listed_schedules_give_the_product():
    args = nvfp4(40, 512), nvfp4(72, 512), torch.empty(40, 72)
    for choices in listed(tw.kernel(matmul), "sm_90a", args, 4):
        tw.kernel(matmul)._with_schedule("sm_90a", **choices).simulate("sm_90a", *args[:2], args[2].fill_(torch.nan))
        assert is_product(*args)
