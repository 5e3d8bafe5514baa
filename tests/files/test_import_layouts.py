"""Directories of old checkpoints: their steps, their latest, and what is skipped."""

import os
from pathlib import Path

import pytest
import torch

import tensorkeep


def latest_of(store, directory):
    """The value of the latest checkpoint, on which importing and reading in place must agree."""
    store.import_path(directory, "run")
    imported, in_place = store.load("run")["w"][0], store.load(directory)["w"][0]
    assert imported == in_place
    return imported


@pytest.mark.parametrize(
    "pattern",
    [
        "model-{}.pth",
        "model_{:07}.pth",
        "checkpoint-{}/model.safetensors",
        "epoch=0-step={}.ckpt",
        "epoch=0-step={}-val_loss=0.25.ckpt",
    ],
)
def test_steps_come_from_names_and_order_the_run(store, write_weights, pattern):
    for step in (1000, 90, 200):
        write_weights("old/" + pattern.format(step), step)
    assert [checkpoint.step for checkpoint in store.import_path("old", "run")] == [90, 200, 1000]
    assert latest_of(store, "old") == 1000
    assert store.load("run@90")["w"][0] == 90


@pytest.mark.parametrize("pointer", ["last_checkpoint", "last_checkpoint.txt"])
@pytest.mark.parametrize("text", ["b.pth", "b.pth\r\n", "b", "/moved/away/b.pth\n", "\ufeffC:\\out\\b.pth"])
def test_a_pointer_names_the_latest(store, write_weights, pointer, text):
    for value, name in enumerate("abc"):
        write_weights(f"old/{name}.pth", value)
    Path("old", pointer).write_bytes(text.encode())
    assert latest_of(store, "old") == 1
    assert [checkpoint.name for checkpoint in store.checkpoints("run")] == ["b", "c", "a"]


@pytest.mark.parametrize(("text", "complaint"), [("", "is empty"), ("\r\n", "is empty"), ("gone.pth", "gone.pth")])
def test_an_empty_or_stale_pointer_gives_way_to_times(store, write_weights, caplog, text, complaint):
    for name, time in [("a", 2), ("b", 3), ("c", 1)]:
        os.utime(write_weights(f"old/{name}.pth", time), (time, time))
    Path("old/last_checkpoint").write_text(text)
    assert latest_of(store, "old") == 3
    assert complaint in caplog.text


def test_a_pointer_outranks_a_greater_step(store, write_weights):
    write_weights("old/model-100.pth", 100)
    write_weights("old/model-700.pth", 700)
    Path("old/last_checkpoint").write_text("model-100.pth")
    assert latest_of(store, "old") == 100


def test_a_step_in_the_file_places_one_that_has_none_in_its_name(store, write_weights):
    write_weights("old/last.ckpt", 3, global_step=30)
    write_weights("old/best.ckpt", 1, global_step=10)
    write_weights("old/epoch=1-step=20.ckpt", 2, global_step=20)
    assert [checkpoint.step for checkpoint in store.import_path("old", "run")] == [10, 20, 30]


def test_epochs_order_checkpoints_but_are_no_steps(store, write_weights):
    write_weights("old/epoch_10.pth", 10)
    write_weights("old/epoch_9.pth", 9)
    assert latest_of(store, "old") == 10
    assert store.get("run").step is None


@pytest.mark.parametrize(
    ("older", "newer", "step"),
    [
        ("model_20240115_230000.pt", "model_20240116_090000.pt", None),
        ("model_2024-01-31.pt", "model_2024-02-01.pt", None),
        ("checkpoint-20240131/model.pt", "checkpoint-20240201/model.pt", None),
        ("epoch_1_acc_91.pt", "epoch_2_acc_89.pt", None),
        ("epoch1_step900.pt", "epoch2_step100.pt", 100),
        ("step_500.pt", "step_1k.pt", 1000),
    ],
)
def test_dates_scores_and_steps_within_an_epoch_do_not_upset_the_order(store, write_weights, older, newer, step):
    write_weights(f"old/{newer}", 2)
    write_weights(f"old/{older}", 1)
    assert (latest_of(store, "old"), store.get("run").step) == (2, step)


def test_a_link_called_latest_is_a_pointer(store, write_weights):
    write_weights("old/iter_100.pth", 100)
    write_weights("old/iter_700.pth", 700)
    Path("old/latest.pth").symlink_to("iter_100.pth")
    assert latest_of(store, "old") == 100
    assert [checkpoint.step for checkpoint in store.checkpoints("run")] == [100, 700]


def test_a_numbered_directory_of_epochs_is_no_single_checkpoint(store, write_weights):
    write_weights("ckpt_1/epoch_1.pth", 1)
    write_weights("ckpt_1/epoch_2.pth", 2)
    assert latest_of(store, "ckpt_1") == 2


def test_a_trainers_output_keeps_its_checkpoints_whole_and_ends_with_the_model(store, write_weights, contents):
    write_weights("old/model.safetensors", 3)
    Path("old/config.json").write_text("{}")
    for step in (1, 2):
        write_weights(f"old/checkpoint-{step}/model.safetensors", step)
        for name in ("optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"):
            write_weights(f"old/checkpoint-{step}/{name}", 0)
    assert latest_of(store, "old") == 3
    assert sorted(contents(store.export("run", "final"))) == ["config.json", "model.safetensors"]
    assert contents(store.export("run@2", "out")) == contents(Path("old/checkpoint-2"))
    assert [checkpoint.step for checkpoint in store.import_path("old/checkpoint-2", "other")] == [2]


def test_stray_and_truncated_files_are_reported_and_skipped(store, write_weights, contents, cli):
    write_weights("old/model-1.pth", 1)
    os.truncate(write_weights("old/model-2.pth", 2), 900)
    Path("old/model-3.pth").write_bytes(b"")
    Path("old/model-4.pth").write_text("this was never a checkpoint at all")
    write_weights("old/model-5.pth.tmp", 5)
    Path("old/log.txt").write_text("loss")
    before = contents(Path("old"))
    report = cli("import", "old", "--run", "run")
    assert sorted(Path(one["path"]).name for one in report["skipped"]) == sorted(set(before) - {"model-1.pth"})
    assert latest_of(store, "old") == 1
    assert contents(Path("old")) == before


def test_unfinished_checkpoint_directories_are_skipped(store, write_weights):
    write_weights("old/checkpoint-1/model.safetensors", 1)
    write_weights("old/checkpoint-2/model.safetensors", 2)
    os.truncate(write_weights("old/checkpoint-2/optimizer.pt", 2), 900)
    write_weights("old/checkpoint-3/optimizer.pt", 3)
    Path("old/checkpoint-4").mkdir()
    write_weights("old/tmp-checkpoint-5/model.safetensors", 5)
    assert latest_of(store, "old") == 1
    assert len(store.checkpoints()) == 1


def test_a_directory_with_nothing_intact_is_damaged(store, write_weights):
    os.truncate(write_weights("old/model-1.pth", 1), 900)
    for read in (store.load, lambda source: store.import_path(source, "run")):
        with pytest.raises(tensorkeep.Damaged, match="no intact checkpoint"):
            read("old")


def test_importing_again_adds_only_what_is_new(store, write_weights, contents):
    write_weights("old/model-2.pth", 1)
    write_weights("old/model-3.pth", 3)
    first = store.import_path("old", "run")
    before = contents(Path(store.location))
    Path("old").rename("moved")
    assert store.import_path("moved", "run") == first
    assert contents(Path(store.location)) == before

    write_weights("moved/model-1.pth", 1)
    assert store.import_path("moved", "run")[1:] == first
    assert store.get("run") == first[-1]
    write_weights("moved/model-3.pth", 4)
    assert latest_of(store, "moved") == 4


def test_a_run_resumes_from_what_was_imported_and_importing_again_does_not_set_it_back(store, write_weights):
    write_weights("old/model-100.pth", 100)
    weight, starts = torch.zeros(500), []
    for found_later in range(3):
        write_weights(f"old/model-{found_later}.pth", found_later)
        store.import_path("old", "run")
        with tensorkeep.Checkpointer(store, "run", state={"w": weight}, keep=tensorkeep.Keep(last=1)) as ckpt:
            starts.append((ckpt.restore().step, weight[0].item()))
            weight += 1
            ckpt.tick(ckpt.step + 1)
    assert starts == [(100, 100), (101, 101), (102, 102)]
