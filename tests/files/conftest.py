import json
import os
import subprocess
import sys

import pytest

import tensorkeep


@pytest.fixture(autouse=True)
def own_surroundings(tmp_path, monkeypatch):
    """No test may use the store, the cache or the proxy of whoever runs it."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("TENSORKEEP_CACHE_SIZE", raising=False)
    monkeypatch.setenv("TENSORKEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TENSORKEEP_STORE", str(tmp_path / "store"))


@pytest.fixture
def store(tmp_path):
    return tensorkeep.Store(tmp_path / "store")


@pytest.fixture
def cli():
    """Runs a command, and returns what it prints as JSON."""

    def run(*words):
        done = subprocess.run([sys.executable, "-m", "tensorkeep", "--json", *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def contents():
    """The bytes of every file under a directory, by relative path."""
    return lambda root: {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def write_weights(tmp_path):
    """Writes a tensor file whose weight `w` is full of `value`, and returns its path."""
    import torch
    from safetensors.torch import save_file

    def write(name, value, **entries):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        save = save_file if path.suffix == ".safetensors" else torch.save
        save({"w": torch.full((500,), float(value)), **entries}, path)
        return path

    return write
