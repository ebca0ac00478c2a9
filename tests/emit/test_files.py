"""Generated files stand alone, hold nothing unused, and are the same in every process."""

import ast
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.passes.test_kernels import CALLS
from tests.support import calls
from tests.support.ir import meta
from tests.support.targets import TESTED
from tilewright.core.dtypes import BF16, F16
from tilewright.emit.names import helper_name
from tilewright.ir.instructions import INSTRUCTIONS
from tilewright.ir.thread import NOWHERE, Instruction
from tilewright.targets import TARGETS

NAMES = "bf16", "nvfp4", "attention", "matmul_each", "rms_norm", "cast_transpose"
HELPER = {"cute": r"^def (\w+)\(", "hip": r"^DEVICE [\w<>, ]+? \*?(\w+)\("}


def all_sources():
    return "".join(CALLS[name]().source(arch) for name in NAMES for arch in TESTED)


@pytest.mark.parametrize("arch", TESTED)
@pytest.mark.parametrize("name", NAMES)
def test_a_file_stands_alone_and_uses_all_of_its_helpers(name, arch):
    source, language = CALLS[name]().source(arch), TARGETS[arch].language
    assert "#include" not in source
    if language == "cute":
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports} == {"cutlass"}
    helpers = re.findall(HELPER[language], source.split("---- Kernels ----")[0], re.MULTILINE)
    assert helpers
    assert not [helper for helper in helpers if len(re.findall(rf"\b{helper}\(", source)) < 2]


@pytest.mark.parametrize("arch", TESTED)
def test_the_authors_names_survive(arch):
    assert {"top", "new_top", "decay"} <= set(re.findall(r"\w+", CALLS["attention"]().source(arch)))


def test_another_process_prints_the_same_text():
    command = [sys.executable, "-c", f"from {__name__} import all_sources; print(all_sources(), end='')"]
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    assert printed == all_sources()


@pytest.mark.parametrize("arch", TESTED)
def test_fp4_gathered_by_int64_positions_compiles(arch):
    """The position picks the half of a byte, and must not widen the word that is shifted."""

    @tw.kernel
    def gather(x, ids, y):
        for m, n in tw.grid(*y.shape):
            y[m, n] = x[m, ids[n]]

    x = tw.Scaled.empty((8, 64), tw.NVFP4, device="meta")
    assert gather.build(arch, x, meta(32, dtype=torch.int64), meta(8, 32)).launches


@pytest.mark.parametrize("arch", [*dict.fromkeys([*TESTED, "sm_80"])])  # which converts formats in software
@pytest.mark.parametrize("name", NAMES)
def test_no_line_passes_120_columns(name, arch):
    assert [line for line in CALLS[name]().source(arch).splitlines() if len(line) > 120] == []


def kernels_of(call, arch):
    return call.source(arch).partition("---- Kernels ----")[2].partition("---- Host ----")[0]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_places_and_descriptors_have_names_and_roles_share_their_arithmetic(arch):
    text = kernels_of(calls.attention(4, 512, 512, 64, False), arch)
    code = re.sub(r"#.*|^ +[A-Z0-9_]+ = -?\w+", "", text, flags=re.MULTILINE)
    assert not re.findall(r"0x\w{8,}|shared \+ [^\n*]*\b\d{4,}\b(?! \*)", code)
    assert re.search(r"\bk\w*_full\b", code) and not re.findall(r"\b(?:full|empty|stage|phase|common|number)_\d", code)
    for routine in "tile_origin", "advance":
        assert code.count(f"def {routine}") == 1 and code.count(f"= {routine}(") > 1


def test_a_lists_maps_are_chosen_outside_the_loops_that_use_them():
    tree = ast.parse(CALLS["matmul_each"]().source("sm_90a"))
    loops = [ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.For) and ast.unparse(x.target) == "k"]
    assert any("tma_load" in loop for loop in loops) and not any("map_address" in loop for loop in loops)


def test_each_variant_of_an_instruction_has_a_helper_of_its_own():
    for name, signature in INSTRUCTIONS.items():
        choices = [(F16, BF16) if "type" in x else (1, 2) for x in signature.attributes]
        variants = [dict(zip(signature.attributes, values)) for values in itertools.product(*choices)]
        assert len({helper_name(Instruction(name, (), (), x, NOWHERE)) for x in variants}) == len(variants), name
