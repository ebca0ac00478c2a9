"""The code in the manual runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.runtime.kernels import matmul, operands

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])}
# test_readme.py, checkpoints/test_smollm2.py, ops/test_custom.py, cli/conftest.py and export/test_command.py run these.
RUN_ELSEWHERE = {"README.md", "models.md", "ops.md", "problems.md", "submissions.md"}


def blocks(page):
    found = re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [block for block in found if ".tune(" not in block]  # timing needs a GPU: see tests/tuning


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in RUN_ELSEWHERE])
def test_a_pages_code_runs_in_order(page, tmp_path, monkeypatch):
    """Reference pages take the README's names for granted. The tutorial and the recipes take nothing."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    (tmp_path / "page.py").write_text("\n\n".join(blocks(page)), encoding="utf-8")
    given = {"torch": torch, "tw": tw, "matmul": tw.kernel(matmul), **dict(zip("abc", operands(64, 64, 64)))}
    try:
        runpy.run_path(str(tmp_path / "page.py"), {} if page in ("tutorial.md", "recipes.md") else given)
    finally:
        tw.set_batch_invariant(False)


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / (file or page)
        assert path.exists(), file
        assert not anchor or anchor in anchors(path), f"{file}#{anchor}"
