import re
import shlex
import tempfile
from pathlib import Path

import pytest

from tests.runtime.sources import source
from tilewright.core.dtypes import F32, I32, I64
from tilewright.core.errors import CompilerBug, TargetError
from tilewright.core.index import Var, expr
from tilewright.core.schedule import Schedule
from tilewright.ir.thread import Function, Module
from tilewright.runtime import binary, clang
from tilewright.runtime.toolchains import compile_module, compile_sources

ARCHS = ["sm_90a", "gfx950"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "temporary files"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def module_taking(arch, *signatures):
    functions = [Function("f", [Var("x", type) for type in types], [], expr(1), 64, 0) for types in signatures]
    return Module("example", arch, Schedule(), [], [], functions)


@pytest.mark.parametrize(("arch", "names"), [("sm_90a", ["omega", "alpha"]), ("gfx950", ["second", "first"])])
def test_entries_come_in_launch_order_with_their_resources(arch, names):
    built = compile_module(module_taking(arch, [I64, I32, F32], [I64, I32]), source(arch))
    plain, indexed = built.entries
    assert names[0] in plain.name and names[1] in indexed.name
    assert built.code.startswith(b"\x7fELF") and plain.name in built.assembly
    assert plain.spilled_bytes == 0 and 400 <= indexed.spilled_bytes <= 1024  # CuTe DSL aligns the array to 512
    assert 0 < plain.registers < 64


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "signatures", [([I64, I32, F32, I32], [I64, I32]), ([I64, I64, F32], [I64, I32]), ([I64, I32, F32],)]
)
def test_entries_that_differ_from_their_launches_are_refused(arch, signatures):
    with pytest.raises(CompilerBug, match="take parameters of"):
        compile_module(module_taking(arch, *signatures), source(arch))


@pytest.mark.parametrize("arch", ARCHS)
def test_a_batch_gives_the_binaries_of_single_builds(arch, cache_folder, scratch, monkeypatch):
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    three, two, again = compile_sources([source(arch, 3), source(arch, 2), source(arch, 3)], arch)
    assert three == again and three.code != two.code
    assert not list(scratch.iterdir())
    monkeypatch.undo()
    assert compile_sources([source(arch, 2)], arch) == [two]


def test_cute_dsl_runs_without_torch_or_this_package(cache_folder):
    spy = "\nimport sys\nassert not {'torch', 'tilewright'} & set(sys.modules)\n"
    assert compile_sources([source("sm_90a") + spy], "sm_90a")


@pytest.mark.parametrize(
    ("arch", "text", "complaint"),
    [
        ("gfx950", "void broken() { no_such_name; }", "no_such_name"),
        ("sm_90a", "import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "killed by signal 9"),
    ],
)
def test_a_failing_compiler_costs_an_error_that_points_to_the_source(arch, text, complaint, cache_folder, scratch):
    with pytest.raises(TargetError, match=complaint) as caught:
        compile_sources([source(arch), text], arch)
    assert Path(re.search(r"source is in (.*), beside", str(caught.value))[1]).read_text() == text
    assert len(list((cache_folder / arch).iterdir())) == 1  # the one before it


def test_a_hanging_compiler_is_stopped(cache_folder, scratch, monkeypatch):
    monkeypatch.setattr(binary, "TIMEOUT_SECONDS", 0.5)
    with pytest.raises(TargetError, match="stopped after 0.5 s"):
        compile_sources(["while True: pass"], "sm_90a")


@pytest.mark.parametrize(("arch", "extra"), [("sm_90a", "cuda"), ("gfx950", "rocm")])
def test_a_missing_compiler_names_its_extra(arch, extra, cache_folder, remove_compilers):
    remove_compilers()
    with pytest.raises(TargetError, match=rf"pip install 'tilewright\[{extra}\]'"):
        compile_sources([source(arch)], arch)
    assert not cache_folder.exists()


def test_rocm_is_preferred_and_rebuilds_what_another_compiler_made(cache_folder, tmp_path, monkeypatch):
    (before,) = compile_sources([source("gfx950")], "gfx950")
    tools = tmp_path / "rocm" / "llvm" / "bin"
    tools.mkdir(parents=True)
    for name, command in zip(("clang", "ld.lld"), clang.commands()):
        script = f'#!/bin/sh\n[ "$1" = --version ] && exec echo AMD clang 99\nexec {shlex.join(command)} "$@"\n'
        (tools / name).write_text(script)
        (tools / name).chmod(0o700)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    (after,) = compile_sources([source("gfx950")], "gfx950")
    assert before.compiler != after.compiler == "AMD clang 99"
    assert len(list((cache_folder / "gfx950").iterdir())) == 1
