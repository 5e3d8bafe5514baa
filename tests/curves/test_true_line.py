"""A run's history is that of an unbroken run, whatever has happened to it."""

import contextlib
import random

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
