import builtins
import re
import runpy
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.support.calls import BF16, F32, Call, draw, expect
from tests.support.operands import poisoned
from tests.support.targets import TESTED
from tilewright.emit.names import Names, identifier


@tw.kernel
def größe(int, float, cute, lds, 出力, ptx: float):
    """The names are keywords, imports, helpers and variables of the generated files."""
    for lane, warp in tw.grid(*出力.shape):
        register, Float32, _ = tw.zeros(lane, warp), cute[lane], lds[warp]
        for stage in tw.loop(int.shape[1]):
            pack_bf16 = int[lane, stage]
            register += pack_bf16 @ float[warp, stage].T
        __class__, int_shape0 = register * Float32[:, None], _ * ptx
        i = range_constexpr = __class__ + int_shape0[None, :]
        出力[lane, warp] = i + range_constexpr


def clashing():
    inputs, (a, b, rows, columns) = draw(((40, 128), BF16), ((24, 128), BF16), ((40,), F32), ((24,), F32))
    expected = 2 * (a @ b.T * rows[:, None] + columns * 0.5)
    return Call(größe, [*inputs, poisoned((40, 24), torch.bfloat16), 0.5], lambda *x: expect(x[4], expected, 500))


@pytest.mark.parametrize("arch", TESTED)
def test_any_name_compiles(arch):
    call = clashing()
    assert call.source(arch).isascii()
    assert call.kernel.build(arch, *call.arguments).launches


def test_long_names_that_differ_only_at_their_ends_are_not_folded(tmp_path):
    x, y = "名" * 40 + "x", "名" * 40 + "y"
    text = f"def {x}({x}, {y}):\n for m in tw.grid(*{x}.shape):\n  {y}[m] = {x}[m]"
    (tmp_path / "long.py").write_text(text, encoding="utf-8")
    kernel = tw.kernel(runpy.run_path(str(tmp_path / "long.py"), {"tw": tw})[x])
    assert kernel.build("sm_90a", torch.ones(8), torch.ones(8)).launches


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_no_builtin_that_generated_files_use_can_be_shadowed(arch, tmp_path):
    used = set()
    for path in (Path(__file__).parents[2] / "generated" / arch).glob("*gemm.py"):
        used |= set(re.findall(r"(?<![\w.])(\w+)\(", path.read_text(encoding="utf-8"))).intersection(dir(builtins))
    assert "map" in used
    for name in used:
        (path := tmp_path / f"{name}.py").write_text(f"def {name}(x):\n for m in tw.grid(*x.shape):\n  x[m] = 1")
        kernel = tw.kernel(runpy.run_path(str(path), {"tw": tw})[name])
        assert f"def {name}(" not in kernel.source(arch, torch.ones(8))


def test_no_name_captures_another():
    clashing().run("gfx950 text")


@pytest.mark.parametrize("hint", ["", "_", "__x__", "9", "é", "a.b[0]", "a\n*/ b", "x__y"])
def test_any_hint_makes_an_identifier_that_cpp_does_not_reserve(hint):
    name = identifier(hint)
    assert name.isidentifier() and name.isascii() and name[0] != "_" and "__" not in name


def test_a_name_is_never_shadowed_and_is_free_after_its_scope():
    names = Names(["for"], leaks=False)
    assert [names.give(1, "for"), names.give(2, "acc")] == ["for_2", "acc"]
    with names.scope():
        assert [names.give(3, "acc"), names.give(4, "acc_2")] == ["acc_2", "acc_2_2"]
    assert names.give(5, "acc") == "acc_2"


def test_a_name_that_outlives_an_unrolled_loop_is_not_set_in_a_run_time_one():
    names = Names([], leaks=True)
    with names.scope(inline=True):
        assert names.give(1, "word") == "word"
    with names.scope():
        assert names.give(2, "word") != "word"


@tw.kernel
def perhaps_twice(a, b, c, again):
    for m, n in tw.grid(*c.shape):
        acc = a[m, :] @ b[n, :].T
        if again:
            acc += a[m, :] @ b[n, :].T
        c[m, n] = acc


def test_a_name_that_one_lane_sets_is_not_set_again_in_a_branch():
    a = torch.empty(64, 64, dtype=torch.bfloat16)
    assert perhaps_twice.build("sm_100a", a, a, torch.empty(64, 64), 1).launches
