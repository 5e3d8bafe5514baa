"""Files go in and come out byte for byte, and share their tensors with everything else."""

import json
import os
import pickle
import resource
import stat
from argparse import Namespace
from pathlib import Path

import blake3
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tensorkeep


@pytest.fixture
def old_files():
    if not os.environ.get("TENSORKEEP_OLD_FILES"):
        pytest.skip("$TENSORKEEP_OLD_FILES does not name a directory of other people's model files")
    return Path(os.environ["TENSORKEEP_OLD_FILES"])


def test_every_old_file_comes_back_byte_for_byte(store, old_files, tmp_path):
    paths = [path for path in old_files.rglob("*") if path.is_file()]
    assert paths
    for path in paths:
        [checkpoint] = store.import_path(path, "old")
        assert store.export(checkpoint, tmp_path / path.name).read_bytes() == path.read_bytes(), path
    assert store.verify().ok


def test_directories_of_old_files_come_back_whole(store, old_files, contents):
    for directory in [old_files, *filter(Path.is_dir, old_files.iterdir())]:
        [checkpoint] = store.import_path(directory, "old")
        assert contents(store.export(checkpoint, directory.name)) == contents(directory)


def test_a_file_is_recorded_with_its_place_and_content(store, write_weights):
    path = write_weights("模型 one.pt", 1, global_step=7)
    before = path.stat()
    [checkpoint] = store.import_path(path.name, "run")
    assert (checkpoint.kind, checkpoint.name, checkpoint.step, checkpoint.framework) == (
        "files",
        "模型 one",
        7,
        "torch",
    )
    assert (checkpoint.path, checkpoint.size) == (str(path), before.st_size)
    assert checkpoint.digest == blake3.blake3(path.read_bytes()).hexdigest()
    assert (path.stat().st_mtime_ns, path.stat().st_ctime_ns) == (before.st_mtime_ns, before.st_ctime_ns)
    [renamed] = store.import_path(path, "run", name="other", step=0)
    assert (renamed.name, renamed.step, renamed.digest) == ("other", 0, checkpoint.digest)


def test_a_directory_keeps_its_paths_and_modes(store, write_weights, tmp_path, contents):
    model = write_weights("model/model.safetensors", 1).parent
    write_weights("model/deep/er/extra.pt", 2)
    (model / ".hidden").write_bytes(b"")
    (model / "run.sh").write_text("#!/bin/sh\n")
    (model / "run.sh").chmod(0o700)
    [checkpoint] = store.import_path(model, "run")
    listed = b"".join(
        path.encode() + b"\0" + blake3.blake3(data).digest() for path, data in sorted(contents(model).items())
    )
    assert checkpoint.digest == blake3.blake3(listed).hexdigest()

    umask = os.umask(0o027)
    try:
        out = store.export("run", tmp_path / "new" / "out")
    finally:
        os.umask(umask)
    assert contents(out) == contents(model)
    assert [stat.S_IMODE((out / name).stat().st_mode) for name in (".", "run.sh", ".hidden")] == [0o750, 0o750, 0o640]
    assert store.load("run")["w"][0] == 1


def test_a_directory_of_one_file_comes_back_as_a_directory(store, write_weights, contents):
    model = write_weights("model/weights.pt", 1).parent
    store.import_path(model, "run")
    assert contents(store.export("run", "out")) == contents(model)


def test_a_prefix_brings_its_siblings(store, tmp_path, contents):
    for name in ("model.ckpt.index", "model.ckpt.data-00000-of-00001", "model.ckpt2.index", "lost.pt.tmp"):
        (tmp_path / name).write_text(name)
    store.import_path("model.ckpt", "run")
    assert sorted(contents(store.export("run", "out"))) == ["model.ckpt.data-00000-of-00001", "model.ckpt.index"]
    with pytest.raises(tensorkeep.NotFound):
        store.import_path("lost.pt", "run")


def test_links_are_followed_and_what_is_no_file_is_reported(write_weights, caplog, contents):
    model = write_weights("model/model.safetensors", 1).parent
    (model / "linked.pt").symlink_to(write_weights("blob.pt", 2))
    (model / "dangling").symlink_to("nowhere")
    (model / "loop").symlink_to(model)
    os.mkfifo(model / "pipe")
    store = tensorkeep.Store(model / "inner")
    store.save(1, "other")
    store.import_path(model, "run")
    assert sorted(contents(store.export("run", "out"))) == ["linked.pt", "model.safetensors"]
    assert all(name in caplog.text for name in ("dangling", "loop", "pipe", "inner"))


def test_a_directory_may_hold_more_files_than_can_be_open(store, tmp_path, contents):
    (tmp_path / "many").mkdir()
    for number in range(300):
        (tmp_path / "many" / f"{number}.txt").write_text(str(number))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        out = store.export(store.import_path("many", "run")[0], "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert contents(out) == contents(tmp_path / "many")


def test_the_same_weights_in_any_format_are_stored_once(store, contents):
    state = {f"layer{number}": torch.randn(700, 500) for number in range(3)}
    torch.save(state, "a.pt")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    save_file(state, "a.safetensors")
    np.savez("a.npz", **{name: tensor.numpy() for name, tensor in state.items()})
    one = store.save(state, "run").added
    assert one < 0.9 * sum(tensor.nbytes for tensor in state.values())
    for name in ("a.pt", "legacy.pt", "a.safetensors", "a.npz"):
        store.import_path(name, "run")
        assert all(np.array_equal(tensor, state[key]) for key, tensor in store.load("run").items())
    assert sum(map(len, contents(Path(store.location) / "packs").values())) <= 1.02 * one


@pytest.mark.parametrize(("name", "data"), [("a.json", b"{}"), ("a.bin", bytes(999)), ("a.pkl", b"N."), ("a.txt", b"")])
def test_small_or_blank_files_of_other_formats_are_not_damaged(store, name, data):
    Path(name).write_bytes(data)
    store.import_path(name, "run")
    assert store.export("run", "out").read_bytes() == data
    with pytest.raises(tensorkeep.Unsupported, match="export"):
        store.load("run")


def test_other_formats_are_compressed_and_point_to_export(store):
    Path("model.pkl").write_bytes(pickle.dumps(list(range(100)) * 1000))
    [checkpoint] = store.import_path("model.pkl", "run")
    assert checkpoint.added < checkpoint.size / 10
    with pytest.raises(tensorkeep.Unsupported, match="export"):
        store.load("run")
    with pytest.raises(tensorkeep.Unsupported):
        store.export("run", "model.safetensors")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS"),
        (b"<!DOCTYPE html><html>Sign in</html>", "HTML"),
    ],
)
@pytest.mark.parametrize("name", ["model.pt", "pytorch_model.bin"])
def test_what_a_failed_download_leaves_is_refused(store, name, data, cause):
    Path(name).write_bytes(data)
    with pytest.raises(tensorkeep.Damaged, match=cause):
        store.import_path(name, "run")
    assert not Path(store.location).exists()


def test_a_flipped_bit_in_a_zip_is_refused(store, write_weights):
    path = write_weights("model.pt", 1)
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\x80\x3f", b"\x01\x00\x80\x3f", 1))
    with pytest.raises(tensorkeep.Damaged, match="CRC"):
        store.import_path(path, "run")


def test_importing_again_heals_a_damaged_copy(store, write_weights):
    path = write_weights("model.pt", 1)
    [first] = store.import_path(path, "run")
    for pack in (Path(store.location) / "packs").iterdir():
        pack.unlink()
    with pytest.raises(tensorkeep.Damaged, match=r"model\.pt"):
        tensorkeep.Store(store.location).export(first, "out.pt")
    assert sorted(os.listdir()) == ["model.pt", "store"]
    fresh = tensorkeep.Store(store.location)
    assert fresh.export(fresh.import_path(path, "run")[0], "out.pt").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("weights", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_load_as_one_state(store, tmp_path, weights, save):
    state = {name: torch.randn(3, size) for size, name in enumerate("abc", 1)}
    stem, suffix = weights.split(".")
    homes = {name: f"{stem}-0000{1 + (name == 'b')}-of-00002.{suffix}" for name in state}
    (tmp_path / "model").mkdir()
    for shard in set(homes.values()):
        save({name: state[name] for name in state if homes[name] == shard}, tmp_path / "model" / shard)
    index = tmp_path / "model" / f"{weights}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    [checkpoint] = store.import_path("model", "run")
    for source in (checkpoint, "model", index, store.export(checkpoint, "joined.safetensors")):
        torch.testing.assert_close(dict(store.load(source)), state, rtol=0, atol=0)

    (tmp_path / "model" / homes["b"]).unlink()
    for read in (store.load, lambda source: store.import_path(source, "run")):
        with pytest.raises(tensorkeep.Damaged, match="00002-of-00002"):
            read("model")
    index.unlink()
    (tmp_path / "model" / "config.json").write_text("{}")
    with pytest.raises(tensorkeep.Damaged, match="without its index"):
        store.load("model")


def test_a_directory_without_obvious_weights_is_not_guessed_at(store, write_weights):
    write_weights("gan/generator.pt", 1)
    write_weights("gan/optimizer.pt", 2)
    assert store.load("gan")["w"][0] == 1
    write_weights("gan/critic.pt", 3)
    with pytest.raises(tensorkeep.Unsupported, match=r"critic\.pt and generator\.pt"):
        store.load("gan")


def test_an_unknown_class_is_a_placeholder_that_can_be_saved_again(store, write_weights, capfd):
    path = write_weights("model.pt", 1, args=Namespace(lr=0.1))
    store.save(store.load(path), "run")
    args = store.load("run")["args"]
    assert (type(args), args.name, args.contents) == (tensorkeep.Placeholder, "argparse.Namespace", {"lr": 0.1})
    assert tensorkeep._engine.main(["tensorkeep", "show", str(path)]) == 0
    assert "placeholder for argparse.Namespace" in capfd.readouterr().out
