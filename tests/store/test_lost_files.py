"""Stores that a purge of old files, or a careless copy, has taken files from."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from tensorkeep import Checkpointer, Damaged, Keep, Store

DAY = 24 * 3600
FROZEN = np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)
LOSSES = {1: 0.1, 4: 0.2}
BEST = Keep(last=1, best=1, by="loss", mode="min")


def train(root, steps, **options):
    state = {"frozen": FROZEN.copy(), "w": np.zeros(100)}
    with Checkpointer(root, "run", state=state, every=1, **{"keep": Keep(last=2)} | options) as ckpt:
        ckpt.restore()
        assert state["w"][0] == ckpt.step and np.array_equal(state["frozen"], FROZEN)
        for step in range(ckpt.step + 1, ckpt.step + 1 + steps):
            state["w"][:] = step
            ckpt.tick(step, {"loss": LOSSES.get(step, 1)})
    return ckpt.step


def times(root):
    return {path: path.stat().st_mtime for path in Path(root).rglob("*") if path.is_file()}


def let_pass(root, days):
    for path, modified in times(root).items():
        os.utime(path, (modified - days * DAY,) * 2)


def purge(root):
    for path, modified in times(root).items():
        if modified < time.time() - 10 * DAY:
            path.unlink()


@pytest.mark.parametrize("days", [1, 4, 11])
def test_a_run_outlives_daily_purges(tmp_path, days):
    for saves in range(1, 2 + 24 // days):
        assert train(tmp_path, 1) == saves
        purge(tmp_path)
        let_pass(tmp_path, days)
    last = train(tmp_path, 3)
    store = Store(tmp_path)
    assert [one.step for one in store.checkpoints("run")] == [last, last - 1] and store.verify().ok
    assert sum(path.stat().st_size for path in (tmp_path / "packs").iterdir()) < 1.2 * FROZEN.size


def test_old_files_are_written_afresh_and_not_touched(tmp_path, caplog):
    train(tmp_path, 2, keep="all")
    let_pass(tmp_path, 11)
    before = {path: modified for path, modified in times(tmp_path).items() if path.parent.name == "packs"}
    train(tmp_path, 2, keep="all")
    assert before.items() <= times(tmp_path).items() and caplog.text.count("need a mirror") == 1
    store = Store(tmp_path)
    assert store.get("run@3").added > FROZEN.size > 100 * store.get("run@4").added
    store.gc()
    purge(tmp_path)
    assert train(tmp_path, 0, keep="all") == 4


def test_a_mirror_spares_the_warning(tmp_path, caplog):
    train(tmp_path / "here", 2, mirror=tmp_path / "there", keep="all")
    let_pass(tmp_path / "here", 11)
    train(tmp_path / "here", 1, mirror=tmp_path / "there", keep="all")
    assert "need a mirror" not in caplog.text


@pytest.mark.parametrize("leaves_directory", [False, True])
@pytest.mark.parametrize("saves", [3, 120])
def test_a_missing_log_is_damage(tmp_path, leaves_directory, saves):
    for step in range(saves):
        Store(tmp_path).save({"w": np.full(1000, step)}, "precious", step=step)
    shutil.rmtree(tmp_path / "log")
    if leaves_directory:
        (tmp_path / "log").mkdir()
    packs = set((tmp_path / "packs").iterdir())
    assert not Store(tmp_path).verify().ok
    with pytest.raises(Damaged):
        Store(tmp_path).gc()
    with Checkpointer(tmp_path, "other", state={"w": np.ones(9)}, every=1, restart=True, keep=Keep(last=1)) as ckpt:
        ckpt.tick(1), ckpt.tick(2)
    assert packs <= set((tmp_path / "packs").iterdir())

    store = Store(tmp_path)
    store.repair()
    store.gc()
    assert {store.load(one)["w"][0] for one in store.checkpoints()} == set(range(saves)) and store.verify().ok


def test_a_run_does_not_start_afresh_for_want_of_its_log(tmp_path):
    train(tmp_path, 2)
    shutil.move(tmp_path / "log", tmp_path / "aside")
    with pytest.raises(Damaged, match="log"):
        train(tmp_path, 1)
    shutil.copytree(tmp_path / "aside", tmp_path / "log", dirs_exist_ok=True)
    Store(tmp_path).repair()
    assert train(tmp_path, 1) == 3


def test_a_healed_chunk_is_shared_and_warns_once(tmp_path, caplog):
    train(tmp_path, 1)
    weights = np.zeros(100)
    with open(max((tmp_path / "packs").iterdir(), key=os.path.getsize), "r+b") as pack:
        pack.seek(100_000)
        pack.write(b"xxxx")
    with Checkpointer(tmp_path, "next", state={"frozen": FROZEN, "w": weights}) as ckpt:
        added = [ckpt.save(step).result().added for step in range(10)]
    assert len(caplog.records) == 1 and max(added[1:]) < 1 << 20 < added[0]


def test_a_log_that_is_partly_copied_costs_no_checkpoint(tmp_path, caplog):
    for step in range(5):
        Store(tmp_path).save({"w": np.full(1000, step)}, "precious", step=step)
    for entry in sorted(tmp_path.glob("log/*/*"))[2:]:
        entry.unlink()
    train(tmp_path, 3)
    assert caplog.text.count("only partly copied") == 1
    store = Store(tmp_path)
    store.repair()
    assert {store.load(one)["w"][0] for one in store.checkpoints() if one.run != "run"} == set(range(5))


def test_nor_does_it_cost_the_last_two_of_a_thinned_run(tmp_path):
    train(tmp_path, 2)
    early = set(tmp_path.glob("log/*/*"))
    train(tmp_path, 5)
    for entry in set(tmp_path.glob("log/*/*")) - early:
        entry.unlink()
    with Checkpointer(tmp_path, "other", state={"x": [1]}) as ckpt:
        ckpt.save()
    store = Store(tmp_path)
    assert {store.load(one)["w"][0] for one in store.repair().recovered} == {6, 7}


@pytest.mark.parametrize("has_marker", [True, False])
def test_a_run_whose_checkpoints_were_recovered_is_told_where_they_are(tmp_path, caplog, has_marker):
    train(tmp_path, 2)
    shutil.rmtree(tmp_path / "log")
    if not has_marker:
        (tmp_path / "tensorkeep.json").unlink()
    assert len(Store(tmp_path).repair().recovered) == 2
    assert train(tmp_path, 0) == 0 and 'into run "recovered" that may belong to it' in caplog.text


def test_a_purged_best_makes_way_for_the_next(tmp_path, caplog):
    train(tmp_path, 2, keep=BEST)
    let_pass(tmp_path, 11)
    train(tmp_path, 1, keep=BEST)
    purge(tmp_path)
    train(tmp_path, 3, keep=BEST)
    assert Store(tmp_path).load("run@best")["w"][0] == 4 and caplog.text.count("can no longer be loaded") == 1


@pytest.mark.parametrize("enabled", [True, False])
def test_a_purged_checkpoint_is_restored_from_the_mirror(tmp_path, enabled):
    here, options = tmp_path / "here", {"keep": "all", "mirror": tmp_path / "there"}
    train(here, 2, **options)
    let_pass(here, 11)
    train(here, 1, **options)
    purge(here)
    state = {"frozen": FROZEN.copy(), "w": np.zeros(100)}
    with Checkpointer(here, "run", state=state, enabled=enabled, **options) as ckpt:
        assert ckpt.restore("run@1").step == state["w"][0] == 1


def test_importing_or_pulling_again_renews_what_is_old(tmp_path):
    np.save(tmp_path / "base.npy", FROZEN)
    here, there = Store(tmp_path / "here"), Store(tmp_path / "there")
    there.save({"w": FROZEN[::-1].copy()}, "pulled")
    for _ in range(2):
        let_pass(here.location, 11)
        here = Store(here.location)
        here.import_path(tmp_path / "base.npy", "imported")
        here.pull("pulled", there)
    purge(here.location)
    here = Store(here.location)
    assert np.array_equal(here.load("imported"), FROZEN) and np.array_equal(here.load("pulled")["w"], FROZEN[::-1])


def test_the_manifests_of_killed_attempts_are_cleaned_up_in_silence(tmp_path, caplog):
    train(tmp_path, 1)
    sample = next((tmp_path / "manifests").iterdir()).read_bytes()
    orphans = [tmp_path / "manifests" / f"{number:032x}" for number in range(4)]
    for orphan in orphans:
        with Checkpointer(tmp_path, "killed", state={}):
            orphan.write_bytes(sample)
            os.utime(orphan, ns=(time.time_ns(),) * 2)
    train(tmp_path, 1)
    assert not caplog.records and not any(orphan.exists() for orphan in orphans)


def test_so_are_retired_manifests_that_a_kill_kept_from_being_deleted(tmp_path, caplog):
    store = Store(tmp_path)
    removed = [store.save([step], "old", step=step) for step in range(4)]
    manifests = {path: path.read_bytes() for path in (tmp_path / "manifests").iterdir()}
    for checkpoint in removed:
        store.remove(checkpoint)
    store.gc()
    while not list(tmp_path.glob("summaries/catalog-*")):
        store.save([0], "filler")
    for path, content in manifests.items():
        path.write_bytes(content)
    train(tmp_path, 1)
    assert not caplog.records and not any(path.exists() for path in manifests)
