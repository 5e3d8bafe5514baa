"""Scenarios for four ranks and a store in a bucket, whose URL is the one argument."""

import os
import signal
import sys

import pytest
from rank_support import RANK, Training, assert_same, network, run_all, sharded
from state_scenarios import mesh_of, resumes_exactly

from tensorkeep import Checkpointer, Preempted, Store


def fsdp_resumes_exactly():
    mesh = mesh_of(4)
    resumes_exactly("fsdp", lambda seed: sharded(network(seed), mesh), sys.argv[1])


def a_preempted_job_goes_on_from_its_mirror():
    mesh, mirror = mesh_of(4), sys.argv[1]
    training = Training(sharded(network(0), mesh))
    options = {"mirror": mirror, "on_signal": True}
    with pytest.raises(Preempted), Checkpointer("first", "spot", state=training.state, **options) as ckpt:
        ckpt.restore()
        for step in range(1, 100_000):
            training.step()
            if (step, RANK) == (2, 3):
                os.kill(os.getpid(), signal.SIGUSR1)
            ckpt.tick(step)
    assert Store(mirror).get("spot").step == step
    for store, enabled in [("second", True), ("unwritten", False)]:
        resumed = Training(sharded(network(1), mesh), seed=1)
        with Checkpointer(store, "spot", state=resumed.state, enabled=enabled, **options) as ckpt:
            assert ckpt.restore().step == step
        assert_same(resumed.whole(), training.whole())
    assert not os.path.exists("unwritten")


SCENARIOS = [fsdp_resumes_exactly, a_preempted_job_goes_on_from_its_mirror]

if __name__ == "__main__":
    run_all(SCENARIOS)
