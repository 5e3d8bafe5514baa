"""Where a store is, what it leaves alone, and what it does about damage."""

import errno
import json
import pickle
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import tensorkeep
from tensorkeep import Conflict, Damaged, NotFound, StorageError, Store, TensorkeepError, Unsupported


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def test_the_default_location_is_fixed_when_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = Store()
    monkeypatch.chdir(tmp_path.parent)
    assert not contents(tmp_path)
    saved = store.save(1, "run")
    assert Store(tmp_path / ".tensorkeep").get("run") == pickle.loads(pickle.dumps(store)).get("run") == saved


def test_the_environment_names_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKEEP_STORE", "a/b")
    assert (Store().location, Store("c").location) == (str(tmp_path / "a/b"), str(tmp_path / "c"))
    monkeypatch.setenv("TENSORKEEP_STORE", "")
    assert Store().location == str(tmp_path / ".tensorkeep")


READS = [Store.checkpoints, Store.runs, Store.verify, Store.gc, lambda store: store.load("run")]


@pytest.mark.parametrize("call", READS)
def test_a_directory_that_is_not_a_store(tmp_path, call):
    (tmp_path / "model.pt").write_text("mine")
    with pytest.raises(NotFound, match="store") as caught:
        call(Store(tmp_path))
    assert str(tmp_path) in str(caught.value)
    assert contents(tmp_path) == {tmp_path / "model.pt": b"mine"}


@pytest.mark.parametrize("call", [*READS, lambda store: store.save(2, "run"), lambda store: store.remove("run")])
def test_a_store_of_a_newer_version(store, call):
    store.save(1, "run")
    marker = Path(store.location, "tensorkeep.json")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"version": 2}))
    before = contents(store.location)
    with pytest.raises(Unsupported, match="upgrade"):
        call(Store(store.location))
    assert contents(store.location) == before


@pytest.mark.parametrize("name", ["log", "log/train.txt", "packs/mine", "manifests/job.yaml", "tensorkeep.json"])
def test_taken_names_are_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(TensorkeepError, match=name.partition("/")[0]):
        Store(tmp_path).save(1, "run")
    assert contents(tmp_path) == before


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "events.out.tfevents.1").write_text("mine")
    store = Store(tmp_path)
    store.save(np.ones(3), "run")
    for name in ["packs/notes.txt", "packs/download.tmp", "manifests/.DS_Store", "log/README"]:
        (tmp_path / name).write_text("mine")
    store.remove("run")
    store.gc()
    assert store.verify().ok
    assert list(contents(tmp_path).values()).count(b"mine") == 5


@pytest.mark.parametrize("location", [".", "checkpoints"])
def test_git_ignores_the_store_and_nothing_else(tmp_path, location):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / location).mkdir(exist_ok=True)
    (tmp_path / location / "train.py").touch()
    Store(tmp_path / location).save(np.ones(3), "run")
    status = subprocess.check_output(["git", "status", "--porcelain", "-uall"], cwd=tmp_path, text=True)
    assert status == f"?? {Path(location, 'train.py')}\n"


@pytest.mark.slow
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.ecosystem)])
def test_a_flipped_bit_anywhere_never_yields_wrong_values(store, stride):
    shared = np.linspace(0, 1, 100, dtype=np.float32)
    store.save(shared, "run")
    state = {"w": shared, "b": np.arange(3), "n": 7}
    saved = store.save(state, "run")
    files = {path: data for path, data in contents(store.location).items() if data and path.name != "reserve"}
    refusals = 0
    for path, data in files.items():
        for offset, byte in list(enumerate(data))[::stride]:
            with path.open("r+b") as file:
                file.write(data[:offset] + bytes([byte ^ 1 << offset % 8]))
            try:
                np.testing.assert_equal(Store(store.location).load(saved), state)
            except TensorkeepError:
                refusals += 1
        path.write_bytes(data)
    assert refusals > 500 / stride


def damage(store):
    (pack,) = Path(store.location, "packs").iterdir()
    data = bytearray(pack.read_bytes())
    data[20] ^= 1
    pack.write_bytes(data)


def test_verify_names_the_damaged_and_a_new_save_heals_them(store):
    broken = store.save(np.arange(1000), "run")
    store.save("no tensors", "run")
    damage(store)
    report = store.verify()
    assert (report.ok, report.damaged) == (False, [broken])
    with pytest.raises(Damaged):
        store.load(broken)
    Store(store.location).save(np.arange(1000), "run")
    assert store.load(broken).tolist() == list(range(1000))


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        (NotFound, KeyError),
        (Unsupported, TypeError),
        (StorageError, OSError),
        (tensorkeep.RunTakenOver, Conflict),
        (Damaged, Exception),
        (tensorkeep.Mismatch, Exception),
    ],
)
def test_errors_have_their_bases_and_cross_processes(kind, base):
    error = pickle.loads(pickle.dumps(kind("cause\nhint: way out")))
    assert isinstance(error, base)
    assert isinstance(error, TensorkeepError)
    assert (type(error), str(error)) == (kind, "cause\nhint: way out")


def test_a_storage_error_has_errno_and_filename(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError) as caught:
        Store(tmp_path / "file").save(1, "run")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.errno, error.filename) == (errno.ENOTDIR, str(tmp_path / "file"))
    assert error.filename in str(error) == str(caught.value)


@pytest.mark.parametrize(
    "program", [[Path(sysconfig.get_path("scripts"), "tensorkeep")], [sys.executable, "-m", "tensorkeep"]]
)
def test_the_command(store, program):
    def run(*words):
        return subprocess.run([*program, "--store", store.location, *words], capture_output=True, text=True)

    saved = store.save(np.arange(1000), "run")
    assert [record["id"] for record in json.loads(run("ls", "run", "--json").stdout)] == [saved.id]
    damage(store)
    assert [run(*words).returncode for words in (["ls"], ["show", "none"], ["frob"], ["verify"])] == [0, 1, 2, 3]


def test_verify_names_the_tensor_and_repair_heals_it_from_a_copy(tmp_path):
    store = tensorkeep.Store(tmp_path / "store")
    saved = store.save({"weights": np.arange(9), "step": 3}, "run")
    shutil.copytree(store.location, tmp_path / "copy")
    next((tmp_path / "store" / "packs").iterdir()).unlink()

    assert store.verify().tensors == {saved.id: ["weights"]}
    assert store.repair().damaged == [saved]
    assert store.repair(tensorkeep.Store(tmp_path / "copy"), dry_run=True).ok
    assert not store.verify().ok
    assert store.repair(tmp_path / "copy").healed == [saved]
    assert store.load("run")["weights"].tolist() == list(range(9))
