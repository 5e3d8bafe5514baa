"""How hooks go on and come off, whatever the library."""

import importlib
import inspect
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch

import tensorkeep
from tensorkeep.tracking import hooks, patch

LIBRARY = """
from pathlib import Path

class Model:
    def save(self, path, text="weights"):
        Path(path).write_text(text)
        return len(text)

    @classmethod
    def load(cls, *, source):
        model = cls()
        model.text = Path(source).read_text()
        return model

def save_twice(path, before=lambda: None):
    before()
    Model().save(path, "first")
    Model().save(path, f"second {path}")

async def save_later(path): ...
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Can be imported as `ownlib.io`. Hooks that the test adds are forgotten."""
    (tmp_path / "ownlib").mkdir()
    (tmp_path / "ownlib/__init__.py").touch()
    (tmp_path / "ownlib/io.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tensorkeep.tracking.run._added_hooks", [])
    yield lambda: importlib.import_module("ownlib.io")
    for name in ("ownlib", "ownlib.io"):
        sys.modules.pop(name, None)


@pytest.mark.ecosystem
def test_libraries_imported_after_tracking_began(store):
    script = Path(__file__).with_name("late_imports.py")
    done = subprocess.run([sys.executable, script, store.location], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["imported"] == []
    names = ["numpy.npy", "safetensors", "sklearn", "xgboost.json", "lightgbm", "torch", "keras.keras", "transformers"]
    assert report["outputs"] == [[name, name.partition(".")[0]] for name in [*names, "lightning.0", "lightning.1"]]
    assert report["resolved"]
    assert {function: status for function, status in report["hooks"].items() if status != "active"} == {}


def hooked_so_far():
    """The functions behind the hooks, of the libraries that this process has imported."""
    places = (hook.function.split(":") for hook in hooks.ALL if not hook.optional)
    return [patch.find(sys.modules[module], name)[2] for module, name in places if module in sys.modules]


def test_close_restores_everything(track):
    def snapshot():
        functions = [
            (one, getattr(one, "__code__", None), dict(getattr(one, "__dict__", {}))) for one in hooked_so_far()
        ]
        return functions, list(sys.meta_path)

    before = snapshot()
    with track() as run:
        assert snapshot() != before
    assert snapshot() == before
    torch.save(torch.nn.Linear(1, 1), "model.pt")
    assert run.outputs == []


@pytest.mark.parametrize(("module", "name"), [(torch, "save"), (joblib, "load"), (np, "save"), (pickle, "dump")])
def test_hooked_functions_look_the_same(track, module, name):
    def looks():
        function = getattr(module, name)
        return inspect.signature(function), function.__name__, function.__module__, function.__doc__, repr(function)

    before, pickled = looks(), pickle.dumps(getattr(module, name))
    track()
    assert looks() == before
    assert pickle.dumps(getattr(module, name)) == pickled
    assert pickle.loads(pickled) is getattr(module, name)


def test_hooked_builtin_does_not_become_a_method(run):
    class Serializer:
        dump = pickle.dump

    with open("a.pkl", "wb") as file:
        Serializer().dump(torch.nn.Linear(1, 1), file)
    assert [one.name for one in run.outputs] == ["a.pkl"]


def test_tracking_again_records_once(track):
    first, second = track("first"), track("second")
    torch.save(torch.nn.Linear(1, 1), "a.pt")
    assert (len(first.outputs), len(second.outputs)) == (0, 1)


@pytest.mark.parametrize("order", ["import, hook, track", "hook, track, import", "track, import, hook"])
def test_add_hook(library, track, files_of, order):
    for step in order.split(", "):
        if step == "import":
            own = library()
        elif step == "track":
            run = track()
        else:
            tensorkeep.add_hook("ownlib.io:Model.save", saves="path")
            tensorkeep.add_hook("ownlib.io:Model.load", loads="source")
    assert own.Model().save("a.txt") == 7
    loaded = own.Model.load(source="a.txt")
    [saved] = run.outputs
    assert (saved.framework, files_of(saved)) == ("ownlib", {"a.txt": b"weights"})
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]


def test_threads_inside_nested_hooks_at_once(library, run, files_of):
    tensorkeep.add_hook("ownlib.io:Model.save", saves="path")
    tensorkeep.add_hook("ownlib.io:save_twice", saves="path")
    own, names, together = library(), [f"{number}.txt" for number in range(8)], threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: own.save_twice(name, together.wait), names))
    saved = sorted(run.outputs, key=lambda one: one.name)
    assert [files_of(one) for one in saved] == [{name: f"second {name}".encode()} for name in names]


@pytest.mark.parametrize(
    ("function", "parameter", "reason"),
    [
        ("ownlib.io:_renamed", "path", "_renamed"),
        ("ownlib._moved:save", "path", "no module"),
        ("ownlib.io:save_twice", "file", "no parameter 'file'"),
        ("ownlib.io:Model", "path", "not a function"),
        ("ownlib.io:save_later", "path", "returns before"),
    ],
)
def test_hook_that_does_not_fit_is_reported(library, track, caplog, function, parameter, reason):
    tensorkeep.add_hook(function, saves=parameter)
    tensorkeep.add_hook("ownlib.io:Model.save", saves="path")
    run = track()
    assert run.hooks[function] == "waiting"
    library().Model().save("a.txt")
    assert run.hooks[function].startswith("failed: ")
    assert reason in run.hooks[function]
    assert caplog.text.count(f"calls of {function} are not tracked") == 1
    assert [one.name for one in run.outputs] == ["a.txt"]


def test_library_that_renamed_a_private_method(track, monkeypatch, caplog):
    monkeypatch.delattr(joblib._store_backends.StoreBackendMixin, "dump_item")
    run = track()
    joblib.dump(torch.nn.Linear(1, 1), "a.joblib")
    failed = [function for function, status in run.hooks.items() if status.startswith("failed")]
    assert failed == ["joblib._store_backends:StoreBackendMixin.dump_item"]
    assert failed[0] in caplog.text
    assert len(run.outputs) == 1
