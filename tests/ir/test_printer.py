import re

import tilewright as tw
from tests.support import calls, kernels
from tilewright.ir.ops import Loop
from tilewright.ir.printer import print_block
from tilewright.passes import PASSES


def test_each_operation_has_a_line_and_each_value_a_name_of_its_own(body):
    text = print_block(body)
    assert len(re.findall(r"# kernels.py:\d+$", text, re.MULTILINE)) == len(list(body.walk()))
    names = re.findall(r"(\S+): (?:f32|bf16|bool)", text)
    assert len(names) == len(set(names)) == len(body.definitions()) + 1
    assert "    acc: f32[m, n] = constant" in text
    assert re.search(r"^ {8}%\d+: bf16\[n, k\] = load \{tensor=b, index=\(n, k\), plane=b\}", text, re.MULTILINE)


def test_broken_ir_can_still_be_printed(body):
    del body.find(Loop)[0].blocks[0].ops[0]
    assert "dot <undefined>, %" in print_block(body)


def test_one_switch_prints_the_ir_after_every_pass(monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_DUMP", "1")
    tw.kernel(kernels.matmul.__wrapped__).source("sm_90a", *calls.matmul(64, 64, 64).arguments)
    printed = capsys.readouterr().err
    assert re.search(r"# matmul_kernel, lowered\n(.*\n)+ +for k from 0 to (.*\n)+ +acc.* = wgmma\(", printed)
    assert re.findall(r"# matmul_kernel(?:, compute)?, after (\w+)", printed) == [
        step.__name__ for steps in PASSES.values() for step in steps
    ]
