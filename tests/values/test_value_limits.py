"""Up to each stated limit a value comes back, and past it the save refuses."""

import collections
import sys
import types

import numpy as np
import pytest
import torch

from tensorkeep import Checkpointer, Unsupported
from tensorkeep.state import losses

WRAPPERS = {
    "list": lambda inner: [inner],
    "tuple": lambda inner: (inner,),
    "dict": lambda inner: {"k": inner},
    "ordered": lambda inner: collections.OrderedDict(k=inner),
    "deque": lambda inner: collections.deque([inner]),
    "object": lambda inner: types.SimpleNamespace(k=inner),
}


def nested(wrap, depth, value):
    for _ in range(depth):
        value = wrap(value)
    return value


def innermost(value):
    depth = 0
    while not isinstance(value, np.ndarray):
        value = value.k if hasattr(value, "k") else value["k"] if isinstance(value, dict) else value[0]
        depth += 1
    return depth, value.tolist()


def from_a_deep_stack(work, frames=700):
    return from_a_deep_stack(work, frames - 1) if frames else work()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_deepest_value_that_is_saved_comes_back(store, wrap):
    def save(depth):
        with Checkpointer(store, "run", state={"x": [nested(wrap, depth, np.ones(2))]}, restart=True) as ckpt:
            ckpt.save(depth)

    for depth in (201, *range(200, 190, -1), *range(100, 90, -1)):
        try:
            save(depth)
            break
        except Unsupported as error:
            assert "200 deep" in str(error)
    assert 90 < depth == store.get("run").step < 201
    limit = sys.getrecursionlimit()
    live = [nested(wrap, depth, np.zeros(2))]
    from_a_deep_stack(Checkpointer(store, "run", state={"x": live}, enabled=False).restore)
    loaded = from_a_deep_stack(lambda: store.load("run"))["x"]
    assert innermost(live) == innermost(loaded) == (depth + 1, [1, 1])
    assert store.verify().ok and sys.getrecursionlimit() == limit


@pytest.mark.parametrize("double", [lambda x: [x, x], lambda x: (x, x), lambda x: {"a": x, "b": x}])
def test_containers_that_multiply_are_refused(store, double):
    small, large = (nested(double, depth, [1]) for depth in (10, 60))
    assert store.load(store.save(small, "run")) == small
    with pytest.raises(Unsupported, match="repeat too often"):
        store.save(large, "run")
    with (
        pytest.raises(Unsupported, match="repeat too often"),
        Checkpointer(store, "other", state={"x": [large]}) as one,
    ):
        one.save()
    with pytest.raises(ValueError, match="repeat too often"):
        Checkpointer(store, "other", config={"x": nested(double, 30, [1])})
    with pytest.raises(ValueError, match="not one number"):
        store.save(1, "run", metrics={"loss": large})


def test_one_text_in_many_places_counts_for_each(store):
    with pytest.raises(Unsupported, match="1 GiB"):
        store.save(["x" * (1 << 20)] * 1025, "run")


def test_plain_values_are_restored_into_the_containers_that_hold_them(store):
    saved = {"rows": [[1.0, 2.0], {"a": [3]}, (4, [5])], "history": [0.5] * 1000}
    with Checkpointer(store, "run", state={"x": saved}) as ckpt:
        ckpt.save()
    live = {"rows": [row := [0.0], {"a": (inner := []), "b": 0}, (0, (in_tuple := [0, 0]))], "history": []}
    Checkpointer(store, "run", state={"x": live}, enabled=False).restore()
    assert live == saved and (row, inner, in_tuple) == ([1.0, 2.0], [3], [5])


def with_attribute():
    tensor = torch.ones(2)
    tensor.scale = 2
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (with_attribute, "attribute 'scale'"),
        (lambda: np.ones(2, np.dtype("f4", metadata={"unit": "m"})), "metadata"),
    ],
)
def test_what_a_load_will_lack_is_named_once(store, caplog, monkeypatch, make, words):
    monkeypatch.setattr(losses, "_given", set())
    with Checkpointer(store, "live", state={"x": make()}) as ckpt:
        ckpt.save()
    assert not caplog.text
    for _ in range(2):
        store.save({"x": make()}, "run")
    assert len(caplog.records) == 1 and words in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_lack_of_memory_raises_and_loses_nothing(python):
    done = python("""
        import os, resource
        import numpy as np
        from tensorkeep import Checkpointer, Store, TensorkeepError

        state = {"w": np.random.default_rng(0).standard_normal(10_000_000, dtype="f4"), "h": [0.5] * 300_000}
        Store("store").save(state, "first")

        def save(background):
            with Checkpointer("store", "run", state=state, background=background, restart=True) as ckpt:
                state["w"] += 1
                ckpt.save(1).result()

        for work in (lambda: save(True), lambda: save(False), lambda: Store("store").load("first")):
            for spare in (0, 2, 6, 12, 20, 32, 48, 64, 80, 120, 200, 1000):
                if not (pid := os.fork()):
                    with open("/proc/self/statm") as usage:
                        used = int(usage.read().split()[0]) * resource.getpagesize()
                    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20),) * 2)
                    try:
                        work()
                    except (MemoryError, TensorkeepError):
                        os._exit(3)
                    os._exit(0)
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        assert Store("store").verify().ok
    """)
    assert set(done.stdout.split()) == {"0", "3"}, done.stderr
