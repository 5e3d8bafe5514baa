"""Pins, versions, aliases and annotations between stores. The simulation has the faults and the races."""

import subprocess
import sys
import time

import pytest

import tensorkeep

LAST = tensorkeep.Keep(last=1)
BEST = tensorkeep.Keep(last=1, best=1, by="loss", mode="min")


@pytest.fixture(params=["directory", "s3"])
def bucket(request, tmp_path):
    return tensorkeep.Store(request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path / "bucket")


@pytest.fixture
def team(tmp_path):
    return tensorkeep.Store(tmp_path / "team")


@pytest.fixture
def saved(store):
    return [store.save({"step": step}, "run", step=step) for step in (1, 2)]


def train(store, mirror, steps, keep=BEST):
    state = {"step": 0}
    with tensorkeep.Checkpointer(store, "run", state={"x": state}, keep=keep, mirror=mirror) as ckpt:
        ckpt.restore()
        for state["step"] in steps:
            ckpt.save(state["step"])


def steps(store):
    return sorted(checkpoint.step for checkpoint in store.checkpoints())


def registry(store):
    return [(str(one), one.checkpoint.step, one.status, *one.aliases) for one in store.versions(archived=True)]


def test_prod_outlives_a_run_that_goes_on_elsewhere(store, bucket, tmp_path, caplog):
    train(store, bucket, [1, 2], LAST)
    store.alias(store.register("run@2", "chat"), "prod")
    store.annotate("chat:prod", metrics={"score": 0.9}, note="ship it", tags=["good"])
    store.push("chat:prod", bucket)
    train(tmp_path / "other machine", bucket, [3, 4], LAST)
    assert steps(bucket) == [2, 4]

    teammate = tensorkeep.Store(tmp_path / "teammate")
    pull = ["--store", teammate.location, "pull", "chat:prod", bucket.location]
    said = subprocess.run([sys.executable, "-m", "tensorkeep", *pull], capture_output=True, text=True, check=True)
    assert ("registered as chat:1" in said.stdout, said.stderr, caplog.text) == (True, "", "")
    assert teammate.versions() == store.versions()
    assert teammate.load("chat:prod")["x"] == {"step": 2}


def test_what_is_said_after_mirroring_reaches_the_mirror_by_wait(store, bucket, tmp_path, caplog):
    with tensorkeep.Checkpointer(store, "run", state={"x": {"step": 0}}, keep="all", mirror=bucket) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, metrics={"loss": 1 / step})
        ckpt.wait()
        store.pin("run@1")
        store.annotate("run@2", metrics={"loss": 0.01})
        store.publish(store.alias(store.register("run@3", "chat"), "prod"))
        ckpt.wait()
        assert (bucket.checkpoints(), bucket.versions()) == (store.checkpoints(), store.versions())
    train(tmp_path / "other machine", bucket, [5, 6])
    assert {1, 2, 3, 6} <= set(steps(bucket)) and bucket.get("run@best").step == 2
    assert len(caplog.records) == 1 and "stricter" in caplog.text


def test_it_also_gets_there_between_saves(store, team):
    with tensorkeep.Checkpointer(store, "run", state={"x": [1]}, mirror=team) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        store.register("run@1", "chat")
        deadline = time.monotonic() + 120
        while not team.versions() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert registry(team) == [("chat:1", 1, "registered")]


def test_a_restore_hears_the_mirrors_scores_but_takes_back_no_pin(store, team):
    train(store, team, [1, 2, 3], keep="all")
    store.pin("run@2")
    train(store, team, [], keep="all")
    store.pin("run@2", False)
    team.annotate("run@1", metrics={"loss": 0.1})
    train(store, team, [4])
    assert (steps(store), steps(team)) == ([1, 4], [1, 2, 4])


def test_a_pin_arrives_where_the_bytes_are_and_is_not_taken_back(store, team, saved):
    store.push("run@1", team)
    store.pin("run@1")
    assert store.push("run@1", team).pinned
    store.pin("run@1", False)
    assert store.push("run@1", team).pinned


def test_only_a_ref_that_names_an_alias_moves_it(store, team, saved, caplog):
    store.alias(store.register("run@1", "chat"), "prod")
    store.alias("chat:1", "canary")
    store.push("run@1", team)
    store.alias(store.register("run@2", "chat"), "prod")
    store.alias("chat:2", "canary")
    store.push("chat:2", team)
    assert registry(team) == [("chat:2", 2, "registered"), ("chat:1", 1, "registered", "canary", "prod")]
    assert "chat:prod stays chat:1" in caplog.text
    store.push("chat:prod", team)
    assert registry(team) == [("chat:2", 2, "registered", "prod"), ("chat:1", 1, "registered", "canary")]


def test_a_stale_store_brings_back_no_alias_and_no_version(store, team, saved, tmp_path, caplog):
    stale = tensorkeep.Store(tmp_path / "stale")
    team.pull("run@2", store)
    store.alias(store.register("run@1", "chat"), "prod")
    stale.pull("chat:prod", store)
    store.alias(store.register("run@2", "chat"), "prod")
    stale.push("run@1", store)
    store.unalias("chat:prod")
    stale.push("chat:1", store)
    assert (registry(store), caplog.text) == ([("chat:2", 2, "registered"), ("chat:1", 1, "registered")], "")

    store.archive("chat:1")
    stale.push("run@1", store)
    assert "nothing protects" in caplog.text
    with pytest.raises(tensorkeep.Conflict, match="archived there"):
        stale.push("chat:prod", store)
    store.push("chat:1", stale)
    store.push("chat:1", team)
    assert registry(store)[1] == ("chat:1", 1, "archived")
    assert (registry(stale), registry(team)) == ([("chat:1", 1, "registered", "prod")], [])


@pytest.mark.parametrize("is_removed", [False, True])
def test_the_later_edit_of_each_annotation_stays(store, team, saved, is_removed):
    store.annotate("run@1", metrics={"a": 1, "b": 1}, note="old", tags=["draft", "kept"])
    store.push("run@1", team)
    team.annotate("run@1", metrics={"a": 2}, note="", tags=["kept", "reviewed"])
    store.annotate("run@1", metrics={"b": 2, "c": 2}, tags=["draft", "kept", "long"])
    if is_removed:
        team.remove("run@1")
    for merged in (store.push("run@1", team), store.pull("run@1", team)):
        assert (merged.metrics, merged.note) == ({"a": 2, "b": 2, "c": 2}, None)
        assert set(merged.tags) == {"kept", "long", "reviewed"}


def test_a_published_checkpoint_takes_no_annotations(store, team, saved, caplog):
    store.push(store.register("run@1", "chat"), team)
    team.publish("chat:1")
    store.annotate("run@1", note="late")
    assert store.push("run@1", team).note is None
    assert "published as chat:1" in caplog.text


def test_one_number_for_two_checkpoints(store, team, saved, caplog):
    store.push("run@2", team)
    team.register("run@2", "chat")
    version = store.alias(store.register("run@1", "chat"), "prod")
    for ref in ("chat:1", "chat:prod", version):
        with pytest.raises(tensorkeep.Conflict, match="chat:1 is run@2"):
            store.push(ref, team)
        with pytest.raises(tensorkeep.Conflict, match="chat:1 is run@2"):
            team.pull(ref, store)
    assert (steps(team), caplog.text) == ([2], "")
    store.register("run@1", "other")
    assert store.push("other:1", team).pinned
    assert caplog.text.count("chat:1 is run@2") == 1
    assert registry(team) == [("chat:1", 2, "registered"), ("other:1", 1, "registered")]


def test_a_mirror_warns_of_such_a_number_once(store, team, caplog):
    team.register(team.save({}, "earlier"), "chat")
    train(store, team, [1])
    store.register("run@1", "chat")
    train(store, team, [2, 3, 4])
    assert (team.get("run@1").pinned, caplog.text.count("chat:1 is earlier")) == (True, 1)


def test_a_start_from_an_alias_follows_the_mirror_unless_it_was_set_here(store, team, caplog):
    def started_from_prod():
        state = {"step": 0}
        with tensorkeep.Checkpointer(store, "tuned", state={"x": state}, mirror=team) as ckpt:
            ckpt.restore(start_from="chat:prod", only=["x"])
        return state["step"]

    for step in (1, 2):
        team.alias(team.register(team.save({"x": {"step": step}}, "run"), "chat"), "prod")
        assert (started_from_prod(), store.load("chat:prod")["x"]["step"], caplog.text) == (step, step, "")
    store.alias("chat:1", "prod")
    assert started_from_prod() == 1
    assert "the local one is used" in caplog.text
