"""Directories that `torch.distributed.checkpoint` writes by itself on several ranks, restored into shards."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import Launch
from rank_support import RANK, Training, assert_same, gathered, network, run_all, sharded
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tensorkeep import Checkpointer, Damaged, Store, Unsupported

GRID = torch.arange(7 * 5 * 3, dtype=torch.float32).reshape(7, 5, 3)
WRITERS = {
    "plain": {},
    "threads": {"thread_count": 3},
    "file_each": {"single_file_per_rank": False},
    "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
}


def line():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


class App(Training):
    def __init__(self, seed, steps=0):
        super().__init__(sharded(network(seed), line()), seed)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        for _ in range(steps):
            self.step()

    def step(self):
        torch.manual_seed(RANK)
        self.model(torch.randn(4, 10)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        return dict(zip(["model", "optim"], get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])


def goes_on_alike(source, saved, wrap=None):
    """Restores into a new `App`, which must then take the same step as the `saved` one."""
    app = App(9)
    with Checkpointer("store", "run", state=wrap(app) if wrap else app.state, enabled=False) as ckpt:
        restored = ckpt.restore(source)
    assert_same(app.whole(), saved.whole())
    app.step(), saved.step()
    assert_same(app.whole(), saved.whole())
    return restored


def resumes_from_every_writer():
    for name, options in WRITERS.items():
        app = App(0, 2)
        dcp.save({"app": app}, storage_writer=dcp.FileSystemWriter(name, **options))
        torch.save(app.whole(), f"expected.{RANK}.pt")
        goes_on_alike(name, app)
    goes_on_alike("plain", App(0, 2), wrap=lambda app: {"app": app})


def resumes_from_an_import():
    if RANK == 0:
        Store("store").import_path("threads", "old")
    dist.barrier()
    goes_on_alike("old", App(0, 2))


def resumes_from_torchtitan():
    app = App(0, 2)
    weights, flat = get_state_dict(
        app.model, app.optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True)
    )
    rest = {"optimizer": flat, "train_state": {"step": 2}, "dataloader": {f"dp_rank_{RANK}": b"position"}}
    dcp.save(weights | rest, checkpoint_id="titan/step-2")
    restored = goes_on_alike("titan", app)
    assert (restored.step, restored.extras["train_state"]) == (2, {"step": 2})


def reshards_a_grid():
    cells = [(rows, columns) for rows in (slice(0, 4), slice(4, 7)) for columns in (slice(0, 2), slice(2, 5))]
    own = cells[RANK :: dist.get_world_size()]
    shards = [
        sharded_tensor.Shard.from_tensor_and_offsets(GRID[r, c].clone(), [r.start, c.start, 0], RANK) for r, c in own
    ]
    state = {"grid": sharded_tensor.init_from_local_shards(shards, *GRID.shape)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("lossy", **WRITERS["safetensors"]))
    state |= {f"along{axis}": distribute_tensor(GRID, line(), [Shard(axis)]) for axis in range(3)}
    state |= {"one_row": distribute_tensor(GRID[:1], line(), [Shard(0)])}
    dcp.save(state, checkpoint_id="grid")
    for placement in Shard(0), Shard(1), Shard(2), Replicate():
        live = {name: distribute_tensor(torch.zeros(one.size()), line(), [placement]) for name, one in state.items()}
        with Checkpointer("store", "run", state=live, enabled=False) as ckpt:
            ckpt.restore("grid")
        assert_same(
            {name: gathered(one) for name, one in live.items()}, dict.fromkeys(state, GRID) | {"one_row": GRID[:1]}
        )


def all_refuse_the_damage_of_one():
    dcp.save({"w": distribute_tensor(GRID, line(), [Shard(0)])}, checkpoint_id="flipped")
    if RANK == 1:
        data = bytearray((path := Path("flipped/__1_0.distcp")).read_bytes())
        data[data.index(GRID[-1].numpy().tobytes())] ^= 1
        path.write_bytes(data)
    dist.barrier()
    live = distribute_tensor(torch.zeros_like(GRID), line(), [Shard(0)])
    with pytest.raises(Damaged, match="CRC"), Checkpointer("store", "run", state={"w": live}, enabled=False) as ckpt:
        ckpt.restore("flipped")
    assert not live.to_local().any()


def resumes_on_a_mesh_of_two_dimensions():
    mesh = dist.init_device_mesh("cpu", (2, 2))
    placements = [[Shard(0), Shard(1)], [Shard(2), Shard(0)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]]
    dcp.save({"all": [distribute_tensor(GRID, mesh, one) for one in placements]}, checkpoint_id="mesh")
    live = [distribute_tensor(torch.zeros_like(GRID), mesh, one) for one in reversed(placements)]
    with Checkpointer("store", "run", state={"all": list(live)}, enabled=False) as ckpt:
        ckpt.restore("mesh")
    assert_same(list(map(gathered, live)), [GRID] * 4)


def resumes_from_two_ranks():
    app = App(9)
    with Checkpointer("store", "run", state=app.state, enabled=False) as ckpt:
        ckpt.restore("accelerate")
    assert_same(app.whole(), torch.load("accelerate.pt"))


def resumes_from_accelerate():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.checkpointing import save_accelerator_state
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    # These are the calls of `save_state`, which itself ignores FSDP on a CPU.
    app, accelerator = App(0, 2), Accelerator(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    save_fsdp_model(plugin, accelerator, app.model, "accelerate")
    save_fsdp_optimizer(plugin, accelerator, app.optimizer, app.model, "accelerate")
    save_accelerator_state("accelerate", [], [], [torch.optim.lr_scheduler.StepLR(app.optimizer, 7)], [], RANK, 0)
    whole = app.whole()
    if RANK == 0:
        torch.save(whole, "accelerate.pt")
    dist.barrier()
    assert goes_on_alike("accelerate", app).extras["scheduler"]["step_size"] == 7


def moves_from_fsdp1_to_fsdp2():
    from torch.distributed.fsdp import FullyShardedDataParallel

    old = Training(FullyShardedDataParallel(network(0), device_id=torch.device("cpu"), use_orig_params=True))
    old.step()
    dcp.save(App.state_dict(old), checkpoint_id="fsdp1/step-1")
    with Checkpointer("store", "moved", state=(app := App(9)).state) as ckpt:
        assert ckpt.restore(fork_from="fsdp1/step-1").step == 1
    expected = App(8)
    dcp.load(state := expected.state_dict(), checkpoint_id="fsdp1/step-1")
    expected.load_state_dict(state)
    assert_same(app.whole(), expected.whole())
    with Checkpointer("store", "run", state={"model": old.model, "optimizer": old.optimizer}, enabled=False) as ckpt:
        with pytest.raises(Unsupported, match="under FSDP1"):
            ckpt.restore("fsdp1")
        ckpt.restore("fsdp1", only=["model"])


def resumes_from_lightning():
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net = network(seed)

        def configure_model(self):
            sharded(self.net, line())

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    options = {"logger": False, "enable_progress_bar": False, "default_root_dir": "lightning"}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=3, **options)
    trainer.fit(saved := Module(0), torch.utils.data.DataLoader(torch.ones(40, 10), batch_size=2))
    (live := Module(1)).configure_model()
    optimizer = live.configure_optimizers()
    with Checkpointer("store", "run", state={"model": live, "optimizer": optimizer}, enabled=False) as ckpt:
        restored = ckpt.restore("lightning/checkpoints")
    assert restored.step == restored.extras["global_step"] == 3
    for one, other in zip(live.parameters(), saved.parameters(), strict=True):
        assert_same(one.to_local(), other.to_local())
        assert_same(
            *(gathered(state["exp_avg"]) for state in (optimizer.state[one], trainer.optimizers[0].state[other]))
        )


SCENARIOS = {
    "torch": [
        resumes_from_every_writer,
        resumes_from_an_import,
        resumes_from_torchtitan,
        reshards_a_grid,
        all_refuse_the_damage_of_one,
    ],
    "trainers": [moves_from_fsdp1_to_fsdp2, resumes_from_accelerate, resumes_from_lightning],
    "four": [resumes_from_two_ranks, resumes_on_a_mesh_of_two_dimensions],
}


def launch(name, ranks, directory):
    done = Launch("dcp_directory_ranks", ranks, directory, name)
    for scenario in SCENARIOS[name]:
        done.assert_passed(scenario)


if __name__ == "__main__":
    run_all(SCENARIOS[sys.argv[1]])
    dist.destroy_process_group()
