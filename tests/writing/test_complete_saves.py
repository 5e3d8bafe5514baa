"""A checkpoint holds all of the state, as it was at the call."""

import copy
import mmap
import os
import pickle

import numpy as np
import pytest
import torch

from tensorkeep import Checkpointer, Store


def save(way, store, state):
    if way == "store":
        return store.save(state, "run")
    with Checkpointer(store, "run", state=state, background=way == "background") as ckpt:
        return ckpt.save(1).result()


@pytest.mark.parametrize("background", [True, False])
def test_tensors_change_right_after_save_returns(store, background):
    model = torch.nn.Linear(1000, 1000)
    optimizer = torch.optim.Adam(model.parameters())
    expected = {}
    state = {"model": model, "optimizer": optimizer}
    with Checkpointer(store, "run", state=state, background=background, keep="all") as ckpt:
        for step in range(1, 5):
            model(torch.randn(1000)).sum().backward()
            optimizer.step()
            expected[step] = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
            ckpt.save(step)
            optimizer.step()
    for step, saved in expected.items():
        loaded = store.load(f"run@{step}")
        torch.testing.assert_close([loaded["model"], loaded["optimizer"]["state"]], saved, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["background"])
def test_values_change_while_the_save_is_stalled(script):
    script("""
        ckpt = checkpointer()
        state.update(w=weights(1, 80_000_000), strided=np.ones(10)[::2], raw=bytearray(100_000), log=[[1]])
        inject(stall=1)
        pending = ckpt.save(1)
        state["w"][:], state["strided"][:], state["raw"][-1], state["log"][0][0] = 0, 0, 1, 0
        inject(stall=0)
        loaded = store.load(pending.result())["state"]
        assert latest_step() == 1 and loaded["strided"].all() and not any(loaded["raw"]) and loaded["log"] == [[1]]
    """)


@pytest.mark.parametrize("name", ["模型 é 🐈", os.fsdecode(b"caf\xe9")], ids=["non-ASCII", "not UTF-8"])
def test_non_ascii_path(tmp_path, way, name):
    saved = save(way, Store(tmp_path / name), {"w": np.arange(5)})
    assert os.listdir(tmp_path) == [name]
    assert Store(tmp_path / name).load(saved)["w"].tolist() == [0, 1, 2, 3, 4]


def test_a_location_that_is_not_utf8_survives_pickling(tmp_path):
    location = tmp_path / os.fsdecode(b"caf\xe9")
    saved = Store(location).save(1, "run")
    assert Store(location).location == str(location)
    assert pickle.loads(pickle.dumps(Store(location))).get("run") == saved


def test_a_tensor_over_4_gib(store, way):
    size = 2**32 + 12_345
    markers = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, size - 1]
    # Untouched private pages read as zeros, and take no memory.
    array = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    array[markers] = range(1, 7)
    saved = save(way, store, {"w": array})
    loaded = store.load(saved)["w"]
    assert (saved.size, loaded.size) == (size, size)
    assert (loaded[markers].tolist(), np.count_nonzero(loaded)) == ([1, 2, 3, 4, 5, 6], 6)
