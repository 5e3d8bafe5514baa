"""Fixtures for all tests. Being here, it also puts `tests/` on the import path."""

import subprocess
import sys
import textwrap

import pytest

import tensorkeep


@pytest.fixture(autouse=True)
def no_default_store(monkeypatch):
    """A test must never reach the store of whoever runs it."""
    monkeypatch.delenv("TENSORKEEP_STORE", raising=False)


@pytest.fixture
def store(tmp_path):
    return tensorkeep.Store(tmp_path / "store")


@pytest.fixture
def python(tmp_path):
    """Runs the given pieces of code as one script in a new process, in `tmp_path`, and checks its exit status."""

    def run(*pieces, status=0, **options):
        script = tmp_path / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, pieces)))
        command = [sys.executable, script]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
