"""Runs plain functions as kernels, and checks that an error names the line marked `# here`."""

import inspect

import pytest

import tilewright as tw
from tilewright import language
from tilewright.checks import check_trace
from tilewright.interpret import interpret


def traced(function, /, *args, **kwargs):
    function = inspect.unwrap(function)
    binding = language.bind(function, args, kwargs)
    program = language.trace(function, binding)
    check_trace(program, values := binding.values(program))
    return program, values


def run(function, /, *args, **kwargs):
    """With tiles of 4, so that small tensors take several iterations and end in a partial tile."""
    interpret(*traced(function, *args, **kwargs), tile_size=4)


def assert_refused(function, /, *args, match, kind=tw.LanguageError, within=None, **kwargs):
    with pytest.raises(kind, match=match) as caught:
        run(function, *args, **kwargs)
    lines, first = inspect.getsourcelines(within or function)
    assert [caught.value.location.line] == [n for n, line in enumerate(lines, first) if "# here" in line]
    assert caught.value.location.file == inspect.getsourcefile(function)
    assert caught.value.remedy
