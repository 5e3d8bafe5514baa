"""`weights_only`, `overwrite`, `Store.path`, and models on a hub."""

import concurrent.futures
import hashlib
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_downloads import serving, weights

import tensorkeep


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKEEP_CACHE", str(tmp_path / "cache"))


def cli(store, *words):
    return subprocess.check_output([sys.executable, "-m", "tensorkeep", "--store", store.location, *words], text=True)


def folder(store, value, *more):
    directory = Path(f"source-{value}")
    for name in ("config.json", *more):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    (directory / "model.safetensors").write_bytes(weights(value))
    return store.import_path(directory, "run")[0]


def value_in(store, path):
    return store.load(Path(path))["w"][0].item()


def training_state():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"model": model, "opt": optimizer, "sched": torch.optim.lr_scheduler.StepLR(optimizer, 1)}


def test_weights_only_leaves_out_training_state_by_what_it_is(store):
    state = training_state()
    torch.save({name: one.state_dict() for name, one in state.items()} | {"epoch": 3, "scaler": [1.5]}, "last.pt")
    store.import_path("last.pt", "file")
    state |= {"noise": torch.Generator(), "data": tensorkeep.Batches(torch.utils.data.DataLoader([1, 2]))}
    tensorkeep.Checkpointer(store, "run", state=state).save(1, extras={"epoch": 3, "scaler": [1.5]}).result()
    for run in "file", "run":
        for path in store.export(run, f"{run}.pt", weights_only=True), store.path(run):
            loaded = torch.load(path)
            assert loaded.keys() == {"model", "epoch", "scaler"}
            assert torch.equal(loaded["model"]["weight"], state["model"].weight)
            assert store.get(run).id in [
                one["id"] for one in json.loads(cli(store, "--json", "lineage", path))["checkpoints"]
            ]
    assert store.path("file", weights_only=False).read_bytes() == Path("last.pt").read_bytes()


def test_weights_only_keeps_a_models_own_scheduler_and_scaler(store):
    own = ["scheduler/scheduler_config.json", "scaler.pkl", "random_forest.json"]
    saved = folder(store, 1, "optimizer.bin", "rng_state_1.pth", "random_states_0.pkl", *own)
    cli(store, "export", saved.id, "out", "--weights-only")
    files = {path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()}
    assert files == {"config.json", "model.safetensors", *own}


def test_overwrite_replaces_an_earlier_export_and_nothing_else(store):
    first, second = folder(store, 1, "old.json"), folder(store, 2)
    store.export(first, "out")
    with pytest.raises(tensorkeep.Conflict, match="overwrite"):
        store.export(second, "out")
    os.symlink("out", "link")
    store.export(second, "link", overwrite=True)
    assert value_in(store, "out") == 2 and "old.json" not in os.listdir("out") and os.path.islink("link")
    Path("out/mine.txt").write_text("mine")
    for directory, cause in ("out", "have changed"), ("source-1", "not an earlier export"):
        with pytest.raises(tensorkeep.Conflict, match=cause):
            store.export(first, directory, overwrite=True)
    assert Path("out/mine.txt").exists() and not list(Path().glob(".tensorkeep-*"))


def test_a_path_is_made_once_follows_an_alias_and_stays_until_cleared(store, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_SIZE", "1")
    first, second = (store.register(folder(store, value), "chat") for value in (1, 2))
    store.alias(first, "prod")
    with concurrent.futures.ProcessPoolExecutor(8, multiprocessing.get_context("fork")) as pool:
        [(path, inode)] = set(pool.map(ask, [store] * 8))
    assert cli(store, "path", "chat:prod") == f"{path}\n" and ask(store) == (path, inode)
    assert not any(one.stat().st_mode & 0o222 for one in [path, *path.iterdir()])
    store.alias(second, "prod")
    store.archive(first)
    store.remove(first)
    store.gc()
    assert (value_in(store, store.path("chat:prod")), value_in(store, path)) == (2, 1)
    # A purge of scratch space has taken a file.
    store.path("chat:prod").chmod(0o755)
    (store.path("chat:prod") / "config.json").unlink()
    assert (store.path("chat:prod") / "config.json").exists()
    cli(store, "path", "--clear", "chat:prod")
    assert path.exists()
    assert json.loads(cli(store, "--json", "path", "--clear"))["freed"] > 20_000 and not os.listdir("cache/exports")


def ask(store):
    path = store.path("chat:prod")
    assert value_in(store, path) == 1
    return path, (path / "model.safetensors").stat().st_ino


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Answers as the Hugging Face Hub does, for one model."""
    files = {"config.json": b"{}", "model.safetensors": weights(1), "sub dir/vocab.txt": b"a"}
    unneeded = ["pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", ".gitattributes"]
    siblings = [{"rfilename": name} for name in [*files, *unneeded]]
    siblings[1]["lfs"] = {"sha256": hashlib.sha256(weights(1)).hexdigest()}
    with serving() as server:
        for revision in "main", "refs%2Fpr%2F3":
            listing = json.dumps({"sha": "ab12", "siblings": siblings}).encode()
            server.files[f"/api/models/org/model/revision/{revision}?blobs=true"] = listing
        server.files |= {f"/org/model/resolve/ab12/{name.replace(' ', '%20')}": data for name, data in files.items()}
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        for name, value in {"ENDPOINT": server.url, "TOKEN": "hf_dummy", "HUB_CACHE": str(tmp_path / "hub")}.items():
            monkeypatch.setenv(f"HF_{name}", value)
        yield server


def test_a_hub_model_is_a_source(store, hub):
    [imported] = store.import_path("hf://org/model", "base")
    assert (imported.path, imported.name) == ("hf://org/model@ab12", "model")
    assert sorted(os.listdir(store.path(imported))) == ["config.json", "model.safetensors", "sub dir"]
    assert {request["Authorization"] for request in hub.requests} == {"Bearer hf_dummy"}
    for source in "hf://org/model@refs/pr/3", " HF://org/model/ ", "hf://org/model@main/model.safetensors":
        assert store.load(source)["w"][0] == 1


def test_trouble_with_a_hub_model_is_named(store, hub, monkeypatch):
    with pytest.raises(tensorkeep.NotFound, match="HF_TOKEN"):
        store.load("hf://org/other")
    for text in "hf://", "hf://org/../x", "hf://org/model@", "hf://me:secret@org/model":
        with pytest.raises(ValueError, match="names no model"):
            store.load(text)
    hub.files["/org/model/resolve/ab12/model.safetensors"] = weights(2)
    with pytest.raises(tensorkeep.Damaged, match="SHA-256"):
        store.load("hf://org/model")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(tensorkeep.NotFound, match="cache"):
        store.load("hf://org/model")
    for name, data in {"refs/main": b"cd34", "snapshots/cd34/model.safetensors": weights(3)}.items():
        (path := Path("hub/models--org--model", name)).parent.mkdir(parents=True)
        path.write_bytes(data)
    assert store.load("hf://org/model")["w"][0] == 3
