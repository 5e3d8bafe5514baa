"""`snapshot="overlap"`, on a device with no memory to spare."""

import threading
import time

import fighting
import pytest
from gpu_support import assert_same

from tensorkeep import Checkpointer, Conflict, Keep


@pytest.fixture
def start(gpu, store):
    def start(kind=fighting.Fused, **options):
        gpu.leave_room(0)
        program = kind(gpu)
        ckpt = Checkpointer(store, "run", state=program.state, snapshot="overlap", **{"keep": "all"} | options)
        program.train()
        return program, ckpt

    return start


def tear(gpu, program, save):
    with gpu.drain_held_up():
        pending = save()
        program.model[1].weight.data.add_(1)
        gpu.finish()
    while not pending.done():
        time.sleep(0.005)


def steps(store):
    return [one.step for one in reversed(store.checkpoints("run"))]


def test_only_what_an_optimizer_owns_is_copied_late(gpu, store, start):
    program, ckpt = start(fighting.BatchNorm)
    expected = program.copy_of_tensors()
    with ckpt, gpu.drain_held_up():
        ckpt.save(1)
        program.model(program.batch).sum().backward()
    before, after = gpu.take_copied()
    assert before == sum(buffer.nbytes for buffer in program.model.buffers())
    assert after >= 3 * program.model[3].weight.nbytes
    assert_same(program.tensors(store.load("run")), expected)


def test_spare_memory_goes_first_to_what_cannot_be_copied_late(gpu, start):
    _, ckpt = start(fighting.BatchNorm)
    gpu.leave_room(3 * 64)
    with ckpt:
        ckpt.save(1)
    assert gpu.take_copied()[0] == 0 and gpu.allocations == [3 * 64]


def test_a_closure_runs_during_the_copy_and_the_step_after_it(gpu, store, start):
    program, ckpt = start()
    expected, has_run = program.copy_of_tensors(), threading.Event()

    def closure():
        program.model(program.batch).sum().backward()
        has_run.set()

    step = threading.Thread(target=lambda: program.optimizer.step(closure=closure))
    with ckpt:
        with gpu.drain_held_up():
            ckpt.save(1)
            step.start()
            assert has_run.wait(20)
            step.join(0.05)
            assert step.is_alive()
        step.join()
    assert_same(program.tensors(store.load("run")), expected)


@pytest.mark.parametrize("metrics", [None, {"loss": 1}])
def test_a_change_is_named_and_the_next_tick_saves_safely(gpu, store, start, caplog, metrics):
    program, ckpt = start(every=10)
    with ckpt:
        tear(gpu, program, lambda: ckpt.tick(10))
        assert not store.checkpoints("run") and not ckpt.tick(10)
        gpu.take_copied()
        expected = program.copy_of_tensors()
        ckpt.tick(11, metrics).result()
        assert gpu.take_copied()[1] == 0 and not ckpt.tick(12)
    assert caplog.text.count("model/1.weight: it changed on the GPU") == 1 and steps(store) == [11, 12]
    assert_same(program.tensors(store.load("run@11")), expected)


def test_the_next_save_goes_on_after_a_torn_one(gpu, store, start, caplog):
    program, ckpt = start()
    with ckpt:
        tear(gpu, program, lambda: ckpt.save(1))
        ckpt.save(2).result()
        assert not ckpt.tick(3)
    assert "model/1.weight" in caplog.text and steps(store) == [2, 3]


def test_the_changed_state_is_never_saved_as_the_torn_step(gpu, store, start):
    program, ckpt = start()
    with pytest.raises(Conflict, match=r"model/1\.weight"), ckpt:
        tear(gpu, program, lambda: ckpt.save(1))
    assert not steps(store)


@pytest.mark.parametrize("keep", ["all", Keep(best=1, by="val", mode="min")])
def test_metrics_for_a_torn_step_neither_save_it_nor_hide_the_tear(gpu, store, start, keep):
    program, ckpt = start(every=10, keep=keep)
    with pytest.raises(Conflict, match=r"model/1\.weight"), ckpt:
        tear(gpu, program, lambda: ckpt.tick(10))
        ckpt.tick(10, {"val": 1.0})
    assert not steps(store)


def test_a_torn_save_with_a_name_is_raised(gpu, start):
    program, ckpt = start()
    with ckpt:
        tear(gpu, program, lambda: ckpt.save(10, name="release"))
        with pytest.raises(Conflict, match=r"model/1\.weight"):
            ckpt.tick(11)


def test_a_loop_that_ends_before_it_hears_of_the_tear_saves_its_last_step(gpu, store, start, caplog):
    program, ckpt = start()

    def save_and_go_on():
        pending = ckpt.save(1)
        ckpt.tick(2)
        return pending

    with ckpt:
        tear(gpu, program, save_and_go_on)
    assert "model/1.weight" in caplog.text and steps(store) == [2]


def test_a_storage_that_was_freed_is_not_read(gpu, start):
    program, ckpt = start()
    with ckpt:
        with gpu.drain_held_up():
            pending = ckpt.save(1)
            gpu.free_storage(program.model[3].weight)
        with pytest.raises(Conflict, match=r"model/3\.weight"):
            pending.result()
    assert [size for size, _ in gpu.copies].count(program.model[3].weight.nbytes) == 2
