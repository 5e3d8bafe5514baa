"""`torch.distributed.checkpoint` on two ranks. The first launch is killed during a save, and the second resumes."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_support import RANK, Training, assert_same, damage, die, network, noise, run_all, sharded, warnings
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from tensorkeep import Store
from tensorkeep.integrations.dcp import Reader, Writer


class App(Training):
    def __init__(self, seed):
        super().__init__(sharded(network(seed), dist.init_device_mesh("cpu", (2,))), seed)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        # DCP keeps one copy of what ranks have under the same name.
        own = {"rng": torch.get_rng_state(), "data": self.batches.state_dict()}
        return {"model": model, "optimizer": optimizer, f"rank{RANK}": own}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        torch.set_rng_state(state[f"rank{RANK}"]["rng"])
        self.batches.load_state_dict(state[f"rank{RANK}"]["data"])


def saves_in_the_background():
    app = App(0)
    for step, kind in enumerate(AsyncCheckpointerType, 1):
        app.step()
        expected = app.whole()
        writer = Writer("store", "async", step=step)
        future = dcp.async_save({"app": app}, storage_writer=writer, async_checkpointer_type=kind)
        future.result()
        loaded = App(1)
        dcp.load({"app": loaded}, storage_reader=Reader("store", f"async@{step}"))
        assert_same(loaded.whole(), expected)
    if RANK == 0:
        torch.save(expected, "async.pt")


def reshards():
    mesh, whole = dist.init_device_mesh("cpu", (2,)), torch.randn(301, 7, generator=torch.Generator().manual_seed(0))
    state = {"layers": [{"w": distribute_tensor(whole, mesh, [Shard(0)])}, {"w": whole}, {"w": -whole}], "step": 3}
    dcp.save(state, storage_writer=Writer("store", "reshard"))
    assert_same(Store("store").load("reshard"), {"layers": [{"w": whole}, {"w": whole}, {"w": -whole}], "step": 3})
    state = {"layers": [{"w": distribute_tensor(whole * 0, mesh, [Shard(1)])} for _ in range(2)], "step": 0}
    dcp.load(state, storage_reader=Reader("store", "reshard"))
    assert_same([layer["w"].full_tensor() for layer in state["layers"]], [whole, whole])
    assert state["step"] == 3


def warns_once_of_copies_that_differ():
    state = {"same": noise(1, 5000), "loss": torch.tensor(RANK), "bn.running_mean": noise(RANK, 5000)}
    with warnings() as logged:
        dcp.save(state, storage_writer=Writer("store", "copies"))
        assert not logged
        for _ in range(2):
            dcp.save(state | {"own": noise(RANK, 5000)}, storage_writer=Writer("store", "copies"))
    assert RANK or (len(logged) == 1 and "own differs between ranks 0 and 1" in logged[0])


def all_fall_back_past_damage():
    own = torch.zeros(5000, dtype=torch.uint8)
    state = {"x": DTensor.from_local(own, dist.init_device_mesh("cpu", (2,)), [Shard(0)])}
    for step in (1, 2):
        own.copy_(noise(10 * step + RANK, 5000))
        dcp.save(state, storage_writer=Writer("damaged", "run", step=step))
    if RANK == 1:
        damage("damaged", own)
    with warnings() as logged:
        dcp.load(state, storage_reader=(reader := Reader("damaged", "run")))
    assert reader.checkpoint.step == 1 and (RANK or "skipping a damaged checkpoint" in logged[0])
    assert_same(own, noise(10 + RANK, 5000))
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load(state, storage_reader=Reader("damaged", "run@2"))


def refuses_what_it_cannot_commit():
    with pytest.raises(dcp.CheckpointException, match="rank 1 does not see the same store"):
        dcp.save({f"x{RANK}": noise(RANK, 100)}, storage_writer=Writer(f"local{RANK}", "run"))
    with pytest.raises(TypeError, match="use_collectives"):
        dcp.save({"x": 1}, storage_writer=Writer("store", "run"), use_collectives=False)


def is_killed_during_a_save():
    class Dying(Writer):
        def write_data(self, plan, planner):
            super().write_data(plan, planner)
            die()

    app = App(0)
    for step in range(1, 5):
        app.step()
        dcp.save({"app": app}, storage_writer=(Dying if (step, RANK) == (4, 1) else Writer)("store", "run", step=step))


def resumes_exactly():
    unbroken = App(0)
    for _ in range(7):
        unbroken.step()
    app = App(1)
    dcp.load({"app": app}, storage_reader=(reader := Reader("store", "run")))
    assert reader.checkpoint.step == 3
    for step in range(4, 8):
        app.step()
        dcp.save({"app": app}, storage_writer=Writer("store", "run", step=step))
    assert_same(app.whole(), unbroken.whole())


FIRST = [reshards, warns_once_of_copies_that_differ, all_fall_back_past_damage, refuses_what_it_cannot_commit]
SECOND = [resumes_exactly, saves_in_the_background]

if __name__ == "__main__":
    # The process that saves in the background then starts no server of its own.
    os.environ["DCP_USE_PREFIX_STORE"] = "1"
    run_all(SECOND if sys.argv[1:] else [*FIRST, is_killed_during_a_save])
    dist.destroy_process_group()
