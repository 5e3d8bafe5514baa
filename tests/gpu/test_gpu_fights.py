"""A checkpoint is the state at the call, whatever the program does next."""

import signal
import time
from pathlib import Path

import fighting
import pytest
import soak
import torch
from gpu_support import MIB, assert_same

from tensorkeep import Checkpointer, Store
from tensorkeep.gpu import overlap


@pytest.mark.parametrize("way", fighting.WAYS)
@pytest.mark.parametrize("kind", fighting.PROGRAMS, ids=lambda kind: kind.__name__)
def test_no_save_is_torn(gpu, store, kind, way):
    """On a real GPU, and under `make soak`, these are 1,000 saves in all."""
    lost = fighting.fight(kind, way, gpu, store, 25 if gpu.is_real else soak.share(4, 25))
    assert len(lost) <= (way == "overlap" and kind.breaks_overlap)


class Slow(fighting.SideStream):
    """It is later still than the stream that hashes."""

    def train(self):
        time.sleep(0.3)
        super().train()


@pytest.mark.parametrize(
    ("wait", "kind", "way"),
    [
        ("follow_other_streams", Slow, "spare"),
        ("compare", fighting.Foreach, "spare"),
        ("finish", fighting.DataWrites, "spare"),
        ("finish", fighting.DataWrites, "full"),
        ("_report", fighting.Foreach, "spare"),
        ("wait_for_copies", fighting.Fused, "overlap"),
    ],
)
def test_a_fight_is_lost_without_each_wait(simulated, store, tmp_path, monkeypatch, wait, kind, way):
    simulated.device.delay = 0.1
    assert not fighting.fight(kind, way, simulated, Store(tmp_path / "with all waits"), 1)
    simulated.device.skipped_waits = {wait}
    if wait == "wait_for_copies":
        monkeypatch.setattr(overlap, wait, lambda: None)
    with pytest.raises(AssertionError):
        assert not fighting.fight(kind, way, simulated, store, 1)


def test_a_kill_in_mid_drain_leaves_the_save_before(gpu, python, tmp_path):
    code = f"""
        import os, signal, sys, torch, tensorkeep, tensorkeep.gpu
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        import gpu_support

        tensorkeep.gpu.IS_DEFAULT = True
        gpu = (watching := gpu_support.watched({gpu.is_real})).__enter__()
        state = [torch.ones(1 << 20, device=gpu.place) for _ in range(8)]
        ckpt = tensorkeep.Checkpointer("store", "run", state={{"state": state}})
        ckpt.save(1).result()
        for tensor in state:
            tensor.normal_()
        copy, left = gpu.device.copy, [5]

        def copy_or_die(one):
            left[0] -= 1
            copy(one) if left[0] >= 0 else os.kill(os.getpid(), signal.SIGKILL)

        gpu.device.copy = copy_or_die
        ckpt.save(2).result()
    """
    python(code, status=-signal.SIGKILL)
    store = Store(tmp_path / "store")
    state = [torch.zeros(MIB, device=gpu.place) for _ in range(8)]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        assert ckpt.restore().step == 1
        assert_same(state, [torch.ones(MIB)] * 8)
        ckpt.save(2)
    assert store.verify().ok


@pytest.mark.cuda
def test_a_graph_is_captured_while_a_save_drains(store):
    weights = torch.randn(1 << 29, device="cuda")
    expected, counter, graph = weights.cpu(), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with Checkpointer(store, "run", state={"weights": weights}) as ckpt:
        pending = ckpt.save(1)
        with torch.cuda.graph(graph):
            counter += 1
            weights.zero_()
            pending.result()
    graph.replay()
    assert counter.item() == 1
    assert_same(store.load("run", device="cpu")["weights"], expected)


@pytest.mark.cuda
@pytest.mark.parametrize("snapshot", ["auto", "overlap"])
def test_a_job_that_nearly_fills_the_device_still_fits(store, snapshot):
    weights = torch.zeros(1 << 27, device="cuda")
    torch.cuda.empty_cache()
    activations = torch.cuda.mem_get_info()[0] - 384 * MIB

    def step():
        torch.empty(activations, dtype=torch.uint8, device="cuda")
        weights.add_(1)
        torch.cuda.empty_cache()

    with Checkpointer(store, "run", state={"weights": weights}, every=1, snapshot=snapshot) as ckpt:
        for number in range(1, 5):
            step()
            ckpt.tick(number)
        step()
    torch.cuda.reset_peak_memory_stats()
    assert (store.load("run@4")["weights"] == 4).all()
