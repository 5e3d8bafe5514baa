"""What a save copies from a GPU, which way, and when."""

import ctypes
import queue
import threading

import numpy
import pytest
import torch
from gpu_support import MIB, assert_same

import tensorkeep.gpu
from tensorkeep import Checkpointer, Conflict, TensorkeepError
from tensorkeep.gpu import device as devices
from tensorkeep.gpu import drain
from tensorkeep.state import staging
from tensorkeep.state.staging import STEPS_TO_PEAK


def saved(store, step):
    return store.load(f"run@{step}", device="cpu")["state"]


def test_only_changed_chunks_are_copied(gpu, store):
    state = [gpu.noise(3 * MIB + 5), gpu.noise(MIB)[1:], gpu.noise(100), numpy.arange(5), gpu.noise(0)]
    with Checkpointer(store, "run", state={"state": state}, keep="all") as ckpt:
        ckpt.save(1).result()
        assert gpu.take_copied() == (0, 4 * MIB + 104)
        first = [tensor.clone() for tensor in state[:3]]
        state[0].data[[0, -1]] += 1
        ckpt.save(2).result()
        assert gpu.take_copied() == (0, MIB + 5)
        ckpt.save(3).result()
        assert gpu.take_copied() == (0, 0)
    assert_same(saved(store, 1)[:3], first)
    assert_same([saved(store, 2), saved(store, 3)], [state, state])


def test_chunks_that_were_not_copied_are_written_again_after_clean_up(gpu, store):
    state = [gpu.noise(2 * MIB)]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        store.remove(ckpt.save(1).result())
        store.gc()
        gpu.take_copied()
        assert ckpt.save(2).result().added > 2 * MIB
        assert gpu.take_copied() == (0, 0)
    assert_same(saved(store, 2), state)


def test_memory_that_was_spoilt_between_saves_is_not_written(gpu, store):
    state = [gpu.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        store.remove(ckpt.save(1).result())
        store.gc()
        ctypes.memset(ckpt._attempt.reserved().address(), 0, 64)
        with pytest.raises(Conflict, match="state/0"):
            ckpt.save(2).result()
        ckpt.save(3)
    assert_same(saved(store, 3), state)


def test_a_state_may_change_its_layout_between_saves(gpu, store):
    one, other = gpu.noise(MIB), gpu.noise(MIB + 64)
    square = one.view(1024, 1024)
    layouts = [[one, other], [other, one], [one], [one.cpu().numpy() + 1], [one], [square.t()], [square], [other, one]]
    state = []
    with Checkpointer(store, "run", state={"state": state}, keep="all") as ckpt:
        for step, state[:] in enumerate([*layouts, [gpu.noise(9 * MIB)], [one]], 1):
            ckpt.save(step).result()
            assert_same(saved(store, step), state)


def test_a_nan_is_remembered_and_depends_on_the_dtype(gpu, store):
    state = [torch.full((1000,), -1, dtype=torch.int32, device=gpu.place)]
    with Checkpointer(store, "run", state={"state": state}, keep="all") as ckpt:
        found = [ckpt.save(1).result().has_nan]
        state[0] = state[0].view(torch.float32)
        found += [ckpt.save(step).result().has_nan for step in (2, 3)]
    assert found == [False, True, True]


def test_save_returns_before_the_drain_which_goes_in_pieces(gpu, store, monkeypatch):
    monkeypatch.setattr(drain, "PIECE_SIZE", MIB)
    state = [gpu.noise(3 * MIB + 1), gpu.noise(10)]
    expected = [tensor.clone() for tensor in state]
    with Checkpointer(store, "run", state={"state": state}) as ckpt, gpu.drain_held_up():
        pending = ckpt.save(1)
        state[0].zero_()
        gpu.free_storage(state.pop())
        assert not pending.done()
    assert [size for size, _ in gpu.copies] == [MIB, MIB, MIB, 1, 10]
    assert_same(saved(store, 1), expected)


def test_what_does_not_fit_is_copied_at_once(gpu, store):
    gpu.leave_room(2 * MIB)
    state = [gpu.noise(3 * MIB), gpu.noise(MIB), gpu.noise(MIB), gpu.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        ckpt.save(1)
    assert gpu.take_copied() == (4 * MIB, 2 * MIB) and gpu.allocations == [2 * MIB]
    assert_same(saved(store, 1), state)


def test_no_memory_is_borrowed_before_training_has_shown_its_need(gpu, store, monkeypatch):
    monkeypatch.setattr(staging, "STEPS_TO_PEAK", STEPS_TO_PEAK)
    state = [gpu.noise(100)]
    for first in (0, 2):
        with Checkpointer(store, "run", state={"state": state}) as ckpt:
            ckpt.restore()
            ckpt.save(first).result()
            state[0] += 1
            ckpt.save(first + 1).result()
            assert not gpu.allocations
            state[0] += 1
            ckpt.save(first + 2)
        assert gpu.allocations.pop() == 128


def test_memory_that_training_has_needed_is_never_borrowed(simulated, store):
    device, state = simulated.device, [simulated.noise(MIB) for _ in range(4)]
    device.total, device.reserved, device.peak = 100 * MIB, 10 * MIB, 78 * MIB
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        for step in (1, 2):
            torch._foreach_add_(state, 1)
            ckpt.save(step).result()
            assert not device.borrowed
            device.peak = device.reserved
    assert simulated.allocations == [2 * MIB] * 2


def test_a_refused_allocation_only_lengthens_the_pause(gpu, store, monkeypatch):
    monkeypatch.setattr(gpu.device, "allocate", lambda _: None)
    state = [gpu.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        ckpt.save(1)
    assert gpu.take_copied() == (MIB, 0)
    assert_same(saved(store, 1), state)


@pytest.mark.cuda
def test_borrowed_memory_is_given_back_and_is_not_torchs(store):
    state = [torch.zeros(1 << 28, device="cuda")]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        ckpt.save(1).result()
        state[0] += 1
        torch.cuda.reset_peak_memory_stats()
        free = torch.cuda.mem_get_info()[0]
        ckpt.save(2).result()
        assert torch.cuda.mem_get_info()[0] > free - 64 * MIB
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.parametrize("ticks", [True, False])
def test_training_never_pins_or_waits_for_the_whole_device(simulated, store, ticks):
    state = [simulated.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        if ticks:
            ckpt.tick(1)
        for step in (2, 3):
            state.append(simulated.noise(1000))
            ckpt.save(step)
        ckpt.restore()
    [(thread, _)] = simulated.device.pins
    assert thread.name == ("tensorkeep-prepare" if ticks else "tensorkeep-drain")
    assert not simulated.device.synchronizations


def test_a_loop_that_never_ticks_has_its_kernels_compiled_while_it_trains(simulated, store, monkeypatch):
    threads = queue.SimpleQueue()
    devices.with_kernels.cache_clear()
    monkeypatch.setattr(simulated.device, "compile", lambda: threads.put(threading.current_thread().name))
    with Checkpointer(store, "run", state={"state": [simulated.noise(1000)]}) as ckpt:
        assert threads.get(timeout=60) == "tensorkeep-prepare"
        ckpt.save(1).result()
    assert threads.empty()


def test_a_failed_copy_fails_its_save_alone(gpu, store, monkeypatch):
    def refuse(_):
        raise RuntimeError("the link is down")

    state = [gpu.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}, keep="all") as ckpt:
        ckpt.save(1).result()
        state[0] += 1
        with monkeypatch.context() as patch, pytest.raises(TensorkeepError, match="from the GPU: the link is down"):
            patch.setattr(gpu.device, "copy", refuse)
            ckpt.save(2).result()
        ckpt.save(3)
    assert [one.step for one in store.checkpoints("run")] == [3, 1]
    assert_same(saved(store, 3), state)
    assert gpu.is_real or not gpu.device.borrowed


def test_ctrl_c_during_a_snapshot_gives_back_its_memory(simulated, store, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    state = [simulated.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}) as ckpt:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(simulated.device, "gather", interrupt)
            ckpt.save(1)
        ckpt.save(2)
    assert not simulated.device.borrowed and len(store.checkpoints("run")) == 1
    assert_same(saved(store, 2), state)


def test_the_drain_runs_at_once_if_no_thread_can_start(gpu, store, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    state = [gpu.noise(MIB)]
    with monkeypatch.context() as patch, Checkpointer(store, "run", state={"state": state}, every=1) as ckpt:
        patch.setattr(threading.Thread, "start", refuse)
        ckpt.tick(1)
    assert_same(saved(store, 1), state)


def test_without_kernels_it_warns_once_and_copies_to_the_host(simulated, store, monkeypatch, caplog):
    def refuse():
        raise ImportError("No module named 'triton'")

    monkeypatch.setattr(simulated.device, "compile", refuse)
    devices.with_kernels.cache_clear()
    state = [simulated.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}, every=1) as ckpt:
        ckpt.tick(1)
        ckpt.tick(2)
    assert caplog.text.count("No module named 'triton'") == 1 and not simulated.copies
    assert_same(saved(store, 2), state)


@pytest.mark.parametrize(("is_default", "snapshot"), [(False, "auto"), (False, "host"), (True, "host")])
def test_the_copy_to_the_host_uses_none_of_this(simulated, store, monkeypatch, is_default, snapshot):
    monkeypatch.setattr(tensorkeep.gpu, "IS_DEFAULT", is_default)
    monkeypatch.setattr(devices, "with_kernels", None)
    state = [simulated.noise(MIB)]
    with Checkpointer(store, "run", state={"state": state}, every=1, snapshot=snapshot) as ckpt:
        ckpt.tick(1)
        ckpt.restore()
    assert simulated.device.synchronizations and bool(simulated.copies) == is_default
    assert_same(saved(store, 1), state)


@pytest.mark.parametrize("snapshot", ["auto", "host", "overlap"])
def test_a_state_on_the_host_takes_any_mode(store, snapshot):
    with Checkpointer(store, "run", state={"state": [torch.ones(3)]}, every=1, snapshot=snapshot) as ckpt:
        ckpt.tick(1)
    assert_same(saved(store, 1), [torch.ones(3)])


@pytest.mark.parametrize("snapshot", ["device", "Overlap", "", None, True, ["host"], numpy.zeros(2)], ids=repr)
def test_an_unknown_mode_is_refused(store, snapshot):
    with pytest.raises(ValueError, match='hint: give "auto", "host" or "overlap"'):
        Checkpointer(store, "run", snapshot=snapshot)


def test_overlap_needs_a_background_save(store):
    with pytest.raises(ValueError, match="needs a background save"):
        Checkpointer(store, "run", snapshot="overlap", background=False)
