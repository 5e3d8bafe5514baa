import os

import pytest

import tensorkeep

# The libraries read these once, on import.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Also moves into the directory that holds it."""
    monkeypatch.chdir(tmp_path)
    return tensorkeep.Store(tmp_path / "store")
