"""A run's history is that of an unbroken run, whatever has happened to it."""

import contextlib
import random

import numpy as np
import pytest
import torch
from curve_support import Stopped, line, loop, points, segments, train
from soak import share

import tensorkeep


def test_a_resume_abandons_what_came_after_its_checkpoint(store):
    train(store, 27)
    assert points(store) == line((27, 0))
    train(store, 24, mark=0.5)
    assert points(store) == line((20, 0), (24, 0.5))
    assert sorted(points(store, abandoned=True)) == sorted({*line((27, 0)), *points(store)})


def test_a_rewind_cuts_the_line_until_training_goes_on(store):
    train(store, 35)
    store.rewind("run@10")
    assert points(store) == line((10, 0))
    train(store, 15, mark=0.5)
    assert points(store) == line((10, 0), (15, 0.5))
    store.rewind("run@10")
    assert points(store) == line((10, 0))
    store.rewind("run@30")
    assert points(store) == line((30, 0))


def test_a_restart_and_a_kill_before_the_first_save_begin_a_new_line(store):
    train(store, 8)
    train(store, 3, mark=0.5)
    assert points(store) == line((3, 0.5))
    train(store, 25)
    loop(store, restart=True).close()
    assert points(store) == [] and len(points(store, abandoned=True)) == 36
    train(store, 4, mark=0.25)
    assert points(store) == line((4, 0.25))


def test_a_fork_shows_its_parent_and_a_start_from_weights_does_not(store):
    state = {"model": torch.nn.Linear(1, 1)}
    train(store, 35, run="base", state=state | {"seen": []})
    train(store, 0, fork_from="base@20")
    assert points(store) == line((20, 0))
    train(store, 33, fork_from="base@20", mark=0.5)
    train(store, 32, run="grandchild", fork_from="run", mark=0.25)
    assert points(store, run="grandchild") == line((20, 0), (30, 0.5), (32, 0.25))
    assert points(store, run="grandchild", abandoned=True) == points(store, run="grandchild")
    assert points(store, run="base") == line((35, 0))
    with loop(store, "tuned", state=state) as ckpt:
        ckpt.restore(start_from="base@20")
        ckpt.tick(30, {"loss": 1})
    assert points(store, run="tuned") == [(30, 1)]


def test_scoring_an_earlier_checkpoint_abandons_nothing(store):
    with loop(store, every=10) as ckpt:
        for step in range(1, 31):
            ckpt.tick(step, {"loss": step})
        ckpt.restore(10)
        ckpt.log({"test": 1})
        ckpt.log({"test": 2}, 30)
    ckpt.log({"after": 5}, 30)
    with loop(store) as unrestored:
        unrestored.log({"bleu": 3}, 20)
    train(store, 32, mark=0.5)
    assert points(store) == line((30, 0), (32, 0.5))
    assert [points(store, name) for name in ("test", "bleu", "after")] == [[(10, 1), (30, 2)], [(20, 3)], [(30, 5)]]


def test_a_loop_without_ticks_replaces_what_it_logs_again(store):
    train(store, 27)
    with loop(store) as ckpt:
        ckpt.restore()
        for step in (21, 22):
            ckpt.log({"loss": step + 0.5}, step)
    assert points(store) == line((20, 0), (22, 0.5)) and len(points(store, abandoned=True)) == 29


def test_a_metric_in_other_units_is_cut_where_the_save_was(store):
    for until in (15, 12):
        with contextlib.suppress(Stopped), loop(store, every=10) as ckpt:
            ckpt.restore()
            for step in range(ckpt.step + 1, until + 1):
                ckpt.log({"by tokens": step}, 1000 * step)
                ckpt.tick(step)
            raise Stopped
    assert points(store, "by tokens") == [(1000 * step, step) for step in range(1, 13)]


def test_a_tracked_script_replaces_a_metric_from_where_it_logs_it_again(store):
    for first, last, mark in [(1, 30, 0), (21, 25, 0.5)]:
        with tensorkeep.track("run", store=store) as run:
            for step in range(first, last + 1):
                run.log({"loss": step + mark}, step)
    assert points(store) == line((20, 0), (25, 0.5)) and len(points(store, abandoned=True)) == 35


def test_a_metric_that_is_logged_after_the_tick_belongs_to_its_save(store):
    for _ in range(2):
        with contextlib.suppress(Stopped), loop(store, every=10) as ckpt:
            ckpt.restore()
            for step in range(ckpt.step + 1, 14):
                ckpt.tick(step)
                ckpt.log({"by tokens": step}, 1000 * step)
            raise Stopped
    assert points(store, "by tokens") == [(1000 * step, step) for step in range(1, 14)]


def test_a_metric_in_epochs_is_cut_where_the_save_was_and_a_late_score_is_not(store):
    with loop(store, every=5) as ckpt:
        for step in range(1, 51):
            if step % 10 == 0:
                ckpt.log({"val": step}, step // 10)
                ckpt.log({"late": step}, step // 2)
            ckpt.tick(step)
    train(store, 0, run="fork", fork_from="run@20")
    store.rewind("run@5")
    assert points(store, "val", "fork") == [(1, 10), (2, 20)] and points(store, "val") == []
    assert points(store, "late", "fork") == [(step, 2 * step) for step in (5, 10, 15, 20)]


def test_calls_before_the_first_tick_of_a_resume_take_its_step(store):
    for _ in range(2):
        with contextlib.suppress(Stopped), loop(store, every=10) as ckpt:
            ckpt.restore()
            for step in range(ckpt.step + 1, 13):
                ckpt.log({"by tokens": step}, 1000 * step) if step > 1 else ckpt.tick(0)
                for part in range(4):
                    ckpt.log({"loss": step + part / 4})
                ckpt.tick(step)
            raise Stopped
    assert points(store) == [(step, step + 1.75) for step in range(12)]


def test_a_loop_without_ticks_shows_its_points_after_a_rewind(store):
    train(store, 35)
    store.rewind("run@10")
    with loop(store) as ckpt:
        ckpt.restore()
        for step in (11, 12):
            ckpt.log({"loss": step + 0.5}, step)
    assert points(store) == line((10, 0), (12, 0.5))
    store.rewind("run@10")
    assert points(store) == line((10, 0))


def test_a_rewind_cuts_a_tracked_run(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tensorkeep.track("run", store=store, keep="all", frameworks=["numpy"]) as run:
        for step in range(1, 31):
            run.log({"by tokens": step}, 1000 * step)
            run.log({"loss": step, "val": step}, step)
            if step % 10 == 0:
                np.savez(f"model_step{step}.npz", w=np.full(9, step))
    store.rewind("run@10")
    assert points(store) == line((10, 0)) and points(store, abandoned=True) == line((30, 0))
    assert points(store, "by tokens") == [(1000 * step, step) for step in range(1, 11)]
    with tensorkeep.track("run", store=store) as run:
        run.log({"loss": 11.5}, 11)
    assert points(store) == line((10, 0), (11, 0.5)) and points(store, "val") == line((10, 0))


def test_a_rewind_cuts_plain_saves(store):
    for step in (1, 2, 3):
        store.save({}, "run", step=step, metrics={"loss": step})
    store.rewind("run@1")
    assert points(store) == line((1, 0))
    store.save({}, "run", step=2, metrics={"loss": 2.5})
    assert points(store) == line((1, 0), (2, 0.5))
    store.rewind("run@3")
    assert points(store) == line((3, 0))


def test_a_restart_abandons_what_was_logged_without_a_restore_but_not_in_a_fork(store):
    with loop(store, every=10) as ckpt:
        ckpt.log({"baseline": 1})
        ckpt.tick(10)
    train(store, 0, run="fork", fork_from="run")
    with tensorkeep.track("run", store=store) as run:
        run.log({"around": 1})
        train(store, 2, restart=True)
    assert store.history("run")["name"] == ["around", "loss", "loss"]
    assert points(store, "baseline", abandoned=True) == points(store, "baseline", "fork") == [(0, 1)]


def test_later_points_from_outside_a_loop_extend_its_line(store):
    train(store, 10)
    with tensorkeep.track("run", store=store) as run:
        run.log({"loss": 11}, 11)
    store.save({}, "run", step=12, metrics={"loss": 12})
    with loop(store) as ckpt:
        ckpt.log({"loss": 13}, 13)
    assert points(store) == line((13, 0))


@pytest.mark.parametrize("seed", range(share(4, 200)))
def test_after_anything_the_history_is_what_the_restored_state_has_seen(store, seed):
    """The state itself lists the points that led to it."""
    draw, expected = random.Random(seed), {}
    for number in range(20):
        run = draw.choice("abc")
        held = [one for name in expected for one in store.checkpoints(name)]
        own = [one for one in held if one.run == run]
        action = draw.choice(["resume"] * 4 + ["back", "rewind", "fork", "restart", "remove"])
        if action == "rewind" and own:
            expected[run] = store.load(store.rewind(draw.choice(own)))["seen"]
        elif action == "remove" and run in expected:
            store.remove_run(run)
            del expected[run]
            store.gc()
        else:
            seen, logs = [], draw.random() < 0.8
            options = {"state": {"seen": seen}, "every": 5, "restart": action == "restart"}
            with contextlib.suppress(Stopped), loop(store, run, **options) as ckpt:
                sources = {"back": own, "fork": held}.get(action)
                ckpt.restore(draw.choice(sources) if sources else None)
                first = ckpt.step + 1
                for step in range(first, first + draw.randint(1 if logs else 5, 14)):
                    seen += [(step, number)] * logs
                    ckpt.tick(step, {"loss": number} if logs else None)
                raise Stopped
            expected[run] = seen
        assert {name: points(store, None, name) for name in expected} == expected
    for name in expected:
        store.remove_run(name)
    store.gc()
    assert segments(store) == []
