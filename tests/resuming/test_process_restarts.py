"""A run that is stopped and started again in new processes does what one never stopped does."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tensorkeep

STEPS, EPOCH = 12, 4
STATUS = {"kill": -signal.SIGKILL, "raise": 3, "close": 0, "SIGTERM": 143, "SIGUSR1": 128 + signal.SIGUSR1, None: 0}
WORKERS = {"none": {}, "two": {"workers": 2}, "persistent": {"workers": 2, "persistent": True}}


@pytest.fixture(scope="module")
def start():
    """Runs one process for each dict of options, side by side, and checks how they exit."""
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("restartable.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def start(folder, *jobs):
            print(json.dumps([{"folder": str(folder), **job} for job in jobs]), file=server.stdin, flush=True)
            assert json.loads(server.stdout.readline()) == [STATUS[job.get("how")] for job in jobs]

        yield start


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    start(folder, {"every": None})
    assert len(log_of(folder)) == STEPS
    return log_of(folder)


def log_of(folder, rank=None):
    """For each step taken: its number, samples, loss and scale, and a hash of the weights."""
    return [json.loads(line) for line in (folder / f"rank {rank}.log").read_text().splitlines()]


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_stop_mid_epoch_or_on_an_epoch_boundary(start, unbroken, tmp_path, workers):
    for step in (2, EPOCH, EPOCH + 1, STEPS):
        start(tmp_path, {"stop_at": step, "how": "close", "every": None, **workers})
    start(tmp_path, workers)
    assert log_of(tmp_path) == unbroken


@pytest.mark.parametrize("seed", range(5))
def test_any_stops_by_any_means_with_any_workers_end_with_the_same_bits(start, unbroken, tmp_path, seed):
    choose = random.Random(seed)

    def settings():
        saving = {"every": choose.choice([1, 2, 3, 5, "1ms"]), "background": choose.random() < 0.7}
        return saving | choose.choice(list(WORKERS.values()))

    for step in sorted(choose.sample(range(1, STEPS + 1), 4)):
        start(tmp_path, {"stop_at": step, "how": choose.choice([how for how in STATUS if how]), **settings()})
    start(tmp_path, settings())
    log = log_of(tmp_path)
    assert {entry[0] for entry in log} == set(range(1, STEPS + 1))
    assert log == [unbroken[entry[0] - 1] for entry in log]


@pytest.mark.parametrize("saving", [{"every": 1}, {"every": 5}, {"every": 1, "background": False}], ids=str)
def test_saving_more_or_less_often_has_no_effect_on_training(start, unbroken, tmp_path, saving):
    start(tmp_path, saving)
    assert log_of(tmp_path) == unbroken


@pytest.mark.parametrize(("how", "workers"), [("SIGTERM", "two"), ("SIGUSR1", "persistent")])
def test_a_signal_to_the_whole_process_group_still_saves_and_exits(start, unbroken, tmp_path, how, workers):
    start(tmp_path, {"stop_at": 5, "how": how, "every": None, **WORKERS[workers]})
    [run] = tensorkeep.Store(tmp_path / "store").runs()
    assert (run.status, [one.step for one in run.outputs]) == ("preempted", [5])
    start(tmp_path, {})
    assert log_of(tmp_path) == unbroken


def test_without_rng_the_streams_are_not_restored(start, unbroken, tmp_path):
    start(tmp_path, {"stop_at": 2, "how": "close", "rng": False})
    start(tmp_path, {"rng": False})
    (_, samples, loss, *_), (_, expected_samples, expected_loss, *_) = log_of(tmp_path)[2], unbroken[2]
    assert samples == expected_samples
    assert loss != expected_loss


def test_several_ranks_each_continue_their_own_stream_and_position(start, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    start(whole, {"rank": 0}, {"rank": 1})
    start(broken, {"rank": 0, "stop_at": 3, "how": "SIGTERM"}, {"rank": 1, "stop_at": 3, "how": "SIGTERM"})
    start(broken, {"rank": 0}, {"rank": 1})
    logs = [log_of(broken, rank) for rank in (0, 1)]
    assert logs == [log_of(whole, rank) for rank in (0, 1)]
    assert sorted(row[0] for log in logs for entry in log[2:4] for row in entry[1]) == list(range(16))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_is_a_plain_registered_object(start, tmp_path, workers):
    whole, broken, options = tmp_path / "whole", tmp_path / "broken", {"stateful": True, "workers": workers}
    start(whole, options)
    for step in (2, EPOCH, EPOCH + 1):
        start(broken, {"stop_at": step, "how": "close", **options})
    start(broken, options)
    assert log_of(broken) == log_of(whole)
