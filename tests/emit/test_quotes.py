"""Generated source quotes the author's lines, as text, and its binary leads back to them."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.hip_cpu import run_on_cpu
from tests.runtime.lines import places_of
from tests.support import kernels
from tests.support.ir import meta
from tilewright.core.errors import Location
from tilewright.emit.quotes import quote, without_quotes
from tilewright.export.link import link
from tilewright.runtime import cache

DOUBLE = "def double(x, y):\n for i in tw.grid(*x.shape):\n  y[i] = x[i] * 2{}\n"
X, Y = torch.arange(8.0), torch.empty(8)
MATRICES = [meta(512, 512, dtype=torch.bfloat16) for _ in range(3)]


def double_in(path, ending="", above=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(above + DOUBLE.format(ending), encoding="utf-8")
    return tw.kernel(runpy.run_path(str(path), {"tw": tw})["double"])


def quote_above(lines, number):
    return next(line for line in reversed(lines[:number]) if re.match(r" *(#|//) > ", line))


@pytest.mark.parametrize(
    ("arch", "call", "authors"),
    [
        ("sm_90a", "tma_load_2d", "a[m, k] @ b[n, k].T"),
        ("sm_90a", "wgmma_n", "a[m, k] @ b[n, k].T"),
        ("sm_90a", "tma_store_2d", "c[m, n] = acc"),
        ("sm_100a", "tcgen05_mma", "a[m, k] @ b[n, k].T"),
        ("gfx950", "copy_to_lds", "a[m, k] @ b[n, k].T"),
        ("gfx950", "mfma_", "a[m, k] @ b[n, k].T"),
        ("gfx950", "store_global", "c[m, n] = acc"),
    ],
)
def test_the_nearest_quote_above_an_instruction_is_its_authors_line(arch, call, authors):
    lines = kernels.matmul.source(arch, *MATRICES).partition("---- Kernels ----")[2].splitlines()
    quotes = {quote_above(lines, number) for number, line in enumerate(lines) if call in line}
    ((number, text),) = {re.search(r"> kernels\.py:(\d+): (.*)", line).groups() for line in quotes}
    assert authors in text and Path(kernels.__file__).read_text().splitlines()[int(number) - 1].strip() == text


def test_line_information_names_the_kernels_line_and_not_a_helpers():
    binary = kernels.matmul.build("sm_90a", *MATRICES).launches[0].binary
    lines = kernels.matmul.source("sm_90a", *MATRICES).splitlines()
    for opcode, call, authors in ("UTMALDG", "tma_load", "acc += "), ("STSM", "store_matrix", "c[m, n] = "):
        places = places_of(binary, opcode)
        assert places
        for name, number in places:
            assert re.fullmatch(r"matmul-\w{8}\.py", name)
            assert call in lines[number - 1] and authors in quote_above(lines, number)


@pytest.mark.parametrize("ending", ["  # */ \"\"\" ''' {{ x }} größe \x0c\x1b \u2028 ??/ \\", "  # " + "long " * 40])
def test_any_line_stays_one_comment(ending, tmp_path):
    plain, odd = double_in(tmp_path / "plain.py"), double_in(tmp_path / 'a "name"\n*\\.py', ending)
    for arch in "sm_90a", "gfx950":
        source = odd.source(arch, X, Y)
        assert "y[i] = x[i] * 2  # " in source and str(tmp_path) not in source
        assert re.fullmatch(r"([ -~]{0,120}\n)*", source) and not re.search(r"\\ *\n", source)
        assert without_quotes(source) == without_quotes(plain.source(arch, X, Y))
    assert ast.dump(ast.parse(odd.source("sm_90a", X, Y))) == ast.dump(ast.parse(plain.source("sm_90a", X, Y)))
    run_on_cpu(odd, "gfx950", X, y := torch.zeros(8))
    assert torch.equal(y, 2 * X)


def test_a_quote_that_would_join_the_next_line_is_part_of_the_code():
    assert not quote(Location("a.py", 1, "x = \\ \\"), 80).endswith("\\")
    assert without_quotes("// > a.py:1: x\\\nint y;") != without_quotes("// > a.py:1: x\nint y;")


def test_a_function_with_no_file_is_not_quoted():
    exec("def store(x, y, i):\n y[i] = x[i] * 2", space := {})
    store = space["store"]

    @tw.kernel
    def kernel(x, y):
        for i in tw.grid(*x.shape):
            store(x, y, i)

    assert re.findall(r"// > .*?:\d+:(.*)", kernel.source("gfx950", X, Y)) == [" for i in tw.grid(*x.shape):"]
    run_on_cpu(kernel, "gfx950", X, y := torch.zeros(8))
    assert torch.equal(y, 2 * X)


def test_a_changed_remark_is_quoted_anew_and_costs_no_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    for word, above in ("first", ""), ("second", ""), ("second", "\n\n"):
        monkeypatch.setenv("TILEWRIGHT_EDITS", str(edits := tmp_path / f"{word}{len(above)}"))
        double_in(edits / "kernel.py", f"  # {word}", above).build("gfx950", X, Y)
        (built,) = edits.glob("gfx950/*")
        assert f"kernel.py:{3 + len(above)}: y[i] = x[i] * 2  # {word}\n" in built.read_text()
    assert len([path for path in cache.files() if path.parent.name == "gfx950"]) == 1


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_an_exported_kernel_quotes_nothing(arch):
    (entry,) = link([kernels.matmul._lower(arch, MATRICES, {})[0]]).entries
    assert "acc" in entry.file.device_code and "kernels.py" not in str(entry.file)
