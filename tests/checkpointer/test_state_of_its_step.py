"""A checkpoint holds the state of its step, and that step's metrics."""

import contextlib
import signal
import time

import numpy as np
import pytest

from tensorkeep import Callback, Checkpointer, Keep, NotFound, Preempted, StorageError, Store

BEST = Keep(last=1, best=1, by="val_loss", mode="min")


def held(store, **options):
    return [(one.step, one.metrics) for one in reversed(store.checkpoints("run", **options))]


def counting(store, **options):
    weights = np.zeros(4)
    ckpt = Checkpointer(store, "run", state={"w": weights}, **options)
    ckpt.restore()
    return ckpt, weights


def run_to(ckpt, weights, last):
    for step in range(ckpt.step + 1, last + 1):
        weights[:] = step
        ckpt.tick(step)


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), "failed"), (ValueError(), "failed"), (SystemExit(0), "finished")]
)
@pytest.mark.parametrize("way", ["finally", "except", "with", "closing"])
def test_an_exception_in_mid_step_leaves_the_last_step_unsaved(store, caplog, error, status, way):
    ckpt, weights = counting(store, every=10)
    scope = {"with": ckpt, "closing": contextlib.closing(ckpt)}.get(way, contextlib.nullcontext())
    with pytest.raises(type(error)), scope:
        try:
            run_to(ckpt, weights, 14)
            weights[:2] = 15
            raise error
        except BaseException:
            if way == "except":
                ckpt.close()
            raise
        finally:
            if way == "finally":
                ckpt.close()
    assert held(store) == [(10, {})] and store.run("run").status == status
    assert caplog.text.count('step 14 of run "run" is not saved') == 1


def test_an_exception_that_broke_off_no_step_does_not_count(store, caplog):
    try:
        raise MemoryError
    except MemoryError:
        ckpt, weights = counting(store)
        run_to(ckpt, weights, 3)
        ckpt.close()
    ckpt, weights = counting(store)
    try:
        run_to(ckpt, weights, 5)
        next(iter([]))
    except StopIteration:
        ckpt.close()
    assert held(store) == [(3, {}), (5, {})] and not caplog.text


@pytest.fixture
def half_restored(store):
    def refuse(state):
        raise RuntimeError

    ckpt, weights = counting(store, every=10, keep=Keep(last=1))
    ckpt["scheduler"] = Callback(dict, refuse)
    run_to(ckpt, weights, 15)
    with pytest.raises(RuntimeError):
        ckpt.restore("run@10")
    assert weights[0] == 10
    with ckpt:
        yield ckpt, weights


def test_a_failed_restore_is_not_saved_as_the_last_step(store, half_restored, caplog):
    ckpt, _ = half_restored
    ckpt.tick(15, {"loss": 1})
    ckpt.close()
    assert held(store) == [(10, {})] and "a restore failed" in caplog.text


def test_saving_it_on_purpose_warns(store, half_restored, caplog):
    assert half_restored[0].save().result().step == 15 and "after a failed restore" in caplog.text


def test_steps_after_a_failed_restore_are_saved(store, half_restored):
    run_to(*half_restored, 17)
    half_restored[0].close()
    assert held(store) == [(17, {})]


def test_a_restore_that_found_nothing_to_load_has_changed_nothing(store):
    ckpt, weights = counting(store)
    with ckpt, pytest.raises(NotFound):
        run_to(ckpt, weights, 3)
        ckpt.restore("other")
    assert held(store) == [(3, {})]


def accumulate(ckpt, weights, after_batch):
    """Three batches make a step."""
    for batch in range(1, 10):
        weights[:] = batch
        after_batch(batch)
        ckpt.tick(batch // 3)


def test_a_timed_save_waits_for_a_new_step(store):
    ckpt, weights = counting(store, every="1ms", keep="all")
    with ckpt:
        accumulate(ckpt, weights, lambda _: time.sleep(0.002))
    assert [(one.step, store.load(one)["w"][0]) for one in store.checkpoints("run")] == [(3, 9), (2, 6), (1, 3)]


@pytest.mark.parametrize(("every", "signalled", "step"), [(None, 1, 1), (None, 4, 2), (None, 6, 2), (1, 4, 1)])
def test_so_does_a_signal_unless_the_step_is_saved(store, every, signalled, step):
    ckpt, weights = counting(store, every=every, on_signal=True)
    with pytest.raises(Preempted), ckpt:
        accumulate(ckpt, weights, lambda batch: batch == signalled and signal.raise_signal(signal.SIGUSR1))
    assert store.get("run").step == step and store.load("run")["w"][0] == 3 * step


@pytest.mark.parametrize("is_durable_first", [False, True])
@pytest.mark.parametrize("has_mirror", [False, True])
def test_a_later_metric_goes_to_the_checkpoint_of_its_step(store, tmp_path, is_durable_first, has_mirror):
    losses = {100: 0.5, 200: 0.9, 300: 0.2, 400: 0.3}
    ckpt, weights = counting(store, every=100, keep=BEST, mirror=tmp_path / "mirror" if has_mirror else None)
    with ckpt:
        for step, loss in losses.items():
            weights[:] = step
            ckpt.tick(step)
            if is_durable_first:
                ckpt.wait()
            assert ckpt.tick(step, {"val_loss": loss}) is None
    assert held(store, dropped=True) == [(step, {"val_loss": loss}) for step, loss in losses.items()]
    for one in [store, *[type(store)(tmp_path / "mirror")] * has_mirror]:
        assert [step for step, _ in held(one)] == [300, 400] and one.get("run@best").step == 300


def test_also_after_a_resume(store):
    with counting(store, keep=BEST)[0] as ckpt:
        ckpt.save(7)
    with counting(store, keep=BEST)[0] as ckpt:
        ckpt.tick(7, {"val_loss": 0.1})
    assert held(store, dropped=True) == [(7, {"val_loss": 0.1})]


def test_it_outlasts_a_save_that_fails(store, tmp_path):
    ckpt, _ = counting(store, every=1)
    (blocker := tmp_path / "store/manifests").touch()
    with ckpt:
        with pytest.raises(StorageError):
            ckpt.tick(1)
            ckpt.tick(1, {"val_loss": 0.1})
            ckpt.wait()
        blocker.unlink()
    assert held(store) == [(1, {"val_loss": 0.1})]


@pytest.mark.parametrize("is_durable_first", [False, True])
def test_a_result_that_comes_some_steps_later_goes_there_too(store, caplog, is_durable_first):
    ckpt, weights = counting(store, every=100, keep=BEST)
    with ckpt:
        run_to(ckpt, weights, 103)
        if is_durable_first:
            ckpt.wait()
        assert ckpt.tick(100, {"val_loss": 0.1}) is None and ckpt.step == 103
        run_to(ckpt, weights, 303)
        ckpt.wait()
        assert not caplog.text
        ckpt.tick(200, {"val_loss": 0.01})
    assert held(store) == [(100, {"val_loss": 0.1}), (303, {})] and store.load("run@100")["w"][0] == 100
    assert "step 200 are among the best, but its checkpoint has been dropped" in caplog.text


def test_a_loop_that_counts_anew_in_each_epoch_still_saves(store):
    with counting(store, every=1, keep="all")[0] as ckpt:
        for epoch in range(2):
            for step in (1, 2):
                ckpt.tick(step, {"loss": epoch})
    assert held(store) == [(step, {"loss": epoch}) for epoch in range(2) for step in (1, 2)]


def test_an_exit_handler_does_not_save_half_a_step(python, tmp_path):
    done = python(
        """
        import atexit, tensorkeep
        ckpt = tensorkeep.Checkpointer("store", "run", state={"x": [0]}, every=2)
        atexit.register(ckpt.close)
        for step in (1, 2, 3):
            ckpt.tick(step)
        1 / 0
        """,
        status=1,
    )
    store = Store(tmp_path / "store")
    assert held(store) == [(2, {})] and store.run("run").status == "failed" and "step 3 of run" in done.stderr
