import pytest

from tests.support import calls
from tilewright import language


@pytest.fixture
def body():
    """A fresh trace of `gemm`, which has a loop and a branch."""
    call = calls.gemm(16, 16, 16)
    function = call.kernel.__wrapped__
    return language.trace(function, language.bind(function, call.arguments, {})).body
