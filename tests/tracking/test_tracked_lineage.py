import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from tracked_models import LARGE, names, weights

import tensorkeep


def test_copied_file_resolves_to_its_checkpoint(track, store):
    with track("base") as base:
        torch.save(weights(1), "a.pt")
    shutil.copy("a.pt", "renamed.bin")
    run = track("tuned")
    torch.save(weights(2), "before.pt")
    torch.load("renamed.bin")
    torch.save(weights(3), "after.pt")
    assert run.inputs == store.run("tuned").inputs == base.outputs
    assert [one.parents for one in run.outputs] == [[], [base.outputs[0].id]]


def test_unknown_input_is_hashed_and_not_copied(track, store):
    torch.save(weights(1), "a.pt")
    run = track()
    torch.load("a.pt")
    torch.load("a.pt")
    [loaded] = run.inputs
    assert (loaded.held, loaded.path) == (False, os.path.abspath("a.pt"))
    assert run.outputs == store.run("run").outputs == []


def test_origin(run):
    torch.save({"model": weights(1), "step": 3}, "a.pt")
    loaded = torch.load("a.pt")
    assert tensorkeep.origin(loaded) == tensorkeep.origin(loaded["model"]) == run.outputs[0]
    assert [tensorkeep.origin(other) for other in (weights(1), 3, None)] == [None] * 3


def test_store_load_of_a_plain_file_is_an_input(track, store):
    torch.save(weights(1), "a.pt")
    torch.save(torch.zeros(2), "data.pt")
    run = track()
    loaded = store.load("a.pt")
    store.load("data.pt")
    [source] = run.inputs
    assert (source.name, source.framework, tensorkeep.origin(loaded)) == ("a.pt", "torch", source)
    assert store.save(loaded, "other").parents == [source.id]


@pytest.mark.parametrize("loop_run", ["run", "loop"])
def test_checkpointer_shares_the_lineage(run, store, loop_run):
    torch.save(weights(1), "base.pt")
    state = torch.load("base.pt")
    with tensorkeep.Checkpointer(store, loop_run, state={"state": state}, keep=tensorkeep.Keep(last=1)) as ckpt:
        assert ckpt.restore() is None
        ckpt.save(1)
        second = ckpt.save(2).result()
    with tensorkeep.Checkpointer(store, loop_run, state={"state": state}) as ckpt:
        ckpt.restore()
    torch.save(state, "final.pt")
    base, final = run.outputs
    assert (base.held, second.parents, final.parents) == (True, [base.id], [base.id, second.id])
    assert run.inputs == [base, second]
    assert len(store.checkpoints(dropped=True)) == 4


def test_start_from_a_file_makes_one_record(track, store):
    model = torch.nn.Linear(2, 2)
    torch.save(model.state_dict(), "base.pt")
    run = track()
    with tensorkeep.Checkpointer(store, "loop", state={"model": model}) as ckpt:
        ckpt.restore(start_from="base.pt")
        torch.load("base.pt")
        saved = ckpt.save(1).result()
    store.export(saved, "exported.pt")
    [base] = run.inputs
    assert (store.checkpoints(dropped=True), saved.parents) == ([saved, base], [base.id])


def test_other_store_gets_the_parents_records(run, tmp_path):
    torch.save(weights(1), "base.pt")
    other = tensorkeep.Store(tmp_path / "other")
    saved = other.save(torch.load("base.pt"), "elsewhere")
    assert names(map(other.get, saved.parents)) == ["base.pt"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts reads through /proc")
def test_unchanged_input_is_hashed_once(track):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    def load():
        with track() as run:
            before = bytes_read()
            torch.load("a.pt", mmap=True)
            return run.inputs[0], (bytes_read() - before) // (4 * LARGE)

    def save(value):
        torch.save(weights(value, LARGE), "a.pt")
        time.sleep(0.05)  # A file is not trusted within a tick of its last change.

    save(1)
    (first, passes), again = load(), load()
    assert (passes, again) == (1, (first, 0))
    times = os.stat("a.pt")
    save(2)
    os.utime("a.pt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load()[0].digest != first.digest
