import runpy
import warnings

import pytest
import torch

import tilewright as tw
from tests.runtime.kernels import scaling
from tests.runtime.lines import places_of

pytestmark = pytest.mark.filterwarnings("ignore:scale is built from your edit")


def build(factor, arch="gfx950"):
    return scaling(factor).build(arch, torch.empty(64), torch.empty(64)).launches[0].binary


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_EDITS", str(tmp_path / "my edits"))
    return tmp_path / "my edits"


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_an_edit_is_built_in_place_of_its_own_source_alone(arch, folder, monkeypatch):
    original = build(2.5, arch)
    (path,) = (folder / arch).iterdir()
    edit = b"\xef\xbb\xbf" + path.read_bytes().replace(b"2.5", b"3.5").replace(b"\n", b"\r\n")  # as Notepad saves it
    path.write_bytes(edit)
    with pytest.warns(UserWarning, match=path.name):
        edited = build(2.5, arch)
    assert original != edited == build(3.5, arch)
    assert path.read_bytes() == edit and len(list(path.parent.iterdir())) == 2
    monkeypatch.delenv("TILEWRIGHT_EDITS")
    assert build(2.5, arch) == original


def test_an_edit_outlives_a_move_of_its_kernel_within_its_file(folder, tmp_path):
    def built(above):
        path = tmp_path / f"{len(above)}.py"
        path.write_text(f"{above}def scale(x, y):\n for i in tw.grid(*x.shape):\n  y[i] = x[i] * 2.5")
        kernel = tw.kernel(runpy.run_path(str(path), {"tw": tw})["scale"])
        return kernel.build("gfx950", torch.empty(64), torch.empty(64)).launches[0].binary

    original = built("")
    with warnings.catch_warnings(action="error"):
        assert built("\n") == original
    (path,) = folder.glob("*/*")
    path.write_text(path.read_text().replace("2.5f", "3.5f"))
    assert original != built("\n\n") == build(3.5)


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_folder_holds_the_file_that_line_information_names(is_edited, folder):
    binary = build(2.5, "sm_90a")
    if is_edited:
        (path,) = folder.glob("*/*")
        path.write_text(path.read_text().replace("# ---- Kernels ----", "# Mine.\n" * 7))
        binary = build(2.5, "sm_90a")
    ((name, line),) = places_of(binary, "FMUL")
    (found,) = folder.rglob(name)
    assert "* Float32(2.5)" in found.read_text().splitlines()[line - 1]


@pytest.mark.parametrize(
    ("spoil", "fact"),
    [
        (lambda text: text + b"no_such_name x;", "no_such_name"),
        (lambda text: text.replace(b"scale_kernel(", b"scale_kernel(int more, "), "take parameters of"),
        (lambda text: text.decode().encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_edit_is_named(spoil, fact, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    build(2.5)
    (path,) = folder.glob("*/*")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(tw.TargetError, match=fact) as caught:
        build(2.5)
    assert str(path) in str(caught.value) and "report" not in str(caught.value)
