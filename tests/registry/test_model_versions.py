"""The registry, as Python sees it."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensorkeep

REGISTER = """
import sys, tensorkeep
store = tensorkeep.Store(sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
print(*(store.register(sys.argv[2], "chat").version for _ in range(10)))
"""


@pytest.fixture
def store(tmp_path):
    store = tensorkeep.Store(tmp_path / "store")
    for step in range(4):
        store.save({"weights": np.full(3, step)}, "base", step=step)
    return store


def test_a_version_from_registration_to_removal(store):
    version = store.register("base@1", "chat")
    assert (version.model, version.version, version.aliases, version.status) == ("chat", 1, [], "registered")
    assert version.checkpoint == store.get("base@1") and version.checkpoint.versions == ["chat:1"]
    assert store.alias("chat:1", "prod").aliases == ["prod"]
    assert store.publish("chat:prod").status == "published"
    with pytest.raises(tensorkeep.Conflict, match=r"published as chat:1\nhint: archive chat:1"):
        store.remove("base@1")
    with pytest.raises(tensorkeep.Conflict, match="published as chat:1"):
        store.annotate(version, note="late")

    assert store.unalias("chat:prod").aliases == []
    assert store.archive(version).status == "archived"
    assert (store.versions(), store.versions("chat", archived=True)) == ([], [version])
    store.remove(version)
    with pytest.raises(tensorkeep.NotFound, match="dropped"):
        store.register(version, "chat")


def test_a_version_works_wherever_a_ref_does(store, tmp_path):
    version = store.alias(store.register("base@2", "chat"), "prod")
    for number, ref in enumerate([version, pickle.loads(pickle.dumps(version)), str(version), "chat:prod"]):
        assert store.load(ref)["weights"].tolist() == [2, 2, 2]
        assert store.save({}, "child", parents=[ref]).parents == [version.checkpoint.id]
        assert store.export(ref, tmp_path / f"{number}.safetensors").exists()
        state = {"weights": np.zeros(3, dtype=int)}
        with tensorkeep.Checkpointer(store, f"tuned{number}", state=state, rng=False) as checkpointer:
            assert checkpointer.restore(ref).checkpoint == version.checkpoint
        assert state["weights"].tolist() == [2, 2, 2]


def test_keep_spares_what_is_registered(store):
    state, keep = {"weights": np.zeros(3)}, tensorkeep.Keep(last=1)
    with tensorkeep.Checkpointer(store, "run", state=state, keep=keep) as checkpointer:
        store.register(checkpointer.save(1).result(), "chat")
        for step in (2, 3):
            checkpointer.save(step)
    assert [checkpoint.step for checkpoint in store.checkpoints("run")] == [3, 1]


@pytest.mark.parametrize("alias", [3, "3", None])
def test_an_alias_is_a_word(store, alias):
    with pytest.raises(tensorkeep.TensorkeepError, match="the alias"):
        store.alias(store.register("base", "chat"), alias)


def test_listing_makes_no_store(tmp_path):
    assert tensorkeep.Store(tmp_path / "new").versions() == []
    assert not (tmp_path / "new").exists()


def test_processes_that_register_at_once_get_distinct_versions(store):
    commands = [[sys.executable, "-c", REGISTER, store.location, f"base@{step}"] for step in range(4)]
    processes = [subprocess.Popen(one, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for one in commands]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    for process in processes:
        process.stdin.close()
    told = {}
    for step, process in enumerate(processes):
        with process:
            told |= {int(number): step for number in process.stdout.read().split()}
    assert sorted(told) == list(range(1, 41))
    assert {version.version: version.checkpoint.step for version in store.versions("chat")} == told
