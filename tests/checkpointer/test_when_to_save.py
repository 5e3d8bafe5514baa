import contextlib
import time
from datetime import timedelta

import pytest
import torch
from saved_runs import failing_saves, save, steps

from tensorkeep import Checkpointer, Conflict, Keep, StorageError

BEST = Keep(best=2, by="loss", mode="min")


def test_by_steps_and_at_close(tmp_path):
    with Checkpointer(tmp_path, "run", every=3, keep="all") as ckpt:
        assert [step for step in range(1, 9) if ckpt.tick(step)] == [3, 6]
    with Checkpointer(tmp_path, "run", every=3, keep="all") as ckpt:
        ckpt.restore()
        ckpt.tick(9)
        ckpt.tick(9)
    assert steps(tmp_path) == [3, 6, 8, 9]


@pytest.mark.parametrize(("every", "is_due"), [("5ms", True), (timedelta(milliseconds=5), True), ("1h", False)])
def test_by_time(tmp_path, every, is_due):
    with Checkpointer(tmp_path, "run", every=every) as ckpt:
        for step in (1, 2):
            time.sleep(0.01)
            assert (ckpt.tick(step) is not None) == is_due


def test_on_a_score_among_the_best_also_after_a_restart(tmp_path):
    saved = []
    for losses in ([5, 6, 7, 6], [8, 4, 5.5, 1]):
        with Checkpointer(tmp_path, "run", keep=BEST) as ckpt:
            ckpt.restore()
            saved += [loss for loss in losses if ckpt.tick(ckpt.step + 1, {"loss": loss})]
    assert saved == [5, 6, 4, 1]


def test_a_best_score_for_a_step_that_was_just_saved_is_recorded(tmp_path):
    with Checkpointer(tmp_path, "run", every=1, keep=BEST) as ckpt:
        ckpt.tick(1)
        ckpt.tick(1, {"loss": 0.5})
        ckpt.tick(2)
    best = ckpt.store.get("run@best")
    assert (best.step, best.metrics) == (1, {"loss": 0.5})


def test_close_saves_the_state_as_it_then_is_with_the_ticks_metrics(tmp_path):
    log = []
    with Checkpointer(tmp_path, "run", state={"log": log}) as ckpt:
        ckpt.tick(1, {"loss": 0.5})
        log.append("later")
    ckpt.close()
    assert (ckpt.store.load("run"), ckpt.store.get("run").metrics) == ({"log": ["later"]}, {"loss": 0.5})
    with pytest.raises(Conflict, match="closed"):
        ckpt.tick(2)


def test_an_exception_saves_nothing_more(tmp_path):
    with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, "run", every=2) as ckpt:
        for step in (1, 2, 3):
            ckpt.tick(step)
        raise ZeroDivisionError
    assert steps(tmp_path) == [2]


def test_restoring_the_best_for_a_final_test_saves_nothing(tmp_path):
    with Checkpointer(tmp_path, "run", keep=BEST) as ckpt:
        for step in (1, 2, 3):
            ckpt.tick(step, {"loss": step})
        assert ckpt.restore("run@best").step == 1
    assert steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("background", [True, False])
def test_a_named_save_holds_the_state_at_the_call(tmp_path, background):
    state = {"sum": torch.zeros(1 << 18), "log": []}
    with Checkpointer(tmp_path, "run", state=state, background=background) as ckpt:
        ckpt.tick(7)
        pending = ckpt.save(name="final")
        assert background or pending.done()
        state["sum"] += 1
        state["log"].append(1)
    loaded = ckpt.store.load("run/final")
    assert (pending.result().step, loaded["sum"].any(), loaded["log"]) == (7, False, [])
    assert steps(tmp_path) == [7]


@pytest.mark.parametrize("call", ["tick", "save"])
def test_the_step_at_which_a_failure_is_reported_still_counts(tmp_path, call):
    save(tmp_path, {"log": []}, 0)
    log = []
    with Checkpointer(tmp_path, "run", state={"log": log}) as ckpt:
        ckpt.restore()
        with failing_saves(tmp_path):
            pending = ckpt.save(1)
            while not pending.done():
                time.sleep(0.001)
        log.append("step 2")
        with pytest.raises(StorageError):
            getattr(ckpt, call)(2)
    assert (ckpt.store.get("run").step, ckpt.store.load("run")) == (2, {"log": ["step 2"]})


@pytest.mark.parametrize(("reported", "warning"), [("accuracy", "never reported"), ("Loss", "use the same name")])
def test_a_metric_that_is_never_reported_warns_once(tmp_path, caplog, reported, warning):
    with Checkpointer(tmp_path, "run", keep=BEST) as ckpt:
        for step in (1, 2):
            ckpt.tick(step, {reported: 1})
    [record] = caplog.records
    assert warning in record.getMessage()


@pytest.mark.parametrize("text", ["90s", "10m", "1h30m", "4 hours", "1 Day", " 1.5 h ", "30 min", "01:30:00"])
def test_the_usual_spellings_of_a_duration(tmp_path, text):
    with contextlib.closing(Checkpointer(tmp_path, "run", every=text, keep=Keep(every=text))) as ckpt:
        assert ckpt.tick(1) is None


@pytest.mark.parametrize(
    "options",
    [
        *({"every": every} for every in ["soon", "10", "", 0, -1, 1.5, True, timedelta(0), timedelta(-1)]),
        *({"keep": keep} for keep in [3, "best", None]),
        *({"on_signal": signals} for signals in ["SIGTERM", [9], [1000]]),
        {"config": [1]},
        {"labels": ["cat"]},
        {"tags": [1]},
        *({"run": run} for run in ["", "a/b", "a@b", None]),
    ],
    ids=str,
)
def test_nonsense_is_refused_when_it_is_given(tmp_path, options):
    with pytest.raises(ValueError, match="hint: "):
        Checkpointer(tmp_path / "store", **{"run": "run", **options})
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    "given", [(-1,), (2.5,), ("2",), (None,), (2, 0.5), (2, {"loss": "low"}), (2, {"loss": torch.ones(2)})], ids=str
)
def test_a_senseless_tick_is_refused_and_does_not_count(tmp_path, given):
    with Checkpointer(tmp_path, "run") as ckpt:
        ckpt.tick(1)
        with pytest.raises(ValueError, match="hint: "):
            ckpt.tick(*given)
    assert steps(tmp_path) == [1]


def test_an_extra_cannot_have_a_registered_name(tmp_path):
    with pytest.raises(ValueError, match="name of a registered object"):
        save(tmp_path, {"log": []}, extras={"log": 1})
