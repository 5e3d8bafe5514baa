import shutil

import numpy as np
import pytest
import torch

from tensorkeep import Checkpointer, Keep, StorageError


def held(ckpt):
    return [one.step for one in ckpt.store.run("run").outputs]


def noise(size=1 << 16):
    return np.random.default_rng().integers(0, 256, size, np.uint8)


def save_noise(ckpt, state, step):
    state["weights"] = noise()
    return ckpt.save(step).result()


@pytest.mark.parametrize("background", [True, False])
def test_last_1_and_the_next_save_fails(tmp_path, background):
    state, manifests = {}, tmp_path / "manifests"
    with Checkpointer(tmp_path, "run", state={"it": state}, keep=Keep(last=1), background=background) as ckpt:
        save_noise(ckpt, state, 1)
        first = state["weights"]
        aside = manifests.rename(tmp_path / "aside")
        manifests.touch()
        with pytest.raises(StorageError):
            save_noise(ckpt, state, 2)
        manifests.unlink()
        aside.rename(manifests)
        assert held(ckpt) == [1]
        assert np.array_equal(ckpt.store.load("run")["it"]["weights"], first)
    assert held(ckpt) == [2]


@pytest.mark.parametrize("form", ["source", "start_from"])
def test_a_run_starts_from_another_runs_checkpoint(tmp_path, form):
    model = torch.nn.Linear(128, 128)
    with Checkpointer(tmp_path, "base", state={"model": model}) as ckpt:
        base, weight = ckpt.save(9).result(), model.weight.detach().clone()
    with Checkpointer(tmp_path, "run", state={"model": model}, keep=Keep(last=1)) as ckpt:
        ckpt.restore(**{form: "base"})
        for step in (10, 11, 12):
            ckpt.save(step)
            model.reset_parameters()
    assert (held(ckpt), ckpt.store.run("base").outputs) == ([12], [base])
    assert torch.equal(ckpt.store.load("base")["model"]["weight"], weight)


def test_an_old_file_cannot_be_deleted(tmp_path, caplog):
    state = {}
    with Checkpointer(tmp_path, "run", state={"it": state}, keep=Keep(last=1)) as ckpt:
        save_noise(ckpt, state, 1)
        # Even root cannot unlink a directory.
        [pack] = tmp_path.glob("packs/*")
        content = pack.read_bytes()
        pack.unlink()
        (pack / "busy").mkdir(parents=True)
        save_noise(ckpt, state, 2)
        assert held(ckpt) == [2]
        assert pack.name in caplog.text
        shutil.rmtree(pack)
        pack.write_bytes(content)
        save_noise(ckpt, state, 3)
    assert not pack.exists()


def test_stray_files_in_the_store(tmp_path, caplog):
    state = {}
    with Checkpointer(tmp_path, "run", state={"it": state}, keep=Keep(last=1)) as ckpt:
        save_noise(ckpt, state, 1)
        folders = [tmp_path, *(path for path in tmp_path.iterdir() if path.is_dir())]
        strays = [folder / name for folder in folders for name in ("notes.txt", ".nfs0001", "model.tmp", "7")]
        for stray in strays:
            stray.write_text("mine")
        save_noise(ckpt, state, 2)
    ckpt.store.gc()
    assert [stray.read_text() for stray in strays] == ["mine"] * len(strays)
    assert (held(ckpt), ckpt.store.verify().ok, caplog.records) == ([2], True, [])


def test_a_damaged_checkpoint_does_not_take_the_place_of_an_intact_one(tmp_path):
    state = {}
    with Checkpointer(tmp_path, "run", state={"it": state}, keep=Keep(last=2)) as ckpt:
        save_noise(ckpt, state, 1)
        before = set(tmp_path.glob("packs/*"))
        save_noise(ckpt, state, 2)
        (set(tmp_path.glob("packs/*")) - before).pop().unlink()
        assert ckpt.restore().step == 1
        save_noise(ckpt, state, 3)
    assert [one.step for one in ckpt.store.run("run").outputs if not one.damaged] == [1, 3]


@pytest.mark.parametrize("frozen", [0, 7], ids=["all change", "most are frozen"])
@pytest.mark.slow
def test_the_space_comes_back_by_itself_over_500_saves(tmp_path, frozen):
    layers = [noise() for _ in range(8)]
    with Checkpointer(tmp_path, "run", state={"layers": layers}, every=1, keep=Keep(last=2), rng=False) as ckpt:
        for step in range(1, 501):
            # They freeze one by one, so that each is left in a pack of otherwise dead bytes.
            for index in range(min(frozen, step // 10), 8):
                layers[index] = noise()
            ckpt.tick(step)
    needed = (frozen + 2 * (8 - frozen)) * layers[0].nbytes
    used = sum(path.stat().st_size for folder in ("packs", "manifests") for path in (tmp_path / folder).iterdir())
    assert needed <= used <= 1.25 * needed
    assert (held(ckpt), ckpt.store.verify().ok) == ([499, 500], True)
