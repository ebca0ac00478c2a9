"""A folder as GPU MODE writes one, whose reference is for a GPU, on a machine with none."""

from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.runtime.kernels import nvfp4, values_of
from tilewright.cli.relocation import generate_on, relocated
from tilewright.cli.task import read_task

TASK = """\
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "utils.py", "source": "../shared.py"}
  - {"name": "reference.py", "source": "reference.py"}
description: |
  Scale rows.
  Two lines.
tests:
  - {"rows": 8, "label": "1e3\\nraise SystemExit", "seed": 1}
  - {"rows": 33, "label": "1e3", "seed": 2}
  - {"rows": 10000000000, "label": "too large to allocate", "seed": 3}
benchmarks: []
"""
REFERENCE = """\
import torch
from task import input_t
from utils import matches


class Factors(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("own", torch.distributions.Cauchy(0, 1).sample((16,)))


def generate_input(rows, label, seed) -> input_t:
    numbers = torch.Generator(device="cuda:0").manual_seed(seed)
    x = torch.randn(16, rows, device=torch.device("cuda"), generator=numbers).T
    torch.cuda.synchronize()
    return x, Factors().to("cuda"), torch.empty(rows, 16).cuda()


def ref_kernel(data):
    x, factors, _ = data
    return x.cpu().to("cuda") * factors.own.cuda()


def check_implementation(data, result):
    return matches(result, ref_kernel(data)), "it differs"
"""
KERNEL = """\
import tilewright as tw


@tw.kernel
def scale(x, factors, y):
    for m, n in tw.grid(*x.shape):
        y[m, n] = x[m, n] * factors[n][None, :]


def custom_kernel(data):
    x, factors, y = data
    scale(x, factors.own, y)
    return y
"""


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (folder := Path("set/scale_py")).mkdir(parents=True)
    (folder / "task.yml").write_text(TASK)
    (folder / "reference.py").write_text(REFERENCE)
    Path("set/shared.py").write_text("def matches(x, y): return x.shape == y.shape and x.allclose(y)")
    return folder


def test_it_works_as_it_stands_once_it_has_a_kernel(upstream, run):
    (upstream / "kernel.py").write_text(KERNEL)
    assert "2 passed in the interpreter, on the CPU; 0 failed, 1 left out" in run("test", upstream)
    assert "2 passed in the simulator" in run("test", upstream, "--arch", "gfx950")
    run("gen", upstream, "--arch", "gfx950")
    assert "scale" in Path("generated/gfx950/scale_py.hip").read_text()
    (upstream / "task.yml").write_text(TASK.replace("10000000000", "8"))
    assert "problem's own files" in run("export", upstream, "--arch", "gfx950", "-o", "set/shared.py", code=1)
    run("export", upstream, "--arch", "gfx950")
    assert "factors.own" in Path("submission.py").read_text()
    assert torch.Generator is torch._C.Generator and torch.empty(0).device.type == "cpu"


def test_the_judge_has_its_own_copy_of_a_module(upstream, run):
    (upstream / "kernel.py").write_text(KERNEL.replace("    scale(x,", "    factors.own.zero_()\n    scale(x,"))
    assert run("test", upstream, code=1).count("it differs") == 2


def test_new_starts_a_copy_that_stands_alone_or_adds_to_the_folder(upstream, run):
    cases = [case.arguments for case in read_task(upstream / "task.yml").tests]
    run("new", "mine", "--from", upstream)
    assert not (upstream / "kernel.py").exists()
    run("new", "--from", upstream)
    assert (text := (upstream / "kernel.py").read_text()) == Path("mine/kernel.py").read_text()
    assert "data[0] is (8, 16) of float32, with strides (1, 8)" in text and "data[1].own is (16,)" in text
    assert "result is (8, 16)" in text and (upstream / "task.yml").read_text() == TASK
    (upstream / "kernel.py").write_text("edited")
    assert "kernel.py exists already" in run("new", "--from", upstream, code=1)
    assert (upstream / "kernel.py").read_text() == "edited"

    Path("set").rename("gone")
    assert [case.arguments for case in read_task(Path("mine/task.yml")).tests] == cases
    assert run("test", "mine", code=1).count("it differs") == 2
    Path("mine/kernel.py").write_text(KERNEL)
    assert "2 passed" in run("test", "mine")


def test_a_listed_file_that_is_no_module_hides_none_and_is_copied_as_it_is(upstream, run):
    (upstream / "utils.json").write_text("[1]")
    listed = '  - {"name": "utils.json", "source": "utils.json"}\ndescription:'
    (upstream / "task.yml").write_text(TASK.replace("description:", listed))
    run("new", "mine", "--from", upstream)
    assert Path("mine/utils.json").read_text() == "[1]"
    assert Path("mine/utils.py").read_text() == Path("set/shared.py").read_text()


def test_a_listed_module_hides_an_installed_one_and_an_unlisted_one_does_not(upstream, run, monkeypatch):
    Path("site").mkdir()
    Path("site/utils.py").write_text("")
    Path("site/a_library.py").write_text("is_installed = True")
    monkeypatch.syspath_prepend(Path("site").resolve())
    (upstream / "a_library.py").write_text("")
    (upstream / "kernel.py").write_text(f"from a_library import is_installed\n{KERNEL}")
    assert "2 passed" in run("test", upstream)


def test_new_writes_nothing_for_a_folder_that_cannot_work(upstream, run):
    run("new", code=2)
    assert "absent has no task.yml" in run("new", "mine", "--from", "absent", code=1)
    (upstream / "reference.py").write_text(f"import a_vendors_library\n{REFERENCE}")
    assert "reference.py:1: It imports a_vendors_library" in run("new", "mine", "--from", upstream, code=1)
    assert not Path("mine").exists()


def test_a_generator_that_reads_values_gives_meta_tensors_of_the_real_sizes():
    def generate():
        x = torch.zeros(int(torch.full((1,), 6, device="cuda").item()), 4, device="cuda")
        return {"whole": x, "part": x[2:].T, "number": 3}

    whole, part, number = generate_on("meta", generate).values()
    assert whole.is_meta and (whole.shape, part.stride(), part.storage_offset(), number) == ((6, 4), (1, 4), 8, 3)
    assert whole.untyped_storage() is part.untyped_storage()


def test_a_references_fp4_matmul_runs_on_the_cpu():
    a, b = nvfp4(200, 160), nvfp4(8, 160)

    def swizzled(x):
        scales = torch.zeros(-(-len(x.data) // 128), 3, 512, dtype=torch.uint8)
        for row, block in torch.cartesian_prod(*map(torch.arange, x.scales.shape)).tolist():
            place = row // 128, block // 4, row % 32 * 16 + row % 128 // 32 * 4 + block % 4
            scales[place] = x.scales.view(torch.uint8)[row, block]
        return scales.flatten().view(tw.NVFP4.scale)

    left, right = (x.data.view(tw.NVFP4.element) for x in (a, b))
    scales = swizzled(a), swizzled(b)
    with relocated("cpu"):
        got = torch._scaled_mm(left, right.T, *scales, bias=None, out_dtype=torch.float32)
    assert torch.equal(got, (values_of(a) @ values_of(b).T).float())
