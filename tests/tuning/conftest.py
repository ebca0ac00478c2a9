import pytest

from tilewright.scheduling import tuned_schedules


@pytest.fixture
def tuned_file(tmp_path, monkeypatch):
    """Where results go, in place of the file beside a kernel's source."""
    monkeypatch.setenv(tuned_schedules.VARIABLE, str(path := tmp_path / "my results.jsonl"))
    return path
