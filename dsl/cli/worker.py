"""Runs cases in another process, so that a crash or a hang fails one case alone.

    with Worker(timeout=180) as worker:
        worker.call(check, problem, case, device)  # its result; or a tw.Error, whatever went wrong

One process serves case after case, and keeps its compiled kernels, until it dies, overruns or may have a damaged GPU
context. The next is forked from a server that has imported torch and never opened a GPU, which takes milliseconds.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self, TypeVar

from tilewright.core.errors import Error, TargetError

T = TypeVar("T")

_EXIT_SECONDS = 5
_OUR_FOLDER = Path(__file__).parent


class CaseFailed(Error):
    """A case raised an exception, crashed or hung."""


class Worker:
    """With a timeout of zero, calls run in this process, where a debugger can reach them."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop(0 if kind else _EXIT_SECONDS)

    def call(self, function: Callable[..., T], *args: object) -> T:
        """The function, its arguments and its result are pickled."""
        outcome: T | Error = self._ask(function, args) if self._timeout else _attempt(function, args)
        if isinstance(outcome, CaseFailed | TargetError):  # a GPU's fault sticks to its context
            self._stop(0)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def _ask(self, function: Callable[..., Any], args: tuple[object, ...]) -> Any:
        if self._running and not self._running[0].is_alive():
            self._stop(0)
        process, pipe = self._running = self._running or _start()
        pipe.send((function, args))
        # The process's own children may hold the pipe open after it has died.
        if not wait([pipe, process.sentinel], self._timeout):
            return CaseFailed(f"No result came in {self._timeout:g} s.", "If it is only slow, give a longer --timeout.")
        with contextlib.suppress(EOFError, ConnectionError):
            if pipe.poll():
                return pipe.recv()
        process.join(_EXIT_SECONDS)
        code = process.exitcode or 0
        return CaseFailed(f"Its process {f'died: {signal.strsignal(-code)}' if code < 0 else f'exited with {code}'}.")

    def _stop(self, patience: float) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()
            process.join(patience)
            assert process.pid
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
            process.kill()
            process.join(_EXIT_SECONDS)


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, dict(os.environ)))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.setsid()
    os.environ.clear()  # the server's may be older than the command's
    os.environ.update(environment)
    os.dup2(2, 1)  # what a submission prints must not pass for a result
    sys.stdout = sys.stderr
    faulthandler.enable()
    threading.Thread(target=_follow_parent, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_attempt(*pipe.recv()))


def _follow_parent() -> None:
    """A hung kernel must not keep the GPU after the command was killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _attempt(function: Callable[..., T], args: tuple[object, ...]) -> T | Error:
    """Errors come back as text in a class that can be pickled."""
    try:
        return function(*args)
    except Error as error:
        return (TargetError if isinstance(error, TargetError) else Error)(str(error))
    except (Exception, SystemExit) as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if Path(x.filename).parent != _OUR_FOLDER]
        return CaseFailed(f"It raised {type(error).__name__}: {error}", "".join(traceback.format_list(frames)))
