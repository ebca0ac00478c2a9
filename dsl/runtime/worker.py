"""Runs jobs in another process, since a fault spoils a process's GPU for good, and a hang never ends.

    with Worker(timeout=180) as worker:
        worker.call(check, problem, case, device)  # its result; or a tw.Error, whatever went wrong

One process serves job after job, and keeps its compiled kernels, until it dies, overruns or may have a damaged GPU
context. The next is forked from a server that has imported torch and never opened a GPU. That server is not
`multiprocessing`'s, whose processes would run the user's script again.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from tilewright.core.errors import Error, TargetError

T = TypeVar("T")

_EXIT_SECONDS = 5
_COMMANDS = Path(__file__).parents[1] / "cli"  # whose frames tell an author nothing


class JobFailed(Error):
    """A job raised an exception, crashed or hung."""


class Worker:
    """With a timeout of zero, jobs run in this process, where a debugger can reach them. `remedy` is for a late one."""

    def __init__(self, timeout: float, remedy: str = "") -> None:
        self._timeout, self._remedy = timeout, remedy
        self._server: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._running: tuple[int, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._stop_server()

    def call(self, function: Callable[..., T], *args: object, timeout: float | None = None) -> T:
        """The function, its arguments and its result are pickled."""
        outcome: T | Error
        if self._timeout:
            outcome = self._ask(pickle.dumps((function, args)), timeout or self._timeout)
        else:
            outcome = _attempt(function, *args)
        if isinstance(outcome, JobFailed | TargetError):  # a GPU's fault sticks to its context
            self.stop()
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def stop(self) -> int:
        """Ends the process, with any compiler that it started, and gives its exit code. The next job gets another."""
        if not (self._running and self._server):
            return 0
        (pid, pipe), control, self._running = self._running, self._server[1], None
        with pipe, contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        with contextlib.suppress(EOFError, ConnectionError):
            if control.poll(_EXIT_SECONDS):
                return int(control.recv())
        return self._stop_server()  # it has died, or waits for a process that a driver won't let go

    def _stop_server(self) -> int:
        if not self._server:
            return 0
        (process, control), self._server = self._server, None
        with control:
            process.kill()
        return process.wait()

    def _ask(self, job: bytes, timeout: float) -> Any:
        if self._server and self._server[1].poll():  # the process has died since the last job
            self.stop()
        _, control = self._server = self._server or _start_server()
        with contextlib.suppress(EOFError, ConnectionError):
            _, pipe = self._running = self._running or _fork(control)
            pipe.send_bytes(job)
            # The process's own children may hold the pipe open after it has died.
            if not wait([pipe, control], timeout):
                return JobFailed(f"No result came in {timeout:.0f} s.", self._remedy)
            if pipe.poll():
                return pipe.recv()
        code = self.stop() if self._running else self._stop_server()
        return JobFailed(f"Its process {f'died: {signal.strsignal(-code)}' if code < 0 else f'exited with {code}'}.")


def _start_server() -> tuple[subprocess.Popen[bytes], Connection]:
    """Its output goes to standard error, so that what a submission prints can't pass for a result."""
    ours, theirs = Pipe()
    with theirs:
        script = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve({theirs.fileno()})"
        command, fds = [sys.executable, "-u", "-c", script, *sys.path], [theirs.fileno()]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=fds, start_new_session=True), ours


def _fork(control: Connection) -> tuple[int, Connection]:
    ours, theirs = Pipe()
    with theirs:
        send_handle(control, theirs.fileno(), 0)
    return ours.recv(), ours


def serve(descriptor: int) -> None:
    """The server: for each pipe that it is sent, forks a process, and answers with that one's exit code."""
    control = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(control)) as pipe:
                if not (pid := os.fork()):
                    _work(pipe, control)
            control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _work(pipe: Connection, control: Connection) -> NoReturn:
    def follow_caller() -> None:
        """A hung kernel must not keep the GPU after the caller was killed, which closes `control`."""
        control.poll(None)
        os.killpg(0, signal.SIGKILL)

    def run(job: bytes) -> object:
        function, args = pickle.loads(job)
        return function(*args)

    os.setsid()
    faulthandler.enable()
    threading.Thread(target=follow_caller, daemon=True).start()
    pipe.send(os.getpid())
    while True:
        pipe.send(_attempt(run, pipe.recv_bytes()))


def _attempt(function: Callable[..., T], *args: object) -> T | Error:
    """Errors come back in a class that can be pickled."""
    try:
        return function(*args)
    except Error as error:
        return (TargetError if isinstance(error, TargetError) else Error)(error.fact, error.remedy, error.location)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        shown = [x for x in frames if x.filename != __file__ and Path(x.filename).parent != _COMMANDS]
        return JobFailed(f"It raised {type(error).__name__}: {error}", "".join(traceback.format_list(shown)))
