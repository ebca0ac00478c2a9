"""What a worker owes to any caller. Faults and hangs of whole cases are in tests/cli/test_submissions.py."""

import os
import signal
import subprocess
import sys

import pytest

from tilewright.runtime.worker import JobFailed, Worker


def test_a_process_lasts_until_a_job_fails_and_the_server_can_be_replaced():
    with Worker(600) as worker:
        first, server = worker.call(os.getpid), worker.call(os.getppid)
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(JobFailed, match="raised ValueError"):
            worker.call(int, "x")
        assert worker.call(os.getpid) != first and worker.call(os.getppid) == server
        worker.stop()
        os.kill(server, signal.SIGKILL)
        os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
        with pytest.raises(JobFailed, match="died: Killed"):
            worker.call(os.getpid)
        last = worker.call(os.getpid), worker.call(os.getppid)
    for pid in last:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_the_callers_script_runs_once(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from tilewright.runtime.worker import Worker\n"
        "print('started', flush=True)\n"
        "with Worker(600) as worker:\n"
        "    print(worker.call(abs, -3))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.split() == ["started", "3"] and "started" not in done.stderr
