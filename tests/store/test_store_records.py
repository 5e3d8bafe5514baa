"""Refs, records, and the calls that change them."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest

from tensorkeep import Checkpointer, Conflict, Keep, NotFound, Store


@pytest.fixture
def saved(store):
    """Each holds its position. The run went back from step 700 to step 100."""
    details = [(100, "final"), (700, "final"), (100, None), (None, None)]
    return [store.save(index, "gpt2", step=step, name=name) for index, (step, name) in enumerate(details)]


def test_refs(store, saved):
    refs = {"gpt2": 3, "gpt2@latest": 3, "gpt2@100": 2, "gpt2@0700": 1, "gpt2/final": 1, saved[0]: 0}
    refs |= {saved[0].id: 0, saved[1].id[:8]: 1, saved[2].id.upper(): 2}
    assert {ref: store.load(ref) for ref in refs} == refs
    assert [store.get(ref) for ref in refs] == [saved[index] for index in refs.values()]


def test_a_run_named_like_an_id_comes_first(store, saved):
    store.save("the run", saved[0].id[:8])
    assert store.load(saved[0].id[:8]) == "the run"


def test_a_record_always_means_its_own_checkpoint(store, saved):
    store.save("the run", saved[0].id)
    assert store.load(saved[0]) == 0


def test_best(store):
    with Checkpointer(store, "run", keep=Keep(best=1, by="loss", mode="min")) as ckpt:
        for step, loss in enumerate([3, 1, 2]):
            ckpt.save(step, metrics={"loss": loss})
    assert store.get("run@best").step == 1


@pytest.mark.parametrize(
    "ref", ["gpt", "GPT2", "gpt2 ", "gpt2@5", "gpt2@-1", "gpt2@1e2", "gpt2@best", "gpt2/Final", "gpt2:1", "0" * 32]
)
def test_a_near_miss_is_not_found_and_gets_a_hint(store, saved, ref):
    with pytest.raises(NotFound, match="\nhint: "):
        store.load(ref)


@pytest.mark.parametrize("ref", ["", "@1", "gpt2@", None, 100, "\udcff"], ids=ascii)
def test_what_is_no_ref(store, saved, ref):
    with pytest.raises(ValueError, match="ref"):
        store.get(ref)


@pytest.mark.parametrize(
    "name", ["模型 1", "..", "lr=1e-3,wd=0.1", "a\\b", "latest", "*", "x" * 300], ids=lambda x: x[:20]
)
def test_run_names(store, name):
    assert store.load(f"{store.save(1, name).run}@latest") == 1
    assert [run.name for run in store.runs()] == [name]


@pytest.mark.parametrize(
    "arguments",
    [{"run": name} for name in ["", "a/b", "a@b", "a:b", "a\n", None]]
    + [{"step": step} for step in [-1, 1.5, "1", True, 2**64]]
    + [{"name": ""}, {"metrics": {"loss": "low"}}, {"metrics": {"loss": np.ones(2)}}, {"metrics": 0.5}],
    ids=repr,
)
def test_bad_arguments_save_nothing(store, saved, arguments):
    with pytest.raises(ValueError, match="\nhint: "):
        store.save(1, **{"run": "run"} | arguments)
    assert store.checkpoints() == saved[::-1]


def test_a_record(store):
    before, weights = datetime.now(UTC), np.random.default_rng(0).random(10_000)
    metrics = {"loss": np.float32(0.5), "third": 1 / 3, "low": -math.inf, "nan": math.nan}
    first = store.save(weights, "base", step=np.int64(3), name="a", metrics=metrics)
    second = store.save(weights, "tuned", parents=["base", first])
    record = Store(store.location).get(first)
    assert (record.run, record.step, record.name, record.kind, record.framework) == ("base", 3, "a", "state", "numpy")
    assert math.isnan(record.metrics.pop("nan"))
    assert record.metrics == {"loss": 0.5, "third": 1 / 3, "low": -math.inf}
    assert before <= record.created <= second.created
    assert (record.size, record.held, second.parents) == (80_000, True, [first.id])
    assert second.added < 1000 < 60_000 < first.added
    assert (store.run("tuned").inputs, store.run("tuned").outputs) == ([first], [second])
    assert vars(pickle.loads(pickle.dumps(second))) == vars(second)


def test_listings(store, saved):
    other = store.save(np.ones(1), "bert")
    store.annotate(saved[0], tags=["a", "b"])
    store.annotate(saved[1], tags="a")
    assert store.checkpoints() == [other, *saved[::-1]]
    assert store.checkpoints("gpt2") == saved[::-1]
    assert store.checkpoints(tags=["a", "b"]) == [saved[0]]
    assert store.checkpoints(framework="numpy") == [other]
    assert [run.name for run in store.runs()] == ["bert", "gpt2"]
    with pytest.raises(NotFound, match='no run "t5"'):
        store.run("t5")


def test_annotate_changes_only_what_is_given(store):
    store.save(1, "run", metrics={"loss": 1})
    store.annotate("run", tags=["good"], note="é")
    record = store.annotate("run", metrics={"accuracy": 0.5})
    assert (record.tags, record.note, record.metrics) == (["good"], "é", {"loss": 1, "accuracy": 0.5})
    assert store.annotate("run", tags=[]).tags == []


def test_a_removed_checkpoint_leaves_its_record(store, saved):
    store.remove("gpt2")
    assert store.load("gpt2") == 2
    assert not store.get(saved[3]).held
    assert (len(store.checkpoints()), len(store.checkpoints(dropped=True))) == (3, 4)
    with pytest.raises(NotFound, match="dropped"):
        store.load(saved[3])


def test_a_pin_prevents_removal(store, saved):
    assert store.pin("gpt2").pinned
    with pytest.raises(Conflict, match="pinned"):
        store.remove("gpt2")
    store.pin("gpt2", False)
    store.remove("gpt2")
    assert store.get("gpt2") == saved[2]


def test_rewind(store, saved):
    store.rewind(saved[0])
    assert (store.load("gpt2"), store.load(saved[3])) == (0, 3)


def test_gc_frees_what_only_the_removed_needed(store):
    shared, own = np.random.default_rng(0).integers(256, size=(2, 1_000_000), dtype=np.uint8)
    first = store.save([shared, own], "run")
    store.save([shared], "run")
    assert store.gc() == 0
    store.remove(first)
    assert 990_000 < store.gc() < 1_010_000
    assert np.array_equal(store.load("run")[0], shared)
    assert store.verify().ok


def test_threads_share_a_store(store):
    def work(index):
        return store.load(store.save(np.full(1000, index), "run"))[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == list(range(20))
    assert len(store.checkpoints()) == 20
