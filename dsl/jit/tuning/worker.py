"""The process in which trials run. A fault spoils a process's GPU for good, and a hang never ends; so both happen here.

The worker holds one object, and calls its methods on request. After any failure it is ended, since its memory can't be
trusted, and the next request starts another.
"""

import os
import pickle
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from tilewright.core.errors import Error

PATIENCE_SECONDS = 300.0


class TrialFailed(Error):
    """A request raised, crashed or hung."""


class Worker:
    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._subject: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._running:
            (process, connection), self._running, self._subject = self._running, None, None
            process.kill()
            process.communicate()
            connection.close()

    def hold(self, subject: Any) -> None:
        """Gives a worker a copy of `subject`, and calls its `open`, unless one has it already."""
        if not self._running:
            ours, theirs = Pipe()
            with theirs:
                # `multiprocessing` would run the user's script again, and a fork can't use the GPU.
                command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve({theirs.fileno()})"]
                env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], stdin=subprocess.PIPE)
            self._running = process, ours
        if subject is not self._subject:
            self.ask("open", subject)
            self._subject = subject

    def ask(self, method: str, argument: object, seconds: float = PATIENCE_SECONDS) -> Any:
        assert self._running
        process, connection = self._running
        try:
            connection.send_bytes(pickle.dumps((method, argument)))
            late = f"It had not ended after {seconds:.0f} s.", None
            failure, result = connection.recv() if connection.poll(seconds) else late
        except (EOFError, OSError):
            code = process.wait()
            failure = f"Its process {f'was killed by signal {-code}' if code < 0 else f'exited with {code}'}."
        if failure:
            self.close()
            raise TrialFailed(failure)
        return result


def serve(descriptor: int) -> None:
    # The input closes when the tuner dies, after which a hung trial must not keep the GPU.
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()
    connection = Connection(descriptor)
    subject: Any = None
    try:
        while True:
            message = connection.recv_bytes()
            try:
                method, argument = pickle.loads(message)
                if method == "open":
                    subject = argument
                    connection.send((None, subject.open()))
                else:
                    connection.send((None, getattr(subject, method)(argument)))
            except Error as error:
                connection.send((error.fact, None))
            except Exception as error:  # the driver's, torch's or a reference's
                connection.send((f"{type(error).__name__}: {error}".splitlines()[0], None))
    except (EOFError, OSError, KeyboardInterrupt):  # the tuner has gone
        os._exit(0)
