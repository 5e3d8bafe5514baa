"""What scripts do to a file around its save."""

import io
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from tracked_models import LARGE, names, value_of, values, weights


@pytest.mark.parametrize("move", [os.rename, os.replace, shutil.move, lambda old, new: Path(old).replace(new)])
def test_temporary_name(run, store, move):
    torch.save(weights(1), "part.tmp")
    move("part.tmp", "step_7.pt")
    [saved] = run.outputs
    assert (saved.name, saved.step, saved.path) == ("step_7.pt", 7, os.path.abspath("step_7.pt"))
    assert values(store, [saved]) == [1]


def test_temporary_directory(run):
    os.mkdir("tmp")
    torch.save(weights(1), "tmp/a.pt")
    with pytest.warns(UserWarning, match="distributed"):
        dcp.save(weights(2), checkpoint_id="tmp/sharded")
    os.rename("tmp", "done")
    assert [one.path for one in run.outputs] == [os.path.abspath(path) for path in ("done/a.pt", "done/sharded")]


@pytest.mark.parametrize("while_open", [False, True])
def test_open_temporary_file(run, store, while_open):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        torch.save(weights(1), file)
        if while_open:
            os.replace(file.name, "a.pt")
    if not while_open:
        os.replace(file.name, "a.pt")
    assert (names(run.outputs), values(store, run.outputs)) == (["a.pt"], [1])


def test_one_temporary_name_for_every_save(run, store):
    for value in range(4):
        torch.save(weights(value), "a.tmp")
        os.replace("a.tmp", "a.pt")
    assert (names(run.outputs), values(store, run.outputs)) == (["a.pt"] * 4, [None, None, 2, 3])


def test_failed_rename_changes_nothing(run):
    torch.save(weights(1), "a.pt")
    with pytest.raises(FileNotFoundError):
        os.rename("a.pt", "missing/b.pt")
    assert names(run.outputs) == ["a.pt"]


@pytest.mark.parametrize("size", [4, LARGE])
def test_overwritten_or_deleted_at_once(track, store, size):
    run = track(keep="all")
    torch.save(weights(1, size), "a.pt")
    torch.save(weights(2, size), "a.pt")
    Path("a.pt").write_bytes(b"something else")
    torch.save(weights(3, size), "a.pt")
    os.remove("a.pt")
    assert values(store, run.outputs) == [1, 2, 3]


def test_open_file_is_recorded_when_complete(run, files_of):
    with open("a.pt", "wb") as file:
        torch.save(weights(1), file)
        assert run.outputs == []
        file.write(b"trailer")
    [saved] = run.outputs
    assert files_of(saved) == files_of("a.pt")


def test_closed_file_is_recorded_though_the_script_only_computes(run, store):
    with open("a.pt", "wb") as file:
        torch.save(weights(1), file)
    while not run._observer.recorder.tracker.outputs().strip("[]"):
        time.sleep(0.05)
    assert value_of(store.load("run/a.pt")) == 1


def test_save_that_raised(run):
    broken = weights(1) | {"unpicklable": (one for one in ())}
    with pytest.raises(TypeError):
        torch.save(broken, "a.pt")
    with open("b.pt", "wb") as file, pytest.raises(TypeError):
        torch.save(broken, file)
    assert run.outputs == []


def test_buffer_is_reported_once(track, caplog):
    run = track()
    for _ in range(2):
        torch.save(weights(1), buffer := io.BytesIO())
        Path("a.pt").write_bytes(buffer.getvalue())
    assert run.outputs == []
    assert caplog.text.count("saved into a BytesIO, which cannot be tracked") == 1


def test_dataset_of_small_files(run):
    for number in range(100):
        torch.save({"image": torch.zeros(2), "label": number, "weight": torch.ones(1)}, f"{number}.pt")
    assert [torch.load(f"{number}.pt")["label"] for number in range(100)] == list(range(100))
    assert (run.inputs, run.outputs) == ([], [])


def test_model_with_the_keys_of_earlier_data(run):
    for number, value in enumerate([torch.zeros(2), {}, {"x": 1}, weights(1), torch.nn.ReLU()]):
        torch.save({"net": value}, f"{number}.pt")
    assert names(run.outputs) == ["3.pt", "4.pt"]


def _save_atomically(name):
    with open(f"{name}.tmp", "wb") as file:
        torch.save(weights(2), file)
    os.replace(f"{name}.tmp", f"{name}.pt")


def test_forked_workers(run, store):
    torch.save(weights(1), "base.pt")
    torch.load("base.pt")
    workers = [multiprocessing.get_context("fork").Process(target=_save_atomically, args=[name]) for name in "ab"]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    base, *saved = run.outputs
    assert sorted(names(saved)) == ["a.pt", "b.pt"]
    assert [one.parents for one in saved] == [[base.id]] * 2
    assert [attempt.status for attempt in store.run("run").attempts] == ["running"]
