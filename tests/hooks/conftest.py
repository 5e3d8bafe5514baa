import functools
import http.server
import logging
import os
import tempfile
import threading
from pathlib import Path

import pytest

import tensorkeep

# The libraries read these once, on import. Keras would write its settings into the home directory.
_keras_home = tempfile.TemporaryDirectory()
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "KERAS_BACKEND": "torch",
    "KERAS_HOME": _keras_home.name,
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Also moves into an empty directory."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tensorkeep.Store(tmp_path / "store")


@pytest.fixture
def track(store):
    runs = []

    def start(name="run", **options):
        runs.append(tensorkeep.track(name, store=store, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.fixture
def run(track, caplog):
    """Tracking turns its failures into warnings, so any warning fails the test."""
    started = track()
    yield started
    started.close()
    ours = [one for one in caplog.get_records("setup") + caplog.get_records("call") if one.name == "tensorkeep"]
    assert [one.getMessage() for one in ours if one.levelno >= logging.WARNING] == []


@pytest.fixture
def files_of(store, tmp_path):
    """The names and bytes of the files in a checkpoint, or at a path."""

    def read(source):
        if isinstance(source, tensorkeep.Checkpoint):
            source = store.export(source, os.path.join(tempfile.mkdtemp(dir=tmp_path), os.path.basename(source.path)))
        path = tmp_path / "work" / source
        if path.is_file():
            return {path.name: path.read_bytes()}
        return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}

    return read


@pytest.fixture
def served(tmp_path):
    """A directory, and the URL under which a server of our own offers it."""
    (directory := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def exported(store, tmp_path):
    """Exports the last save of a run to a new place, under the name that it was saved with."""

    def export(run):
        saved = run.outputs[-1]
        return str(store.export(saved, os.path.join(tempfile.mkdtemp(dir=tmp_path), os.path.basename(saved.path))))

    return export


@pytest.fixture
def snapshot(store):
    """Gives the directory in the hub's cache `cache` that a repository's main branch is read from."""

    def make(repository):
        folder = Path("cache", f"models--{repository.replace('/', '--')}")
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text("a" * 40)
        return str(folder / "snapshots" / ("a" * 40))

    return make
