import concurrent.futures
import signal
import subprocess
import sys
import time

import pytest
from saved_runs import failing_saves, save, steps

from tensorkeep import Checkpointer, Preempted, StorageError, Store


@pytest.fixture
def heard():
    """The signals that reached a handler from before the `Checkpointer`."""
    heard, numbers = [], (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    earlier = [signal.signal(number, lambda number, _: heard.append(number)) for number in numbers]
    yield heard
    for number, handler in zip(numbers, earlier, strict=True):
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("on_signal", "number"), [(True, signal.SIGTERM), (True, signal.SIGUSR1), ([signal.SIGUSR2], signal.SIGUSR2)]
)
@pytest.mark.parametrize("every", [None, 2])
def test_the_next_tick_saves_once_and_raises(tmp_path, heard, on_signal, number, every):
    earlier = signal.getsignal(number)
    with pytest.raises(Preempted) as raised, Checkpointer(tmp_path, "run", every=every, on_signal=on_signal) as ckpt:
        ckpt.tick(1)
        signal.raise_signal(number)
        ckpt.tick(2)
    assert (raised.value.code, heard, signal.getsignal(number)) == (128 + number, [number], earlier)
    assert (steps(tmp_path), ckpt.store.run("run").status) == ([2], "preempted")


def test_other_signals_are_left_alone(tmp_path, heard):
    with Checkpointer(tmp_path, "run", on_signal=[signal.SIGUSR2]) as ckpt:
        signal.raise_signal(signal.SIGTERM)
        assert ckpt.tick(1) is None
    assert heard == [signal.SIGTERM]


@pytest.mark.usefixtures("heard")
def test_a_signal_after_the_last_tick_is_not_swallowed(tmp_path):
    with pytest.raises(Preempted), Checkpointer(tmp_path, "run", on_signal=True) as ckpt:
        ckpt.tick(1)
        signal.raise_signal(signal.SIGTERM)
    assert steps(tmp_path) == [1]


@pytest.mark.usefixtures("heard")
def test_an_earlier_failure_does_not_cost_the_last_save(tmp_path):
    save(tmp_path, {}, 0)
    with pytest.raises(StorageError), Checkpointer(tmp_path, "run", on_signal=True) as ckpt:
        ckpt.restore()
        with failing_saves(tmp_path):
            pending = ckpt.save(1)
            while not pending.done():
                time.sleep(0.001)
        signal.raise_signal(signal.SIGTERM)
        ckpt.tick(2)
    assert steps(tmp_path) == [0, 2]


def test_two_checkpointers_both_hear_and_may_close_in_any_order(tmp_path, heard):
    both = [Checkpointer(tmp_path, run, on_signal=True) for run in "ab"]
    signal.raise_signal(signal.SIGTERM)
    for ckpt in both:
        with pytest.raises(Preempted), ckpt:
            ckpt.tick(1)
    signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM] * 2


def test_signals_need_the_main_thread(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="main thread"):
        pool.submit(Checkpointer, tmp_path, "run", on_signal=True).result()


@pytest.mark.parametrize(
    ("script", "status", "exit_status"),
    [
        ("ckpt.save(1)", "finished", 0),
        ("ckpt.save(1); 1 / 0", "failed", 1),
        ("signal.raise_signal(signal.SIGTERM); ckpt.tick(1)", "preempted", 143),
        ("ckpt.save(1); ckpt.close(); signal.raise_signal(signal.SIGTERM)", "finished", -signal.SIGTERM),
    ],
)
def test_how_a_process_ends_without_a_with_block(tmp_path, script, status, exit_status):
    start = "import signal, sys, tensorkeep; ckpt = tensorkeep.Checkpointer(sys.argv[1], 'run', on_signal=True); "
    assert subprocess.run([sys.executable, "-c", start + script, tmp_path]).returncode == exit_status
    assert (steps(tmp_path), Store(tmp_path).run("run").status) == ([1], status)
