"""A kernel follows the values and helpers that it captures, and is traced from the source that Python compiled."""

import concurrent.futures
import contextvars
import dataclasses
import decimal
import gc
import linecache
import logging
import os
import re
import sys
import threading
import types
import warnings
import weakref

import pytest
import torch

import tilewright as tw
from tests.language import kinds_of_state as kinds
from tilewright import language
from tilewright.ops.activations import Fusion

FACTOR = 2
SOURCE = "import tilewright as tw\n@tw.kernel\ndef fill(y):\n    for m in tw.grid(1):\n        y[m] = 2 + y[m]\n"


def scaled(x):
    return x * FACTOR


@dataclasses.dataclass
class Settings:
    factor: float


@pytest.fixture
def traces(monkeypatch):
    """The programs that are traced, by weak reference."""
    found, trace = [], language.trace

    def noted(*arguments):
        found.append(weakref.ref(program := trace(*arguments)))
        return program

    monkeypatch.setattr(language, "trace", noted)
    return found


@pytest.fixture
def load(tmp_path):
    """Runs source as a module, and afterwards puts back the process's state that the kinds change."""

    def run(text):
        (path := tmp_path / "module.py").write_text(text := kinds.PRELUDE + text)
        exec(compile(text, path, "exec"), space := {"__name__": "module", "__file__": str(path)})
        return space

    with decimal.localcontext(), torch.enable_grad():
        yield run
    torch.set_default_dtype(torch.float32)
    torch.backends.cudnn.benchmark = False
    os.environ.pop("KIND_OF_STATE", None)
    sys.modules.pop("kind_of_state", None)


def result_of(kernel, *args, **kwargs):
    kernel(y := torch.ones(1, dtype=torch.float32), *args, **kwargs)
    return y.item()


def kernel_text(expression, constants=""):
    return f"\n@tw.kernel\ndef kernel(y{constants}):\n for i in tw.grid(1):\n  y[i] = y[i] * ({expression})\n"


@pytest.mark.parametrize("kind", kinds.WATCHED)
def test_a_change_is_seen_and_nothing_else_is_traced_again(kind, load, traces):
    definition, expression, change = kinds.WATCHED[kind]
    space = load(definition + kernel_text(expression))
    assert [result_of(space["kernel"]), result_of(space["kernel"]), len(traces)] == [2, 2, 1]
    exec(change, space)
    assert [result_of(space["kernel"]), result_of(space["kernel"]), len(traces)] == [3, 3, 2]


@pytest.mark.parametrize("kind", [name for name, (_, text, _) in kinds.WATCHED.items() if re.search(r"\bo\b", text)])
def test_a_change_in_a_constant_is_seen(kind, load):
    definition, expression, change = kinds.WATCHED[kind]
    space = load(definition + kernel_text(expression, ", *, o"))
    if isinstance(space["o"], torch.Tensor):
        with pytest.raises(tw.ArgumentError, match="is a tensor"):
            result_of(space["kernel"], o=space["o"])
        return
    assert result_of(space["kernel"], o=space["o"]) == 2
    exec(change, space)
    assert result_of(space["kernel"], o=space["o"]) == 3


@pytest.mark.parametrize("kind", kinds.WATCHED)
def test_a_helper_with_no_source_sees_a_change_or_is_refused(kind, load):
    definition, expression, change = kinds.WATCHED[kind]
    space = load(f"{definition}\nexec({f'def helper(x): return x * ({expression})'!r})" + kernel_text("helper(y[i])"))
    try:
        assert result_of(space["kernel"]) == 2
    except tw.LanguageError as error:
        assert "can't be watched" in error.fact and error.location.file == space["__file__"]
        return
    exec(change, space)
    assert result_of(space["kernel"]) == 3


@pytest.mark.parametrize("is_in_grid", [False, True])
@pytest.mark.parametrize("kind", kinds.REFUSED)
def test_a_read_that_cannot_be_repeated_is_refused_at_its_line(kind, is_in_grid, load):
    lines = ["for i in tw.grid(1):", " y[i] = s"]
    lines.insert(is_in_grid, f"{' ' * is_in_grid}s = {kinds.REFUSED[kind]}  # here")
    space = load(kinds.REFUSED_PRELUDE + "@tw.kernel\ndef kernel(y):\n " + "\n ".join(lines))
    with pytest.raises(tw.LanguageError) as caught:
        result_of(space["kernel"])
    assert "# here" in linecache.getline(caught.value.location.file, caught.value.location.line)
    assert caught.value.remedy


@pytest.mark.parametrize("expression", kinds.CONSTANT)
def test_libraries_may_compute_constants(expression, load, traces):
    kernel = load(kernel_text(expression))["kernel"]
    assert [result_of(kernel), result_of(kernel), len(traces)] == [2, 2, 1]


@pytest.mark.parametrize("head", ["if count:", "for _ in tw.loop(tw.each(count)):"])
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("kind", kinds.CHANGES)
def test_a_change_of_state_under_run_time_control_is_refused(kind, is_captured, head, load):
    definition, change, expression = kinds.CHANGES[kind]
    outer, inner = (definition, "pass") if is_captured else ("pass", definition or "pass")
    start = "global alias" if is_captured else "pass"
    text = f"{outer}\n@tw.kernel\ndef kernel(y, count):\n {start}\n for i in tw.grid(1):\n  {inner}\n  {head}\n"
    space = load(kinds.CHANGES_PRELUDE + text + f"   {change}\n  y[i] = {expression}\n")
    with pytest.raises(tw.LanguageError, match="is changed|is advanced|advances|changes Python|can't be watched"):
        result_of(space["kernel"], 0)


@pytest.mark.parametrize(
    "kind",
    [
        *("namespace", "setattr", "instance's dict", "inherited slot", "function", "list", "list from a call"),
        *("UserDict", "OrderedDict", "defaultdict", "deque", "bytearray", "ndarray", "tensor", "iterator"),
        *("generator", "counter", "iterator's class", "seeded generator", "numpy's generator"),
    ],
)
def test_a_loop_may_change_what_its_own_iteration_made(kind, load, traces):
    definition, change, expression = kinds.CHANGES[kind]
    text = "def plain(y, count):\n for i in tw.grid(1):\n  total = 0\n  for _j in tw.loop(tw.each(count)):\n"
    space = load(kinds.CHANGES_PRELUDE + text + f"   {definition}; {change}; total += {expression}\n  y[i] = total")
    kernel = tw.kernel(space["plain"])
    results = [result_of(kernel, 3), result_of(kernel, 3)]
    space["tw"] = types.SimpleNamespace(grid=range, loop=range, each=int)
    assert results == pytest.approx([result_of(space["plain"], 3)] * 2) and len(traces) == 1


def test_a_branch_between_like_objects_is_refused_once_they_differ():
    one, other = Settings(2), Settings(2)

    @tw.kernel
    def kernel(y, flag):
        for i in tw.grid(1):
            settings = one
            if flag:
                settings = other
            y[i] = settings.factor

    assert result_of(kernel, 1) == 2
    other.factor = 3
    with pytest.raises(tw.LanguageError, match="settings differs between the branches"):
        result_of(kernel, 1)


def test_a_kernels_own_defaults_are_followed():
    @tw.kernel
    def kernel(y, factor=1, *, offset=1):
        for i in tw.grid(1):
            y[i] = factor * 10 + offset

    assert result_of(kernel) == 11
    kernel.__wrapped__.__defaults__, kernel.__wrapped__.__kwdefaults__ = (2,), {"offset": 3}
    assert result_of(kernel) == 23


def test_python_before_the_grid_may_fill_a_cache(traces):
    cache = {}

    @tw.kernel
    def kernel(y):
        if "factor" not in cache:
            cache["factor"] = 2
        for i in tw.grid(1):
            y[i] = cache["factor"]

    assert [result_of(kernel) for _ in range(4)] == [2] * 4 and len(traces) == 2


def test_output_is_made_once_and_is_not_watched(caplog, capsys, traces):
    logger, settings = logging.getLogger("kernel"), Settings(1)

    @tw.kernel
    def kernel(y):
        for i in tw.grid(1):
            logger.warning("%s", settings)
            print(settings)
            warnings.warn("traced", stacklevel=1)
            y[i] = 2

    with pytest.warns(UserWarning, match="traced"):
        result_of(kernel)
    settings.factor = 2
    assert [result_of(kernel), len(traces)] == [2, 1]
    assert [(x.funcName, x.message) for x in caplog.records] == [("kernel", "Settings(factor=1)")]
    assert capsys.readouterr().out == "Settings(factor=1)\n"


def test_only_what_was_read_of_a_large_object_counts(traces):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4, eps=2.0))
    model.lock, vocabulary = threading.Lock(), {str(i): i for i in range(1000)}

    def last_eps(layers):
        *_, norm = layers
        return norm.eps

    @tw.kernel
    def kernel(y):
        for i in tw.grid(1):
            y[i] = last_eps(model) * vocabulary["1"]

    assert result_of(kernel) == 2
    model[0].weight.data += 1
    model[1].bias, vocabulary["2"] = None, 0
    assert [result_of(kernel), len(traces)] == [2, 1]


@tw.kernel
def configured(y, *, settings=None, act=None, fusion=None):
    for i in tw.grid(1):
        y[i] = settings.factor if settings else act(y[i]) if act else fusion.tiles(y, None, [], i)[0][1]


def test_constants_made_afresh_and_earlier_states_reuse_their_traces(traces):
    def times(factor):
        return lambda x: x * factor

    kernel = tw.kernel(configured.__wrapped__)
    for factor in 2, 3, 2, 3:
        assert result_of(kernel, settings=Settings(factor)) == factor
        assert result_of(kernel, act=times(factor)) == factor
        assert result_of(kernel, fusion=Fusion(times(factor))) == factor
    assert len(traces) == 6


def test_old_traces_and_captured_objects_are_let_go(traces, monkeypatch):
    monkeypatch.setattr(sys.modules["tilewright.dispatch.kernel"], "TRACES_KEPT", 3)
    kernel, settings = tw.kernel(configured.__wrapped__), [Settings(factor) for factor in range(8)]
    references = [*map(weakref.ref, settings)]
    while settings:
        result_of(kernel, settings=settings.pop())
    gc.collect()
    assert [trace() is not None for trace in traces] == [False] * 5 + [True] * 3
    assert not any(reference() for reference in references)
    for factor in range(5):
        kernel.source("gfx950", torch.ones(1), settings=Settings(factor))
    assert len(kernel._lowered) == 3


def test_each_thread_sees_its_own_state(traces):
    factor = contextvars.ContextVar("factor")

    @tw.kernel
    def kernel(y):
        for i in tw.grid(1):
            y[i] = factor.get()

    def work(number):
        factor.set(number)
        return {result_of(kernel) for _ in range(20)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{0}, {1}, {2}, {3}]
    assert len(traces) == 4


def test_the_source_and_the_simulator_follow_a_change():
    settings = Settings(1234)
    for _ in range(2):
        configured.simulate("sm_90a", y := torch.ones(1), settings=settings)
        assert y.item() == settings.factor and str(settings.factor) in configured.source("gfx950", y, settings=settings)
        settings.factor = 4321


def test_a_kernel_follows_what_it_captures(monkeypatch, traces):
    number, items, settings, module, tensor = 1, [1], Settings(1), types.ModuleType("options"), torch.ones(1)
    module.factor = 1

    @tw.kernel
    def kernel(y):
        for m in tw.grid(1):
            y[m] = scaled(number * items[0] * settings.factor * module.factor * tensor.item())

    def result():
        kernel(y := torch.zeros(1))
        return y.item()

    assert [result(), result(), len(traces)] == [2, 2, 1]
    number = 2
    assert result() == 4
    items[0] = 2
    assert result() == 8
    settings.factor = 2
    assert result() == 16
    module.factor = 2
    assert result() == 32
    tensor += 1
    assert result() == 64
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert result() == 96
    monkeypatch.setitem(globals(), "scaled", lambda x: -x)
    assert [result(), len(traces)] == [-32, 8]


def define(file):
    exec(compile(SOURCE, file, "exec"), space := {"__name__": "__main__"})
    return space["fill"]


def test_a_kernel_in_a_notebook_cell(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SOURCE), None, SOURCE.splitlines(True), "<cell 1>"))
    define("<cell 1>")(y := torch.zeros(1))
    assert y.item() == 2


def test_missing_or_edited_source_is_refused(tmp_path):
    with pytest.raises(tw.LanguageError, match="source of fill can't be found"):
        define("<stdin>")(torch.zeros(1))
    (path := tmp_path / "edited.py").write_text(SOURCE.replace("2 +", "2 -"))
    with pytest.raises(tw.LanguageError, match="changed since it was imported"):
        define(str(path))(torch.zeros(1))
