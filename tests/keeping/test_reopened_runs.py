"""What a run keeps when it is opened again without `keep`."""

import shutil
import time

import pytest

from tensorkeep import Checkpointer, Keep, Store

BEST = Keep(last=2, best=1, by="loss", mode="min")


def train(store, losses, **options):
    with Checkpointer(store, "run", state={"x": [0]}, every=1, **options) as ckpt:
        ckpt.restore()
        for loss in losses:
            ckpt.tick(ckpt.step + 1, {"loss": loss})


@pytest.fixture(autouse=True)
def within_one_period():
    """The default keeps the last checkpoint of every four hours."""
    if (left := -time.time() % (4 * 3600)) < 10:
        time.sleep(left)


def held(store):
    return {one.step for one in store.checkpoints("run")}


@pytest.mark.parametrize("between", [{}, {"keep": "all"}, {"enabled": False, "keep": Keep(last=1)}])
def test_its_best_rule_goes_on(store, between):
    train(store, [3, 1, 3, 3], keep=BEST)
    train(store, [], **between)
    train(store, [None, 2, 2])
    assert store.get("run@best").step == 2 and held(store) == {2, 6, 7}
    train(store, [0, 2, 2])
    assert store.get("run@best").step == 8 and held(store) == {8, 9, 10}


def test_also_on_a_new_machine(store, tmp_path, caplog):
    train(store, [3, 1, 3, 3], keep=BEST, mirror=tmp_path / "mirror")
    shutil.rmtree(store.location)
    train(store.location, [2, 2, 2], mirror=tmp_path / "mirror")
    assert held(Store(tmp_path / "mirror")) == {2, 6, 7} and not caplog.text


def test_a_keep_that_is_given_counts_alone_and_warns_first(store, caplog):
    train(store, [3, 1, 3, 3], keep=BEST)
    train(store, [], keep=Keep(last=2))
    assert "drop 1 checkpoint that it kept so far, up to run@2" in caplog.text and 2 in held(store)
    train(store, [2], keep=Keep(last=2))
    assert held(store) == {4, 5}


@pytest.mark.parametrize("before", ["all", Keep(last=5), Keep(every_steps=2), None])
def test_thinning_a_run_that_kept_more_is_announced(store, caplog, before):
    if before:
        train(store, [1] * 6, keep=before)
    else:
        for step in range(1, 5):
            store.save({"x": [0]}, "run", step=step)
    kept = held(store)
    train(store, [])
    assert caplog.text.count("without `keep`") == 1 and held(store) == kept


def test_so_is_thinning_that_is_some_saves_away(store, caplog):
    train(store, [3, 1], keep="all")
    train(store, [])
    assert not caplog.text
    train(store, [1], keep=Keep(last=2))
    assert caplog.text.count("drop 2 checkpoints") == 1


def test_a_restart_leaves_the_rule_behind(store):
    train(store, [1], keep=BEST)
    train(store, [0, 2, 2], restart=True)
    train(store, [2])
    assert sorted(one.step for one in store.checkpoints("run")) == [1, 3, 4]
