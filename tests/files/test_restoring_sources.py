"""Restoring from files and directories, and telling them from refs."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model

import tensorkeep
from tensorkeep import Checkpointer, Keep


def training(steps=0):
    model = torch.nn.Linear(3, 2)
    optimiser = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5)
    for _ in range(steps):
        model(torch.ones(3)).sum().backward()
        optimiser.step()
        scheduler.step()
    return {"model": model, "optimiser": optimiser, "scheduler": scheduler}


def test_a_file_restores_by_name_and_gives_the_rest_as_extras(store):
    old, new = training(steps=2), training()
    torch.save({name: part.state_dict() for name, part in old.items()} | {"epoch": 3}, "model-200.pth")
    with Checkpointer(store, "run", state=new) as ckpt:
        restored = ckpt.restore("model-200.pth")
    assert (restored.step, ckpt.step, restored.extras) == (200, 200, {"epoch": 3})
    torch.testing.assert_close(new["model"].state_dict(), old["model"].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(new["optimiser"].state_dict()["state"], old["optimiser"].state_dict()["state"])
    assert new["scheduler"].get_last_lr() == old["scheduler"].get_last_lr()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize(("name", "save"), [("model-9.pt", torch.save), ("model-9.safetensors", save_file)])
def test_a_run_starts_from_a_bare_state_dict(store, prefix, name, save):
    old, new = training()["model"], training()
    save({prefix + key: value for key, value in old.state_dict().items()}, name)
    with Checkpointer(store, "run", state=new) as ckpt:
        assert ckpt.restore(start_from=Path(name)).step == 0
    assert torch.equal(new["model"].weight, old.weight)


@pytest.mark.parametrize(
    ("name", "entries", "step"),
    [("a.pt", {}, 0), ("a.pt", {"step": 4}, 4), ("a.pt", {"iteration": 5}, 5), ("a-6.pt", {"global_step": 1}, 6)],
)
def test_the_step_is_in_the_name_or_in_an_entry(store, write_weights, name, entries, step):
    with Checkpointer(store, "run", state={"w": torch.zeros(500)}) as ckpt:
        assert ckpt.restore(write_weights(name, 1, **entries)).step == step


def test_a_step_in_the_name_that_the_file_contradicts_warns(store, write_weights, caplog):
    with Checkpointer(store, "run", state={"w": torch.zeros(500)}) as ckpt:
        ckpt.restore(write_weights("checkpoint_9.pt", 1, step=9))
        assert not caplog.records
        ckpt.restore(write_weights("checkpoint_3.pt", 1, step=1500))
    assert "its step is 1500, but the run continues from 3" in caplog.text


def test_a_tied_weight_that_was_written_once_fills_both_names(store):
    old, new, untied = (torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4)) for _ in range(3))
    old[1].weight, new[1].weight = old[0].weight, new[0].weight
    save_model(old, "model.safetensors")
    with Checkpointer(store, "run", state={"model": new}) as ckpt:
        assert ckpt.restore(start_from="model.safetensors").missing == []
    assert torch.equal(new[1].weight, old[1].weight)
    with pytest.raises(tensorkeep.Mismatch, match="weight: not in the checkpoint"):
        Checkpointer(store, "run", state={"model": untied}).restore(start_from="model.safetensors")


def test_a_restored_file_is_a_parent_but_no_checkpoint_of_the_run(store, write_weights):
    path, state = write_weights("base.pt", 1), {"w": torch.zeros(500)}
    with Checkpointer(store, "run", state=state) as ckpt:
        base = ckpt.restore(path).checkpoint
    assert (base.held, base.path, base.kind, store.checkpoints("run")) == (False, str(path), "files", [])
    with pytest.raises(tensorkeep.NotFound, match="not copied"):
        store.load(base)

    with Checkpointer(store, "run", state=state, keep=Keep(last=1)) as ckpt:
        ckpt.tick(1)  # No Conflict.
        assert ckpt.restore(shutil.copy(path, "copy.pt")).checkpoint == base
        assert ckpt.save(1).result().parents == [base.id]
    with Checkpointer(store, "run", state=state, keep=Keep(last=1)) as ckpt:
        ckpt.restore()
        assert base.id in ckpt.save(2).result().parents
    assert store.run("run").inputs == [base]
    assert store.verify().ok


def test_a_file_that_the_store_has_is_known_by_its_content(store, write_weights):
    [imported] = store.import_path(write_weights("model-5.pt", 1), "base")
    with Checkpointer(store, "run", state={"w": torch.zeros(500)}) as ckpt:
        restored = ckpt.restore(store.export(imported, "renamed-8.pt"))
        assert (restored.checkpoint, restored.step) == (imported, 8)
        assert ckpt.save().result().parents == [imported.id]


def test_nothing_is_written_when_disabled_or_when_nothing_fits(store, write_weights):
    path, weight = write_weights("a.pt", 1), torch.zeros(500)
    with Checkpointer(store, "run", state={"w": weight}, enabled=False) as ckpt:
        assert ckpt.restore(path).checkpoint.path == str(path)
    assert weight[0] == 1
    assert not Path(store.location).exists()
    with Checkpointer(store, "run", state={"w": torch.zeros(3)}) as ckpt, pytest.raises(tensorkeep.Mismatch):
        ckpt.restore(path)
    assert store.checkpoints(dropped=True) == []


def test_a_directory_gives_its_newest_intact_checkpoint(store, write_weights):
    write_weights("old/model-1.pth", 7)
    corrupt = write_weights("old/model-2.pth", 1)
    corrupt.write_bytes(corrupt.read_bytes().replace(b"\x00\x00\x80\x3f", b"\x01\x00\x80\x3f", 1))
    os.truncate(write_weights("old/model-3.pth", 3), 900)
    weight = torch.zeros(500)
    with Checkpointer(store, "run", state={"w": weight}) as ckpt:
        with pytest.raises(tensorkeep.Damaged):
            ckpt.restore(corrupt)
        assert not weight.any()
        restored = ckpt.restore("old")
    assert (restored.step, weight[0]) == (1, 7)
    assert [(one.step, Path(one.path).name) for one in restored.skipped] == [(3, "model-3.pth"), (2, "model-2.pth")]


def test_start_from_is_not_looked_at_once_the_run_can_resume(store):
    with Checkpointer(store, "run", state=training()) as ckpt:
        ckpt.save(4)
    with Checkpointer(store, "run", state=training()) as ckpt:
        assert ckpt.restore(start_from="deleted.pt").step == 4


def test_text_that_is_both_a_ref_and_a_path_is_refused(store, write_weights):
    write_weights("base/model.pt", 1)
    saved = store.save({"w": torch.zeros(1)}, "base")
    Path(saved.id).mkdir()
    with pytest.raises(tensorkeep.Conflict, match=r"write \./base"):
        store.load("base")
    assert [store.load(source)["w"][0] for source in ("./base", Path("base"), "base@latest", saved)] == [1, 1, 0, 0]


@pytest.mark.parametrize("ref", ["base@7\r\n", "base@latest "])
def test_white_space_after_a_step_is_no_part_of_a_ref(store, ref):
    store.save(1, "base", step=7)
    assert store.load(ref) == 1


def test_a_path_object_is_never_a_ref(store):
    store.save(1, "base")
    with pytest.raises(tensorkeep.NotFound, match="no file or directory base"):
        store.load(Path("base"))


@pytest.mark.parametrize("source", ["", "a\0b", 5, "store"])
def test_what_is_no_source_is_refused(store, source):
    with Checkpointer(store, "run", state=training()) as ckpt, pytest.raises(tensorkeep.TensorkeepError):
        ckpt.restore(source)


def test_a_missing_run_is_not_taken_for_a_file_of_its_name(store, write_weights):
    write_weights("base.pt", 1)
    store.save(1, "other")
    with pytest.raises(tensorkeep.NotFound, match='no run "base"'):
        store.load("base")


def test_odd_paths_are_paths(store, write_weights, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a@b:c.pt", "run/final.pt", "12345678"):
        write_weights("moved.pt", 1).rename(write_weights(name + ".pt", 0).with_suffix(""))
        assert store.load(name)["w"][0] == store.load(f"~/{name}")["w"][0] == 1


@pytest.mark.parametrize(
    ("step", "entries", "warns"),
    [
        (4999, {"iteration": 4999}, True),
        (6, {"iteration": 6, "scheduler": {"last_epoch": 7}}, True),
        (99, {"iteration": 99, "scheduler": {"last_epoch": 99}}, False),
        (5000, {"iteration": 5000}, False),
        (4999, {"global_step": 4999}, False),
    ],
)
def test_iterations_that_count_from_zero_are_pointed_out(store, write_weights, caplog, step, entries, warns):
    path = write_weights(f"old/model_{step:07}.pth", 1, **entries)
    store.import_path("old", "imported")
    store.import_path(path, "corrected", step=step + 1)
    with tensorkeep.Checkpointer(store, "run", state={"w": torch.zeros(500)}) as ckpt:
        assert ckpt.restore(path).step == step
    assert caplog.text.count(f"with the step {step + 1}") == 2 * warns
