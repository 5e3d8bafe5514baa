"""What is saved and restored on four ranks."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_support import RANK, Training, assert_same, gathered, network, noise, of_all, sharded, warnings
from torch import nn

import tensorkeep
from tensorkeep import Checkpointer, Store


def mesh_of(*shape, names=None):
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=names)


def resumes_exactly(run, make, store="store"):
    """Leaves what torch says the state was at the save, for those who load it elsewhere."""
    training = Training(make(0))
    with Checkpointer(store, run, state=training.state, every=3, keep="all") as ckpt:
        assert ckpt.restore() is None
        for step in range(1, 7):
            training.step()
            ckpt.tick(step)
            if step == 3:
                at_save = training.whole()
    resumed = Training(make(1), seed=1)
    with Checkpointer(store, run, state=resumed.state, keep="all") as ckpt, warnings() as logged:
        assert ckpt.restore(f"{run}@3").step == ckpt.step == 3
        for _ in range(3):
            resumed.step()
    assert_same(resumed.whole(), training.whole())
    assert not logged
    if RANK == 0:
        torch.save(at_save, f"{run}.pt")
    return training, resumed


def fsdp_resumes_exactly():
    mesh = mesh_of(4)
    resumes_exactly("fsdp", lambda seed: sharded(network(seed), mesh))


def hybrid_sharding_resumes_exactly():
    mesh = mesh_of(2, 2, names=("replicate", "shard"))
    resumes_exactly("hybrid", lambda seed: sharded(network(seed), mesh))


def fsdp_with_tensor_parallelism_resumes_exactly():
    from torch.distributed.tensor import parallel

    mesh = mesh_of(2, 2, names=("dp", "tp"))

    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(10, 12), nn.Tanh(), nn.Linear(12, 6))
        parallel.parallelize_module(
            model, mesh["tp"], {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        )
        return sharded(model, mesh["dp"])

    training, _ = resumes_exactly("2d", make)
    assert hasattr(training.model[0].weight.placements[0], "split_factor")


def ddp_resumes_exactly():
    def make(seed):
        # Wide enough that the statistics, which differ between the ranks, would be shared out like any other tensor.
        layers = [*network(seed), nn.Linear(2, 40_000), nn.BatchNorm1d(40_000)]
        return nn.parallel.DistributedDataParallel(nn.Sequential(*layers), find_unused_parameters=True)

    training, resumed = resumes_exactly("ddp", make)
    assert_same(resumed.model.state_dict(), training.model.state_dict())


def fewer_ranks_restore():
    expected = torch.load("fsdp.pt")
    for count in (3, 2):
        group = dist.new_group(list(range(4 - count, 4)))
        if 4 - count > RANK:
            with pytest.raises(ValueError, match="not a process group with this process"):
                Checkpointer("store", "fsdp", group=group)
            continue
        training = Training(sharded(network(5), dist.DeviceMesh.from_group(group, "cpu")))
        stream = torch.get_rng_state()
        with (
            Checkpointer("store", "fsdp", state=training.state, group=group, enabled=False) as ckpt,
            warnings() as logged,
        ):
            assert ckpt.restore("fsdp@3").step == 3
        assert_same(training.whole(), expected)
        assert_same(torch.get_rng_state(), stream)
        [warning] = logged
        assert f"was 4 and is {count} now" in warning and "loop/data, the random streams" in warning
        training.step()


def plain_checkpoints_and_files_load_into_shards():
    plain = Training(network(0))
    if RANK == 0:
        with Checkpointer("store", "plain", state=plain.state, group=False) as ckpt:
            plain.step()
            ckpt.tick(1)
        torch.save(plain.model.state_dict(), "weights.pt")
    expected = of_all(plain.whole())[0]
    training = Training(sharded(network(1), mesh_of(4)))
    with Checkpointer("store", "plain", state=training.state) as ckpt, warnings() as logged:
        assert ckpt.restore().step == 1
    assert_same(training.whole(), expected)
    assert "was 1 and is 4 now" in logged[0]
    assert len(set(of_all(torch.rand(1).item()))) == 4
    training.step()

    halved = sharded(network(2).bfloat16(), mesh_of(4))
    with Checkpointer("store", "from a file", state={"model": halved}) as ckpt, warnings():
        assert ckpt.restore(start_from="./weights.pt").step == 0
    assert_same(gathered(halved[0].weight), expected["0.weight"].bfloat16())


def any_placement_loads_into_any_other():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    line, square = mesh_of(4), mesh_of(2, 2)
    whole = torch.arange(12 * 301 * 99, dtype=torch.float32).view(12, 301, 99)
    layouts = [
        (line, [Shard(1)]),
        (line, [_StridedShard(0, split_factor=3)]),
        (square, [Shard(2), Shard(1)]),
        (square, [Shard(1), Shard(1)]),
        (square, [Replicate(), Shard(2)]),
        (square, [Replicate(), Replicate()]),
    ]

    class Holder:
        def __init__(self, tensor):
            self.tensor = tensor

        def state_dict(self):
            return {"inner": [self.tensor]}

        def load_state_dict(self, state):
            [self.tensor] = state["inner"]

    def laid_out(tensor, layout):
        return distribute_tensor(tensor, *layout, src_data_rank=None)

    for number, layout in enumerate(layouts):
        with Checkpointer("store", f"layout{number}", state={"x": laid_out(whole, layout)}) as ckpt:
            ckpt["held"] = Holder(laid_out(-whole, layout))
            saved = ckpt.save().result()
        assert_same(ckpt.store.load(saved), {"x": whole, "held": {"inner": [-whole]}})
        other = layouts[number - 1]
        state = {"x": laid_out(whole * 0, other), "held": Holder(laid_out(whole * 0, other))}
        with Checkpointer("store", f"layout{number}", state=state) as ckpt:
            ckpt.restore()
        assert_same(state["x"].to_local(), laid_out(whole, other).to_local())
        assert_same(state["held"].tensor.to_local(), laid_out(-whole, other).to_local())

    with pytest.raises(tensorkeep.Unsupported, match="only a shard"):
        Store("store").save({"x": laid_out(whole, layouts[0])}, "alone")
    with pytest.raises(tensorkeep.Unsupported, match="placed as P"):
        Checkpointer("store", "partial", state={"x": DTensor.from_local(torch.ones(2), line, [Partial()])})
    half = dist.new_group([0, 1])
    if RANK < 2:
        ckpt = Checkpointer("store", "half", state={"x": laid_out(whole, layouts[0])}, group=half)
        with pytest.raises(ValueError, match=r"x: its shards hold \d+ of its"), ckpt:
            ckpt.save().result()


def each_rank_writes_its_share_of_replicated_state():
    def written():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    state = {
        "torch": noise(1, 10 << 20),
        "numpy": noise(2, (6 << 20) + 5).numpy(),
        "columns": noise(3, 1 << 19).view(512, -1).T,
    }
    for background in (True, False):
        with Checkpointer(f"replicated{background}", "run", state=state, background=background) as ckpt:
            before = written()
            saved = ckpt.save().result()
            assert 0.18 < (written() - before) / saved.size < 0.32
        assert_same(ckpt.store.load("run"), state)
    if RANK == 0:
        assert ckpt.store.save(state, "alone").added < 10_000


def per_rank_state_comes_back_to_its_rank():
    def make(seed):
        twice = [seed + RANK]
        return {"a": twice, "b": twice, "seen": torch.full((RANK + 1,), seed), "weight": weight}, random.Random(
            seed + RANK
        )

    weight = torch.ones(3)
    for seed in (10, 20):
        own, stream = make(seed)
        with Checkpointer("store", "own", state={"stream": stream}) as ckpt:
            ckpt.register("own", own, per_rank=True)
            ckpt["common"] = {"weight": weight, "rank": RANK}
            np.random.seed(seed + RANK)
            if not ckpt.restore():
                ckpt.tick(1)
    assert own["a"] is own["b"] and own["a"] == [10 + RANK] and own["seen"].tolist() == [10] * (RANK + 1)
    assert stream.random() == random.Random(10 + RANK).random()
    assert np.random.rand() == np.random.RandomState(10 + RANK).rand()
    loaded = ckpt.store.load("own")
    assert [one["a"] for one in loaded["own"]] == [[10], [11], [12], [13]]
    assert loaded["common"]["rank"] == 0 and loaded["own"][3]["weight"] is loaded["common"]["weight"]


SCENARIOS = [
    fsdp_resumes_exactly,
    hybrid_sharding_resumes_exactly,
    fsdp_with_tensor_parallelism_resumes_exactly,
    ddp_resumes_exactly,
    fewer_ranks_restore,
    plain_checkpoints_and_files_load_into_shards,
    any_placement_loads_into_any_other,
    each_rank_writes_its_share_of_replicated_state,
    per_rank_state_comes_back_to_its_rank,
]
