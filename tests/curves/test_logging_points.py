import math
import multiprocessing
import os
import shutil
import signal
import struct
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from curve_support import line, loop, points, segments, train, warnings_in

import tensorkeep
from tensorkeep import Keep, NotFound
from tensorkeep.errors import Invalid


def test_values_come_back_bit_for_bit(store):
    payload = struct.unpack("d", struct.pack("Q", 0x7FF8_0000_0000_0123))[0]
    values = [0.1, -0.0, 5e-324, 1.7e308, -1.7e308, math.inf, -math.inf, math.nan, payload, 2.0**53]
    narrow = np.random.default_rng(0).normal(size=10_000).astype("float32").tolist()
    steps = [0, 1, 2, 300, 70_000, 2**32, 2**40, 2**62, 2**63 - 2, 2**63 - 1]
    before = time.time()
    with loop(store) as ckpt:
        for step, value in zip(steps, values, strict=True):
            ckpt.log({"wide": value}, step)
        for step, value in enumerate([*narrow, math.nan]):
            ckpt.log({"narrow": value}, step)
    found = store.history("run")
    assert list(found) == ["run", "name", "step", "value", "time"]
    assert np.array(found["value"]).tobytes() == np.array([*narrow, math.nan, *values]).tobytes()
    assert found["step"] == [*range(10_001), *steps] and found["name"] == ["narrow"] * 10_001 + ["wide"] * 10
    assert all(before - 0.001 <= when <= time.time() for when in found["time"])


def test_any_kind_of_number_is_taken_and_none_is_left_out(store):
    given = {"a": 1, "b": True, "c": np.float32(0.5), "d": torch.tensor([2.0], requires_grad=True), "e": None}
    with loop(store) as ckpt:
        ckpt.tick(1, given)
        ckpt.log(given, np.int64(2))
    found = store.history("run")
    assert found["value"] == [1, 1, 1, 1, 0.5, 0.5, 2, 2] and found["step"] == [1, 2] * 4


@pytest.mark.parametrize(
    ("metrics", "step"),
    [({"a": "1"}, 1), ({"": 1}, 1), ({"a\n": 1}, 1), ({1: 1}, 1), ([1], 1), ({"a": 1}, -1), ({"a": 1}, 1.5),
     ({"a": 1}, True), ({"a": torch.ones(2)}, 1), ({"\ud800": 1}, 1), ({"a": 10**400}, 1), ({"a": 1}, 2**63)],
)  # fmt: skip
def test_a_mistake_is_refused_whole(store, metrics, step):
    with loop(store) as ckpt:
        ckpt.log({"good": 1}, 0)
        with pytest.raises(Invalid):
            ckpt.log({"good": 2} | metrics if isinstance(metrics, dict) else metrics, step)
    assert store.history("run")["value"] == [1]


def test_the_step_defaults_to_the_last_tick_and_keeps_its_last_value(store):
    with loop(store) as ckpt:
        ckpt.log({"size": 7})
        ckpt.tick(5, {"loss": 1})
        ckpt.log({"val": 2})
        ckpt.tick(5, {"loss": 3})
        ckpt.tick(6)
        ckpt.log({"val": 4})
    assert [points(store, name) for name in ("size", "loss", "val")] == [[(0, 7)], [(5, 3)], [(5, 2), (6, 4)]]


def test_without_ticks_steps_count_up_across_resumes(store):
    for _ in range(2):
        with loop(store) as ckpt:
            ckpt.restore()
            for value in range(3):
                ckpt.log({"loss": value})
                ckpt.log({"lr": value})
            ckpt.save(ckpt.step + 1)
    assert points(store) == points(store, "lr") == list(enumerate([0, 1, 2] * 2))


def test_a_tracked_run_counts_on_from_its_last_point(store):
    for _ in range(2):
        with tensorkeep.track("run", store=store) as run:
            for value in range(3):
                run.log({"loss": value})
    assert points(store) == list(enumerate([0, 1, 2] * 2))


def test_a_loop_that_counts_from_zero_again_is_told_once(store, caplog):
    with loop(store) as ckpt:
        for epoch in range(3):
            for step in range(3):
                ckpt.log({"loss": epoch}, step)
    [warning] = warnings_in(caplog)
    assert "step 0 again, after step 2" in warning and points(store) == [(0, 2), (1, 2), (2, 2)]


def test_a_read_only_checkpointer_writes_nothing(store):
    with loop(store, enabled=False) as ckpt:
        ckpt.tick(1, {"loss": 1})
        ckpt.log({"loss": 1})
    assert not Path(store.location).exists()


def test_threads_may_log_at_once(store):
    with loop(store) as ckpt:

        def log(name):
            for step in range(2000):
                ckpt.log({name: step}, step)

        threads = [threading.Thread(target=log, args=(name,)) for name in "abc"]
        [thread.start() for thread in threads]
        while any(thread.is_alive() for thread in threads):
            ckpt.wait()
    assert store.history("run")["value"] == list(range(2000)) * 3


def killed(work):
    def child():
        work()
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL


def test_a_kill_loses_nothing_up_to_the_last_checkpoint_and_else_a_few_seconds(store):
    kept = []

    def until_a_save():
        kept.append(ckpt := loop(store, every=10))
        for step in range(1, 11):
            pending = ckpt.tick(step, {"loss": step})
        pending.result()

    def and_a_pause():
        kept.append(ckpt := loop(store, every=10))
        ckpt.restore()
        ckpt.tick(11, {"loss": 11})
        deadline = time.monotonic() + 30
        while len(segments(store)) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(0.2)

    killed(until_a_save)
    assert points(store) == line((10, 0))
    killed(and_a_pause)
    assert points(store) == line((11, 0))


def test_a_point_of_a_saved_step_does_not_wait_for_the_next_write(store):
    with loop(store, every=1) as ckpt:
        for step in range(1, 4):
            ckpt.tick(step, {"loss": step}).result()
            ckpt.log({"val": step})
            # The next regular write is 3 seconds away.
            deadline = time.monotonic() + 2.5
            while len(points(store, None)) < 2 * step and time.monotonic() < deadline:
                time.sleep(0.01)
            assert points(store, "val") == line((step, 0))


def test_trouble_with_the_history_stops_nothing_and_loses_nothing(store, caplog):
    with loop(store, every=1) as ckpt:
        (obstacle := Path(store.location, "history")).touch()
        for step in (1, 2):
            ckpt.tick(step, {"loss": step, "never saved": 1} if step == 1 else {"loss": step}).result()
        ckpt.log({"val": 1})
        ckpt.wait()
        obstacle.unlink()
    [warning] = warnings_in(caplog)
    assert "are not written" in warning and len(store.checkpoints("run")) == 2
    assert points(store) == line((2, 0)) and points(store, "val") == [(2, 1)] and store.verify().ok


def test_a_deleted_store_does_not_come_back(store):
    with loop(store) as ckpt:
        ckpt.log({"loss": 1})
        shutil.rmtree(store.location)
        ckpt.wait()
        assert not Path(store.location).exists()


def test_a_float32_point_takes_under_six_bytes_in_one_file(store):
    values = (np.random.default_rng(0).lognormal(size=40_000)).astype("float32").tolist()
    with loop(store) as ckpt:
        for step, value in enumerate(values):
            ckpt.log({"loss": value}, step)
            if step % 2000 == 0:
                ckpt.wait()
    [segment] = segments(store)
    assert segment.stat().st_size < 6 * len(values) and store.history("run")["value"] == values


def test_reading_takes_runs_and_names_singly_or_in_lists(store, caplog):
    for run in ("b", "a"):
        with loop(store, run) as ckpt:
            ckpt.tick(1, {"loss": 1, "accuracy": 2})
    found = store.history(store.runs()[::-1], ["loss", "accuracy"])
    assert (found["run"], found["name"]) == (["a", "a", "b", "b"], ["accuracy", "loss"] * 2)
    assert store.history("a", "lsos")["step"] == [] and 'did you mean "loss"' in warnings_in(caplog)[0]
    with pytest.raises(NotFound):
        store.history(["a", "c"])


def test_a_value_that_is_being_computed_does_not_hold_up_the_loop(store):
    import jax

    @jax.jit
    def after(rounds, number):
        work = jax.lax.fori_loop(0, rounds, lambda _, x: jax.numpy.cos(x), jax.numpy.ones(10_000))
        return jax.numpy.where(work.sum() > 0, number, 0.0)

    after(0, 2.0).copy()
    with loop(store, keep=Keep(last=5, best=1, by="val", mode="min")) as ckpt:
        ckpt.tick(0)
        values = [after(10_000, 2.0), after(10, 3.0)]
        ckpt.tick(1, {"loss": values[0]})
        ckpt.log({"norm": values[1]})
        assert not values[0].is_ready()
        assert ckpt.save(metrics={"val": 1}).result().metrics == {"loss": 2, "val": 1}
    assert points(store) == [(1, 2)] and points(store, "norm") == [(1, 3)]


@pytest.mark.cuda
def test_a_tensor_on_a_gpu_is_read_as_it_was_without_a_wait(store):
    loss = torch.ones((), device="cuda")
    with loop(store, every=3) as ckpt:
        ckpt.tick(1, {"loss": loss})
        torch.cuda._sleep(2_000_000_000)
        ckpt.tick(2, {"loss": loss.add_(1)})
        assert not torch.cuda.current_stream().query()
        assert ckpt.tick(3, {"loss": loss.add_(1)}).result().metrics == {"loss": 3}
    assert points(store) == line((3, 0))


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_attempt_says_whether_its_code_was_committed(store, python, tmp_path):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test", *words], cwd=tmp_path, check=True)

    script = (
        "import tensorkeep; tensorkeep.Checkpointer('store', 'run').close(); tensorkeep.track('run', store='store')"
    )
    (tmp_path / "model.py").write_text("one")
    git("init", "--quiet")
    python(script)
    git("add", "model.py")
    git("commit", "--quiet", "--no-gpg-sign", "-m", "First")
    python(script)
    (tmp_path / "model.py").write_text("two")
    python(script)
    assert [one.git_dirty for one in store.run("run").attempts] == [None, None, False, False, True, True]


def test_checkpoints_without_points_show_their_metrics(store):
    train(store, 25)
    shutil.rmtree(Path(store.location, "history"))
    train(store, 10, source=10)
    store.annotate("run@10", metrics={"bleu": 3})
    store.save({}, "plain", step=4, metrics={"loss": 1})
    fresh = tensorkeep.Store(store.location)
    assert points(fresh) == [(10, 10), (20, 20)] and points(fresh, "bleu") == [(10, 3)]
    assert points(fresh, run="plain") == [(4, 1)]
