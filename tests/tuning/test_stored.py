"""Tuned schedules that were stored with a release still apply."""

from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.support.ir import meta
from tilewright.cli.calls import record
from tilewright.cli.problem import Problem
from tilewright.scheduling import tuned_schedules

ROOT = Path(__file__).parents[2]


@tw.kernel
def everything(a, b, rows, q, top, alpha):
    for m, n in tw.grid(*q.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[rows[m], k] @ b[n, k].T
        if alpha > 0:
            acc = tw.exp(acc.reshape(m, -1, 16).reshape(m, n) * alpha)
        q[m, n] = acc
        top.at[0].max(abs(acc).max())


@pytest.mark.parametrize(
    ("form", "is_seeded", "digest"),
    [
        (tw.MXFP8, False, "74286b8c3e88"),
        (tw.NVFP4, False, "8dd19d5f9b93"),
        (tw.MXFP4, True, "abd204163f16"),
        (tw.MXFP8, True, "7acfa7b805c8"),
    ],
)
def test_every_operation_has_the_digest_that_version_1_gave_it(form, is_seeded, digest):
    b, seed = tw.Scaled.empty((128, 512), tw.NVFP4, device="meta"), meta(dtype=torch.int64) if is_seeded else None
    q = tw.Scaled.empty((64, 128), form, device="meta", seed=seed)
    arguments = meta(256, 512), b, meta(64, dtype=torch.int32), q, meta(1, dtype=torch.float32), 0.5
    assert everything._job("sm_90a", arguments, {}).key.digest == digest


def test_every_shipped_line_decides_a_benchmarks_schedule():
    files = [*ROOT.glob("problems/*/*.tuned.jsonl"), *ROOT.glob("dsl/ops/*.tuned.jsonl")]
    unused = {(entry.key, entry.gpu) for path in files for _, entry in tuned_schedules.read(path)}
    assert len(unused) > 50
    for problem in (Problem(path.parent) for path in ROOT.glob("problems/*/task.yml")):
        for call in (call for case in problem.task.benchmarks for call in record(problem, case)):
            job = call.kernel._job("sm_90a", call.args, dict(call.kwargs))
            for gpu in job.gpus:
                assert job._choose(gpu)[1].startswith(f"tuned on {gpu}")
                unused.discard((job.key, gpu))
    assert not unused
