import argparse
import platform
import socket
from pathlib import Path

import pytest
from saved_runs import restore, save, steps

from tensorkeep import Checkpointer, Conflict, Keep, NotFound, RunTakenOver, Store


@pytest.mark.parametrize("call", ["tick", "save"])
def test_writing_to_a_run_without_restoring_it_is_a_conflict(tmp_path, call):
    save(tmp_path, {}, 5)
    with Checkpointer(tmp_path, "run") as ckpt, pytest.raises(Conflict, match=r"restore\(\).*restart=True"):
        getattr(ckpt, call)(1)
    assert steps(tmp_path) == [5]


def test_restart_leaves_earlier_checkpoints_out_of_latest_best_and_keep(tmp_path):
    keep = Keep(last=1, best=1, by="loss", mode="min")
    with Checkpointer(tmp_path, "run", keep=keep) as ckpt:
        earlier = ckpt.tick(50, {"loss": 0.1}).result()
    with Checkpointer(tmp_path, "run", keep=keep, restart=True) as ckpt:
        assert ckpt.restore() is None
        with pytest.raises(NotFound):
            ckpt.store.get("run@latest")
        for step in (1, 2, 3):
            ckpt.tick(step, {"loss": step})
    assert (ckpt.store.get("run@best").step, restore(tmp_path, {}).step) == (1, 3)
    assert ckpt.store.get(earlier).held


@pytest.mark.parametrize("background", [True, False])
def test_a_newer_attempt_takes_over_once_it_has_saved(tmp_path, background):
    older = Checkpointer(tmp_path, "run", keep="all", background=background)
    older.save(1).result()
    with Checkpointer(tmp_path, "run", keep="all") as newer:
        newer.restore()
        older.save(2).result()
        newer.save(3)
    with pytest.raises(RunTakenOver), older:
        older.save(4)
    assert (steps(tmp_path), newer.store.run("run").status) == ([1, 2, 3], "finished")


def test_a_run_records_its_settings_and_each_attempt(tmp_path):
    config = argparse.Namespace(lr=0.1, out=Path("a"), betas=(0.9, 0.99))
    with Checkpointer(tmp_path, "run", config=config, labels={"cat": 0}, tags="first") as ckpt:
        saved = ckpt.save(1).result()
        assert ckpt.store.run("run").status == "running"
    with pytest.raises(KeyError), Checkpointer(tmp_path, "run", tags=["second"]):
        raise KeyError
    run = Store(tmp_path).run("run")
    assert run.config == saved.config == {"lr": 0.1, "out": "a", "betas": [0.9, 0.99]}
    assert run.labels == saved.labels == {"cat": 0}
    assert (run.tags, run.status) == (["first", "second"], "failed")
    assert [one.status for one in run.attempts] == ["finished", "failed"]
    assert (run.attempts[0].host, run.attempts[0].versions["python"]) == (
        socket.gethostname(),
        platform.python_version(),
    )


def test_only_a_changed_config_warns(tmp_path, caplog):
    for lr, warnings in [(0.1, 0), (0.1, 0), (0.2, 1)]:
        config = {"optimizer": {"lr": lr, "eps": 1e-8 / 3}, "hook": object(), "limit": float("nan")}
        with Checkpointer(tmp_path, "run", config=config) as ckpt:
            ckpt.restore()
            ckpt.save(1)
        assert len(caplog.records) == warnings
    assert caplog.records[0].getMessage().endswith(")\n  optimizer.lr: was 0.1, now 0.2")
