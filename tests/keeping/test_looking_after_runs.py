"""An evaluator beside the trainer, going back to an earlier step, and what users do to whole runs."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from soak import share

import tensorkeep
from tensorkeep import Checkpointer, Keep, Store

BEST = {"best": 1, "by": "loss", "mode": "min"}
SLEEPER = "import sys, time, tensorkeep; c = tensorkeep.Checkpointer(sys.argv[1], 'run'); c.save(1).result()\n"
SLEEPER += "print(flush=True); time.sleep(900)"


@pytest.fixture(params=["directory", "s3"])
def anywhere(request, store):
    return store if request.param == "directory" else Store(request.getfixturevalue("s3_url"))


def cli(store, *words):
    return subprocess.check_output([sys.executable, "-m", "tensorkeep", "--store", store.location, *words], text=True)


def steps(store, run="run"):
    return sorted(one.step for one in store.checkpoints(run))


def save(ckpt, losses):
    for step, loss in losses.items():
        ckpt.save(step, metrics={"loss": loss}).result()


def test_a_slow_evaluator_finds_the_true_best(anywhere, caplog):
    store, losses = anywhere, {1: 5, 2: 1, 3: 4, 4: 3, 5: 2, 6: 6}
    watch = store.watch("run", timeout=0)
    with pytest.raises(TimeoutError):
        next(watch)
    with Checkpointer(store, "run", keep=Keep(last=1, unscored=4, **BEST)) as ckpt:
        save(ckpt, dict.fromkeys([1, 2, 3]))
        store.annotate(next(watch), metrics={"loss": losses[1]})
    # Leaving `keep` out keeps the rule.
    with Checkpointer(store, "run") as ckpt:
        ckpt.restore()
        save(ckpt, dict.fromkeys([4, 5]))
        for _ in range(4):
            store.annotate(one := next(watch), metrics={"loss": losses[one.step]})
        save(ckpt, {6: None})
    assert [one.step for one in watch] == [6] and store.get("run@best").step == 2
    assert steps(store) == [2, 5, 6] and not [one for one in caplog.messages if "watch" in one or "never" in one]


def test_a_watch_waits_through_a_kill_and_ends_with_the_run(store):
    seen = []
    watcher = threading.Thread(target=lambda: seen.extend(one.step for one in store.watch("run", timeout="1m")))
    watcher.start()
    with subprocess.Popen([sys.executable, "-c", SLEEPER, store.location], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert store.run("run").alive and " running " in cli(store, "ls")
        with pytest.raises(tensorkeep.Conflict, match="working on it"):
            store.remove_run("run")
        process.kill()
    assert (store.run("run").status, store.run("run").alive) == ("running", False) and " lost " in cli(store, "ls")
    watcher.join(0.7)
    assert watcher.is_alive()
    with Checkpointer(store, "run", keep="all") as ckpt:
        ckpt.restore()
        ckpt.save(2)
    watcher.join()
    assert seen == [1, 2] and cli(store, "watch", "run").split() == [one.id for one in store.run("run").outputs]


def test_a_watch_says_what_it_missed(store, caplog):
    watch = store.watch("run")
    with Checkpointer(store, "run", keep=Keep(last=1)) as ckpt:
        save(ckpt, {1: 1})
        next(watch)
        save(ckpt, {2: 1, 3: 1})
    assert [one.step for one in watch] == [3] and "dropped 1 checkpoint before" in caplog.text


@pytest.mark.skipif(share(True, False), reason="takes four minutes, and runs in `make soak`")
@pytest.mark.timeout(600)
def test_a_run_on_another_machine_is_alive_until_two_minutes_after_its_death(s3_url):
    store, elsewhere = Store(s3_url), ["unshare", "--user", "--pid", "--fork", "--kill-child"]
    with subprocess.Popen([*elsewhere, sys.executable, "-c", SLEEPER, s3_url], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        log = json.loads(cli(store, "--json", "du"))["log"]
        for _ in range(27):
            time.sleep(5)
            assert store.run("run").alive
        process.send_signal(signal.SIGKILL)
    killed = time.monotonic()
    while store.run("run").alive:
        time.sleep(1)
        assert time.monotonic() - killed < 120
    print(f"seen as dead after {time.monotonic() - killed:.0f} s")
    assert json.loads(cli(store, "--json", "du"))["log"] == log


def test_unscored_needs_a_metric():
    for rules in {"last": 1, "unscored": 2}, BEST | {"unscored": 0}:
        with pytest.raises(ValueError, match="unscored"):
            Keep(**rules)


def test_prune_applies_a_rule_and_makes_it_the_runs(anywhere):
    store, keep = anywhere, Keep(last=1, **BEST)
    for step, loss in enumerate([3, 1, 4, 2, 5], 1):
        store.save({"step": step}, "run", step=step, metrics={"loss": loss})
    store.pin("run@3")
    assert [one.step for one in store.prune("run", keep, dry_run=True)] == [1, 4] and len(steps(store)) == 5
    with pytest.raises(ValueError, match="none of its checkpoints has"):
        store.prune("run", Keep(best=1, by="los", mode="min"))
    assert [(one.step, one.held) for one in store.prune("run", keep)] == [(1, False), (4, False)]
    assert Store(store.location).get("run@best").step == 2 and store.prune("run", keep) == []
    with Checkpointer(store, "run") as ckpt:
        ckpt.restore()
        save(ckpt, {6: 9, 7: 9, 8: 9})
    assert steps(store) == [2, 3, 7, 8]


def test_a_trainer_spares_what_a_prune_beside_it_keeps_and_the_mirror_learns_the_rule(store, tmp_path):
    with Checkpointer(store, "run", keep=Keep(last=2), mirror=tmp_path / "mirror") as ckpt:
        save(ckpt, {1: 1, 2: 2})
        assert cli(store, "prune", "run", "--best", "1", "--by", "loss", "--mode", "min").startswith("These rules keep")
        store.annotate_run("run", note="good")
        save(ckpt, {3: 3, 4: 4, 5: 5})
    for one in store, Store(tmp_path / "mirror"):
        assert (steps(one), one.get("run@best").step, one.run("run").note) == ([1, 4, 5], 1, "good")


@pytest.mark.parametrize("how", ["restore", "rewind", "same attempt"])
def test_best_follows_the_present_line(store, how):
    keep = Keep(last=1, every_steps=2, **BEST)
    ckpt = Checkpointer(store, "run", keep=keep)
    save(ckpt, {1: 9, 2: 8, 3: 1, 4: 7})
    if how == "rewind":
        store.rewind("run@2")
        assert store.get("run@best").step == 2
    if how != "same attempt":
        ckpt.close()
        ckpt = Checkpointer(store, "run", keep=keep)
    assert ckpt.restore(None if how == "rewind" else 2).step == 2
    # A tick saves what is best on this line, although the abandoned one had better.
    assert ckpt.tick(3, {"loss": 5}).result()
    save(ckpt, {4: 6, 6: 7})
    assert store.get("run@best").metrics == {"loss": 5}
    assert {1, 5} <= {one.metrics["loss"] for one in store.checkpoints()}
    # Going back to the same checkpoint once more abandons that line too.
    ckpt.restore(np.int64(2))
    save(ckpt, {3: 7.5})
    assert store.get("run@best").metrics == {"loss": 7.5}


def test_best_is_still_found_across_ordinary_resumes_and_repeated_steps(store):
    for losses in {1: 5, 2: 1, 0: 4}, {1: 3, 2: 4}, {3: 2}:
        with Checkpointer(store, "run", keep=Keep(last=1, **BEST)) as ckpt:
            ckpt.restore()
            save(ckpt, losses)
    assert store.get("run@best").metrics == {"loss": 1} and len(steps(store)) == 2


def test_a_fork_takes_everything_once(store):
    state = {"n": 5}
    with Checkpointer(store, "run", state={"state": state}, keep="all") as ckpt:
        ckpt.save(5)
        draw = np.random.random()
    for expected in 5, 6:
        state = {}
        with Checkpointer(store, "fork", state={"state": state}) as ckpt:
            assert ckpt.restore(fork_from="run@5").step == state["n"] == expected
            assert expected == 6 or np.random.random() == draw
            state["n"] += 1
            ckpt.save(state["n"])
    assert store.run("fork").inputs == [store.get("run@5")]
    with pytest.raises(ValueError, match="both"):
        Checkpointer(store, "fork").restore(5, fork_from="run")
    with pytest.raises(tensorkeep.NotFound, match="step 5"):
        Checkpointer(store, "fork").restore(5)


def test_a_removed_run_leaves_its_lineage_and_frees_what_du_said(store):
    own, common = (np.random.default_rng(seed).integers(0, 256, 3 << 20, np.uint8) for seed in (1, 2))
    with Checkpointer(store, "old", state={"own": own, "common": common}, config={"a": 1}, tags=["t"]) as ckpt:
        parent = ckpt.save(1).result()
    child = store.save({"common": common}, "child", parents=[parent])
    for protect, release in (
        (lambda: store.pin("old"), lambda: store.pin("old", False)),
        (lambda: store.register("old", "m"), lambda: store.archive("m:1")),
    ):
        protect()
        with pytest.raises(tensorkeep.Conflict, match="cannot remove run"):
            store.remove_run("old")
        release()
    usage = json.loads(cli(store, "--json", "du"))
    assert usage["deduplicated"] == 3 << 20 and "Would remove" in cli(store, "rm", "--run", "old", "--dry-run")
    store.remove_run("old")
    assert abs(store.gc() - usage["runs"][1]["frees"]) < 10_000 and store.verify().ok
    assert [run.name for run in store.runs()] == ["child"] and store.checkpoints() == [child]
    assert "old@1" in cli(store, "lineage", "child") and store.get(parent).config == {"a": 1}
    with pytest.raises(tensorkeep.NotFound):
        store.run("old")
    with Checkpointer(store, "old") as ckpt:
        assert ckpt.restore() is None
    again = store.run("old")
    assert (again.config, again.tags, len(again.attempts)) == ({}, [], 1)


def test_a_runs_annotation_lasts_and_travels(store, tmp_path):
    store.save(1, "run")
    assert store.annotate_run("run", tags=["a", "b"], note="first").note == "first"
    cli(store, "annotate", "--run", "run", "--untag", "a", "--tag", "c")
    with Checkpointer(store, "run", tags=["d"], restart=True) as ckpt:
        ckpt.save(1)
    store.push("run", tmp_path / "other")
    for one in store, Store(tmp_path / "other"):
        assert (one.run("run").tags, one.run("run").note) == (["b", "c", "d"], "first")
    assert store.annotate_run("run", note="").note is None and store.checkpoints()[-1].tags == []


def test_these_edits_outlast_a_summary(store):
    store.archive(store.publish(store.register(store.save(1, "run", metrics={"loss": 1}), "chat")))
    store.unarchive("chat:1")
    store.prune("run", Keep(**BEST))
    store.annotate_run("run", note="kept")
    store.save(1, "gone")
    store.remove_run("gone")
    for number in range(100):
        store.pin("run", number % 2)
    assert any(name.startswith("catalog") for name in os.listdir(f"{store.location}/summaries"))
    fresh = Store(store.location)
    assert [(run.name, run.note) for run in fresh.runs()] == [("run", "kept")]
    assert fresh.get("run@best").versions == ["chat:1"] and fresh.versions()[0].status == "published"


def test_versions_are_found_by_tag_metric_and_status(store):
    for number, (accuracy, tags) in enumerate([(0.5, ["a"]), (0.9, ["a", "b"]), (float("nan"), []), (None, [])]):
        store.register(store.annotate(store.save(number, "run", metrics={"top=1": accuracy}), tags=tags), "chat")
    store.publish("chat:2")
    store.archive(store.alias("chat:1", "prod"))

    def found(**query):
        return [one.version for one in store.versions(**query)]

    assert (found(tags="a"), found(tags="a", archived=True), found(status="archived")) == ([2], [2, 1], [1])
    for metrics in "top=1 >= 9e-1", ["top=1>0.6", "top=1<1"], {"top=1": 0.9}, {"top=1": (0.6, None)}, {"top=1": "!=1"}:
        assert found(metrics=metrics) == [2]
    for query in {"metrics": "loss>0,5"}, {"metrics": ">1"}, {"metrics": "loss=>1"}, {"status": "live"}:
        with pytest.raises(ValueError, match="hint"):
            found(**query)
    assert "chat:2" in cli(store, "model", "ls", "--status", "published", "--tag", "b", "--metric", "top=1>0")
    assert "Unarchived" in cli(store, "model", "unarchive", "chat:1") and store.versions()[-1].aliases == []
    with pytest.raises(tensorkeep.Conflict):
        store.remove("chat:1")
    store.remove(store.archive("chat:1"))
    with pytest.raises(tensorkeep.NotFound, match="dropped"):
        store.unarchive("chat:1")
