"""docs/surface.md is what is promised. `python -m tests.test_surface` prints its listing as the code now stands."""

import dataclasses
import inspect
import lzma
import re
import textwrap
from pathlib import Path

import msgpack
import typer

import tilewright as tw
from tilewright import checkpoints
from tilewright.cli import commands, evaluate, task
from tilewright.core.schedule import WORDS
from tilewright.dispatch.kernel import Kernel
from tilewright.dispatch.tuning import search
from tilewright.explain import Explanation
from tilewright.language.memory import Merges
from tilewright.language.tiles import Sorted, Tile
from tilewright.language.variables import TileVariable
from tilewright.runtime import build, cache
from tilewright.runtime.binary import Binary, EntryPoint
from tilewright.scheduling import tuned_schedules
from tilewright.simulator import Report
from tilewright.targets import TARGETS

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "surface.md").read_text(encoding="utf-8")
# Users meet these, but never name their classes.
OBJECTS = {
    "a kernel": Kernel,
    "a tile": Tile,
    "what sort and topk return": Sorted,
    "a tile variable": TileVariable,
    "tensor.at[...]": Merges,
    "what build returns": build.Build,
    "a launch": build.BuiltLaunch,
    **{f"a {kind.kind} argument": kind for kind in build.Argument.__args__},
    "what explain returns": Explanation,
    "what simulate returns": Report,
    "what tune returns": search.Tuning,
    "a trial": search.Trial,
}


def spelled(name, value):
    if not inspect.isfunction(value):
        return name
    parameters = [x for x in inspect.signature(value).parameters.values() if x.name != "self"]
    text = str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))
    return name + text.replace(repr(tw.NVFP4), "tw.NVFP4")


def members(kind):
    names = {*vars(kind), *(x.name for x in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()))}
    return [f"    .{spelled(name, getattr(kind, name, None))}" for name in sorted(names) if name[0] != "_"]


def listing():
    lines = []
    for prefix, module in ("tw", tw), ("tw.ops", tw.ops), ("tilewright.checkpoints", checkpoints):
        for name in module.__all__:
            value = getattr(module, name)
            is_made = inspect.isclass(value) and value is not tw.Tensor and not issubclass(value, Exception)
            lines.append(spelled(f"{prefix}.{name}", value.__init__ if is_made else value))
            lines += members(value) if inspect.isclass(value) else []
            lines += [f"    .{name}" for name in vars(tw.Error(""))] if value is tw.Error else []
    for title, kind in OBJECTS.items():
        lines += [title, *members(kind)]
    lines += [f"targets: {', '.join(TARGETS)}", f"a schedule's words: {', '.join(WORDS)}"]
    for name, command in typer.main.get_command(commands.app).commands.items():
        words = ("/".join(x.opts) if x.opts[0][0] == "-" else x.opts[0].upper() for x in command.params)
        lines.append(" ".join(["tilewright", name, *words]))
    return "".join(textwrap.fill(line, 116, subsequent_indent=8 * " ", break_on_hyphens=False) + "\n" for line in lines)


def test_the_page_lists_every_name_signature_and_option():
    assert re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1] == listing()


def test_the_page_lists_every_variable():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "dsl").rglob("*.py"))
    assert set(re.findall(r"^\| `(TILEWRIGHT_\w+)", PAGE, re.MULTILINE)) == set(
        re.findall(r'"(TILEWRIGHT_\w+)"', source)
    )


def test_the_page_gives_each_stored_formats_version():
    assert {name: int(number) for name, number in re.findall(r"^\| \[(.*?)\].* \| (\d+) \|", PAGE, re.MULTILINE)} == {
        "A cached build": cache.FORMAT,
        "Tuned schedules": tuned_schedules.FORMAT,
        "A problem's folder": task.FORMAT,
        "Results": evaluate.REPORT_FORMAT,
    }


def test_a_cached_build_of_format_1_is_this(tmp_path):
    record, path = ["key.xz", [b"code", "assembly", [["entry", [8, 4], 32, 16]], "compiler"]], tmp_path / "a" / "key.xz"
    binary = Binary(b"code", "assembly", (EntryPoint("entry", (8, 4), registers=32, spilled_bytes=16),), "compiler")
    cache.write(path, binary)
    assert cache.FORMAT == 1 and msgpack.unpackb(lzma.decompress(path.read_bytes())) == record
    assert cache.read(path) == binary


if __name__ == "__main__":
    print(listing(), end="")
