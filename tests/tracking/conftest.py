import os
import subprocess
import sys

import pytest
from hooks.conftest import files_of, run, store, track  # noqa: F401
from writing.conftest import faults  # noqa: F401


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def launcher(store):  # noqa: F811
    return [sys.executable, "-m", "tensorkeep", "--store", store.location, "run"]


@pytest.fixture
def launch(launcher):
    """Runs `tensorkeep run` with these words, and checks its exit status."""

    def start(*words, status=0, stdin="", **variables):
        done = subprocess.run(
            [*launcher, *words], input=stdin, capture_output=True, text=True, timeout=200, env=os.environ | variables
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return start
