import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright.runtime.launcher import open_device


def test_code_objects_get_what_their_metadata_asks_for():
    checks = Path(__file__).with_name("code_objects_on_fake_hip.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", checks]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(bool(torch.version.hip), reason="This torch has a runtime.")
def test_no_runtime_is_loaded_on_behalf_of_a_torch_that_has_none(monkeypatch):
    properties = SimpleNamespace(gcnArchName="gfx950", multi_processor_count=256)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    with pytest.raises(tw.TargetError, match="no HIP runtime"):
        open_device.__wrapped__(torch.device("cuda", 0))
