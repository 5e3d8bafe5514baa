"""A job that loses its machine and its local store, twice, ends with the bits of one that never did."""

import json
import subprocess
import sys
from pathlib import Path

import tensorkeep

STEPS = 12


def test_a_job_that_loses_its_local_store_ends_with_the_same_bits(tmp_path):
    mirror = str(tmp_path / "mirror")
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("spot_instances.py"), mirror]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    taken = [json.loads(line) for line in done.stdout.splitlines()]
    unbroken = {step: bits for _, step, bits in taken[:STEPS]}
    assert all(unbroken[step] == bits for _, step, bits in taken[STEPS:])

    killed, preempted, last = ([step for seed, step, _ in taken[STEPS:] if seed == machine] for machine in range(3))
    assert (killed, last) == ([1, 2, 3, 4, 5], [10, 11, 12])
    assert preempted in ([4, 5, 6, 7, 8, 9], [5, 6, 7, 8, 9])
    store = tensorkeep.Store(mirror)
    assert [checkpoint.step for checkpoint in store.checkpoints()] == [12, 11]
    assert [attempt.status for attempt in store.run("run").attempts] == ["running", "preempted", "finished"]
    assert store.verify().ok
