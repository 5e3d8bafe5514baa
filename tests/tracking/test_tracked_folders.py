"""A model's folder is recorded with all that the script writes into it, and a copy of a saved file is a save."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tracked_models import names, values, weights

import tensorkeep

WEIGHTS = {"config.json", "generation_config.json", "model.safetensors"}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json"}


@pytest.fixture(scope="module")
def hf():
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    return transformers


@pytest.fixture
def model(hf):
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=3, n_positions=4, n_embd=4, n_layer=1, n_head=1))


@pytest.fixture
def tokenizer(hf):
    from tokenizers import Tokenizer, models

    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a")))


def write(*paths, text="x"):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def content(store, ref):
    directory = store.path(ref, weights_only=False)
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def change(model):
    with torch.no_grad():
        model.lm_head.weight += 1


@pytest.mark.parametrize("is_first", [False, True])
def test_the_tokenizer_joins_the_weights_in_one_record(hf, run, store, model, tokenizer, is_first):
    model.save_pretrained("base")
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    change(model)
    for part in (tokenizer, model) if is_first else (model, tokenizer):
        part.save_pretrained("out")
    base, saved = run.outputs
    assert (saved.name, saved.parents, saved.framework) == ("out", [base.id], "transformers")
    assert store.checkpoints(dropped=True) == [saved, base] and store.get(run.name) == saved
    exported = store.export(store.alias(store.register(saved, "chat"), "prod"), "exported")
    assert set(os.listdir(exported)) == WEIGHTS | TOKENIZER and len(hf.AutoTokenizer.from_pretrained(exported)) == 3


def test_only_what_the_script_writes_for_the_model_counts(track, store, model):
    write("out/old.json", "out/old/notes.md")
    run = track(exclude=["*.secret", "private", "generation_config.json"])
    write("out/early.json")
    model.save_pretrained("out")
    parts = {"1_Pooling/config.json", "README.md", "labels.csv"}
    others = ["checkpoint-5/config.json", "logs/a.txt", "runs/x/events.out.tfevents.1", "train.log", ".env", "a.secret"]
    others += ["data/x.json", "train.jsonl", "private/a.json", ".git/config", *(f"many/{n}" for n in range(1001))]
    write(*(f"out/{name}" for name in [*parts, *others]))
    os.mkdir("out/2_Dense")
    save_file({"linear.weight": torch.ones(2)}, "out/2_Dense/model.safetensors")
    subprocess.run(["cp", "out/README.md", "out/by_another_program.md"], check=True)
    [saved] = run.outputs
    expected = {"config.json", "model.safetensors", "early.json", "2_Dense/model.safetensors", "by_another_program.md"}
    assert content(store, saved).keys() == expected | parts


@pytest.mark.parametrize("copy", [True, False])
def test_each_version_has_its_own_files_and_counts_once(track, store, model, tokenizer, copy):
    run = track(copy=copy)
    for epoch in range(3):
        change(model)
        write("out/before.json", text=str(epoch))
        model.save_pretrained("out")
        write("out/after.json", text=str(epoch))
        tokenizer.save_pretrained("out")
    assert [one.held for one in run.outputs] == [False, copy, copy]
    assert len(store.checkpoints()) == (2 if copy else 3)
    for epoch, saved in list(enumerate(run.outputs))[1:] if copy else ():
        files = content(store, saved)
        assert (files["before.json"], files["after.json"]) == (b"%d" % epoch,) * 2 and files.keys() >= TOKENIZER


def test_a_folder_that_is_renamed_is_whole_and_goes_on_growing(run, store, model, tokenizer):
    model.save_pretrained("tmp")
    tokenizer.save_pretrained("tmp")
    os.rename("tmp", "final")
    write("final/README.md")
    [saved] = run.outputs
    assert saved.name == "final" and content(store, saved).keys() == WEIGHTS | TOKENIZER | {"README.md"}


def test_completing_an_older_folder_does_not_make_it_the_latest(run, store, model, tokenizer):
    model.save_pretrained("first")
    change(model)
    model.save_pretrained("second")
    run.wait()
    store.annotate(f"{run.name}/first", metrics={"loss": 1}, note="seen")
    tokenizer.save_pretrained("first")
    first, second = run.outputs
    assert store.get(run.name) == second and (first.metrics, first.note) == ({"loss": 1}, "seen")
    assert content(store, first).keys() >= TOKENIZER


def test_a_registered_part_stays_and_that_is_said(run, store, model, tokenizer, caplog):
    model.save_pretrained("out")
    version = store.register(run.outputs[0], "chat")
    tokenizer.save_pretrained("out")
    assert [one.held for one in run.outputs] == [True, True] and "registered before" in caplog.text
    caplog.clear()
    assert content(store, version).keys() == WEIGHTS and content(store, run.name).keys() == WEIGHTS | TOKENIZER


@pytest.mark.parametrize("is_first", [False, True])
def test_weights_and_a_config_that_any_library_writes_make_a_folder(run, store, is_first):
    os.mkdir("out")
    steps = [lambda: torch.save(weights(1), "out/pytorch_model.bin"), lambda: write("out/config.json")]
    for step in reversed(steps) if is_first else steps:
        step()
    save_file({"a.weight": torch.ones(2)}, "model.safetensors")
    assert names(run.outputs) == ["out", "model.safetensors"]
    assert content(store, run.outputs[0]).keys() == {"config.json", "pytorch_model.bin"}


def test_weights_in_an_earlier_layout_are_left_out(run, store, model):
    model.save_pretrained("out")
    change(model)
    model.save_pretrained("out", max_shard_size=300)
    assert "model.safetensors" not in content(store, run.outputs[-1])


def test_a_folder_is_completed_without_any_call_and_in_the_mirror(track, store, model, tokenizer):
    run, mirror = track(mirror="mirror"), tensorkeep.Store("mirror")
    model.save_pretrained("out")
    run.wait()
    [partial] = store.checkpoints()
    tokenizer.save_pretrained("out")
    deadline = time.monotonic() + 60
    while store.checkpoints() == [partial] and time.monotonic() < deadline:
        time.sleep(0.05)
    assert content(store, run.name).keys() == WEIGHTS | TOKENIZER
    run.close()
    assert mirror.checkpoints() == store.checkpoints() and mirror.verify().ok


@pytest.mark.parametrize("copy", [shutil.copyfile, shutil.copy, shutil.copy2, lambda old, new: os.link(old, new)])
def test_a_copy_of_a_saved_file_is_a_save(run, store, copy):
    for value in range(5):
        torch.save(weights(value) | {"step": value}, "new.pt")
        os.replace("new.pt", "last.pt")
        if value == 1:
            copy("last.pt", "best.pt")
    write("notes.txt")
    copy("notes.txt", "other.txt")
    run.wait()
    best = store.get("run/best.pt")
    assert (best.step, best.framework, values(store, [best])) == (1, "torch", [1]) and len(run.outputs) == 6


def test_a_copy_may_pass_the_filters_that_the_original_did_not(track, store):
    run = track(include=["best*"])
    torch.save(weights(1), "last.pt")
    shutil.copy("last.pt", "best.pt")
    shutil.copy("best.pt", "other.pt")
    assert names(run.outputs) == ["best.pt"]


def test_a_copy_of_a_folder_is_whole(run, store, model, tokenizer):
    model.save_pretrained("work/last")
    tokenizer.save_pretrained("work/last")
    torch.save(weights(1), "work/head.pt")
    shutil.copytree("work", "backup")
    shutil.rmtree("work")
    held = {one.name: one for one in run.outputs if one.held}
    assert held.keys() == {"last", "head.pt"} and content(store, held["last"]).keys() == WEIGHTS | TOKENIZER


def test_the_launcher_records_library_versions(launch, store):
    launch("--name", "job", "--mirror", "mirror", "--", sys.executable, "-c", "import numpy")
    for one in store, tensorkeep.Store("mirror"):
        assert one.run("job").attempts[0].versions.keys() == {"tensorkeep", "python", "numpy"}


def test_adapters_with_one_large_tokenizer_are_told_apart(run, store):
    for name in "ab":
        write(f"{name}/tokenizer.json", f"{name}/adapter_config.json", text="x" * 100_000)
        save_file({"lora.weight": torch.rand(2)}, f"{name}/adapter_model.safetensors")
    for name, saved in zip("ab", run.outputs, strict=True):
        command = [sys.executable, "-m", "tensorkeep", "--store", store.location, "--json", "lineage", f"./{name}"]
        assert [one["id"] for one in json.loads(subprocess.check_output(command))["checkpoints"]] == [saved.id]


@pytest.mark.parametrize("move", [shutil.copy, shutil.copy2, shutil.move])
def test_weights_that_leave_their_folder_are_a_save(run, store, model, move):
    model.save_pretrained("out")
    expected = Path("out/model.safetensors").read_bytes()
    move("out/model.safetensors", "best.safetensors")
    for _ in range(3):
        change(model)
        model.save_pretrained("out")
    run.wait()
    assert store.path(f"{run.name}/best.safetensors").read_bytes() == expected


def test_a_folder_that_is_copied_file_by_file_is_whole(run, store, model, tokenizer):
    model.save_pretrained("out", max_shard_size=400)
    tokenizer.save_pretrained("out")
    os.mkdir("best")
    for name in os.listdir("out"):
        shutil.copy2(f"out/{name}", "best")
    assert [one.name for one in run.outputs] == ["out", "best"]
    assert content(store, run.outputs[1]) == content(store, run.outputs[0])


def test_an_interrupted_version_does_not_change_the_one_before(track, store, model):
    with pytest.raises(KeyboardInterrupt), track() as run:
        write("out/about.json", text="first")
        model.save_pretrained("out")
        write("out/about.json", text="second")
        raise KeyboardInterrupt
    assert content(store, run.name)["about.json"] == b"first"


def save_in_worker(model, tokenizer):
    model.save_pretrained("out")
    tokenizer.save_pretrained("out")


def test_a_pools_worker_completes_its_folder_before_it_is_ended(run, store, model, tokenizer):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(save_in_worker, (model, tokenizer))
    assert content(store, run.name).keys() == WEIGHTS | TOKENIZER
