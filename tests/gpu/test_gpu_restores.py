"""Restores that read, decode and upload at once."""

import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from gpu_support import MIB, assert_same

from tensorkeep import Checkpointer, Damaged, Store, internal
from tensorkeep.gpu import restore
from tensorkeep.state import boxes


@pytest.fixture(autouse=True)
def few_buffers(monkeypatch):
    monkeypatch.setattr(restore, "BUFFERS", 2)


def restores_in_place(gpu, store):
    square = gpu.noise(90_000).view(300, 300)
    state = [gpu.noise(5 * MIB + 3), gpu.noise(1000)[3:], torch.zeros(MIB, device=gpu.place), square.t()]
    expected, addresses = [tensor.clone() for tensor in state], [tensor.data_ptr() for tensor in state]
    store.save({"state": state}, run="run")
    gpu.queue(lambda: [tensor.fill_(1) for tensor in state], stream=1)
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        ckpt.restore()
    at_once = [tensor.clone() for tensor in state]
    gpu.finish()
    assert_same([at_once, state], [expected, expected])
    assert [tensor.data_ptr() for tensor in state] == addresses
    assert sum(gpu.take_copied()) == 9 * MIB + 1000
    assert_same(store.load("run", device=gpu.place)["state"], expected)
    assert sum(gpu.take_copied()) == 9 * MIB + 1000


def test_a_restore_and_a_load_go_through_a_few_buffers(gpu, store):
    restores_in_place(gpu, store)


def test_a_restore_from_s3(simulated, s3_url):
    restores_in_place(simulated, Store(s3_url))


@pytest.mark.parametrize("wait", ["follow_other_streams", "upload"])
def test_a_restore_goes_wrong_without_each_wait(simulated, store, wait):
    state = [simulated.noise(5 * MIB)]
    expected = state[0].clone()
    store.save({"state": state}, run="run")
    simulated.device.skipped_waits, restored = {wait}, threading.Event()
    simulated.queue(lambda: (restored.wait(0.3 if wait == "upload" else 30), state[0].zero_()))
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        ckpt.restore()
    restored.set()
    simulated.finish()
    assert not torch.equal(state[0], expected)


def test_boxes_are_uploaded_unless_they_come_in_small_pieces(gpu, store):
    whole = torch.randn(1200, 500)
    reader = internal.reader(store, store.save({"x": whole}, run="run").id)
    rows, columns = torch.empty(700, 500, device=gpu.place), torch.empty(1200, 100, device=gpu.place)
    halves = torch.empty(10, 500, dtype=torch.float16, device=gpu.place)
    wanted = [((300, 0), rows), ((0, 50), columns), ((5, 0), halves)]
    boxes.read(reader, [(0, "float32", boxes.Box(*one)) for one in wanted])
    assert_same([rows, columns, halves], [whole[300:1000], whole[:, 50:150], whole[5:15].half()])
    assert len(gpu.copies) == 2 and sum(gpu.take_copied()) == rows.nbytes


def test_files_are_loaded_too(gpu, store, tmp_path):
    safetensors.torch.save_file(state := {"x": gpu.noise(MIB)}, tmp_path / "x.safetensors")
    assert_same(store.load(tmp_path / "x.safetensors", device=gpu.place), state)


def test_damage_is_found_and_a_restore_falls_back(gpu, store):
    state = [gpu.noise(4 * MIB)]
    first = state[0].clone()
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        ckpt.save(1).result()
        before = set(Path(store.location, "packs").iterdir())
        state[0] += 1
        ckpt.save(2)
    pack = max(set(Path(store.location, "packs").iterdir()) - before, key=lambda pack: pack.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 1
    pack.chmod(0o644)
    pack.write_bytes(data)
    with pytest.raises(Damaged, match="state/0"):
        store.load("run@2", device=gpu.place)
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        assert ckpt.restore().step == 1
    assert_same(state[0], first)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_failed_upload_ends_the_load(gpu, store, monkeypatch, error):
    def fail(_):
        raise error

    store.save({"x": gpu.noise(8 * MIB)}, run="run")
    monkeypatch.setattr(gpu.device, "copy", fail)
    with pytest.raises(error):
        store.load("run", device=gpu.place)
