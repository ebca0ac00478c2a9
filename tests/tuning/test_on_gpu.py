"""The tuner and batch invariance on a device. Run as a module, this puts their sm_90a builds in the cache."""

import dataclasses
import json

import pytest
import torch

import tilewright as tw
from tests.runtime.kernels import is_product, matmul, nvfp4, operands
from tests.tuning.stand_ins import add_to
from tests.tuning.test_invariance import last_rows
from tilewright.dispatch.compile_job import CompileJob
from tilewright.runtime.launcher import open_device
from tilewright.runtime.toolchains import compile_sources

TRIALS, BATCHES = 3, (1, 24, 1024)


def ones(device):
    return torch.ones(1000, 1024, device=device), torch.ones(1000, 1024, device=device)


def batches(device):
    a, b = torch.randn(BATCHES[-1], 4096, device=device).half(), nvfp4(2048, 4096, device)
    return [(last_rows(a, count), b, torch.full((count, 2048), torch.nan, device=device)) for count in BATCHES]


def arch():
    return open_device(torch.device("cuda", 0)).arch


@pytest.mark.gpu
def test_an_update_in_place_is_applied_once_and_a_trial_that_faults_spoils_nothing(tuned_file, monkeypatch):
    def second_is_wild(job, lowered, processors, real=CompileJob.recipe):
        recipes.append(recipe := real(job, lowered, processors))
        if len(recipes) != 2:
            return recipe
        (launch,) = recipe.launches
        arguments = [dataclasses.replace(x, value=2**40) if "stride" in x.name else x for x in launch.arguments]
        return dataclasses.replace(recipe, launches=(dataclasses.replace(launch, arguments=tuple(arguments)),))

    kernel, (x, y), recipes = tw.kernel(add_to), ones("cuda"), []
    monkeypatch.setattr(CompileJob, "recipe", second_is_wild)
    tuning = kernel.tune(arch(), x, y, trials=TRIALS)
    assert [bool(trial.failure) for trial in tuning.trials] == [False, True, False]
    kernel(x, y)
    assert (y == 2).all() and (x == 1).all()


@pytest.mark.gpu
def test_a_tuned_product_is_saved_and_used(tuned_file):
    def reference(a, b, c):
        c.copy_(a.double() @ b.double().T)

    kernel, args = tw.kernel(matmul), operands(200, 264, 512, "cuda")
    kernel(*args)
    tuning = kernel.tune(arch(), *args, trials=TRIALS, reference=reference, rtol=0, atol=0)
    assert all(trial.us for trial in tuning.trials)
    assert json.loads(tuned_file.read_text())["gpu"] == torch.cuda.get_device_name()
    assert f"tuned on {torch.cuda.get_device_name()}" in kernel.explain(arch(), *args)
    for _ in range(2):
        kernel(*args[:2], args[2].fill_(torch.nan))
        assert is_product(*args)


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_every_batch():
    kernel, calls = tw.kernel(matmul), batches("cuda")
    with tw.set_batch_invariant(True):
        for args in calls:
            kernel(*args)
    assert is_product(*calls[1]) and all(torch.equal(c, calls[-1][2][-len(c) :]) for *_, c in calls)


if __name__ == "__main__":
    for function, args in (add_to, ones("meta")), (matmul, operands(200, 264, 512, "meta")):
        assert not any(trial.failure for trial in tw.kernel(function).tune("sm_90a", *args, trials=TRIALS).trials)
    with tw.set_batch_invariant(True):
        compile_sources([tw.kernel(matmul).source("sm_90a", *args) for args in batches("meta")], "sm_90a")
