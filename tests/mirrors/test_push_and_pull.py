"""`Store.push` and `Store.pull`. The engine's tests have the faults and the races."""

import numpy as np
import pytest

import tensorkeep


def test_state_and_files_go_there_and_on_to_a_third_store(store, tmp_path):
    weights = np.random.default_rng(0).normal(size=600_000).astype(np.float32)
    (tmp_path / "model").mkdir()
    np.save(tmp_path / "model" / "weights.npy", weights)
    (tmp_path / "model" / "notes.txt").write_text("hello")
    [files] = store.import_path(tmp_path / "model", "base")
    state = store.save({"w": weights}, "tuned", step=3, parents=[files])

    assert store.push(state, tmp_path / "there") == state
    there, third = tensorkeep.Store(tmp_path / "there"), tensorkeep.Store(tmp_path / "third")
    assert not there.get(files.id).held
    store.push("base", there)
    assert [third.pull(ref, there).id for ref in ("tuned@3", files)] == [state.id, files.id]
    assert third.load("tuned")["w"].tobytes() == weights.tobytes()
    third.export("base", tmp_path / "out")
    for name in ("weights.npy", "notes.txt"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "model" / name).read_bytes()
    assert third.verify().ok


def test_mistakes_are_named_and_make_no_store(store, tmp_path):
    dropped = store.save({"a": 1}, "run")
    store.remove(dropped)
    for error, message, call in [
        (tensorkeep.NotFound, "no run", lambda: store.push("other", tmp_path / "there")),
        (tensorkeep.NotFound, "was dropped", lambda: store.push(dropped, tmp_path / "there")),
        (tensorkeep.NotFound, "no tensorkeep store", lambda: store.pull("run", tmp_path / "there")),
        (tensorkeep.TensorkeepError, "the other store is None", lambda: store.push("run", None)),
        (tensorkeep.TensorkeepError, "not a valid location", lambda: tensorkeep.Checkpointer(store, "run", mirror="")),
        (tensorkeep.TensorkeepError, "the store itself", lambda: tensorkeep.Checkpointer(store, "run", mirror=store)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not (tmp_path / "there").exists()
