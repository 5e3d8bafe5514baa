"""Copies of a tensor that differ between four ranks, and the libraries that shard without `DTensor`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from rank_support import RANK, assert_same, network, noise, warnings
from torch import nn

import tensorkeep
from tensorkeep import Callback, Checkpointer, Store


def one_bit_that_differs_is_refused():
    state = {
        "large": noise(1, (2 << 20) + 3),
        "numpy": noise(2, 1 << 20).numpy(),
        "columns": noise(3, 1 << 19).view(512, -1).T,
        "layers": [noise(seed, 4096) for seed in range(4, 8)],
    }
    flips = [("large", 0, 3), ("large", -1, 0), ("numpy", 700_001, 1), ("columns", (5, 7), 2), ("layers/2", 9, 3)]
    for background in (True, False):
        with Checkpointer("store", f"bits{background}", state=state, background=background) as ckpt:
            for name, place, rank in flips:
                tensor = state["layers"][2] if "/" in name else state[name]
                tensor[place] ^= int(rank == RANK)
                with pytest.raises(ValueError, match=f"{name} differs between ranks 0 and {rank or 1}\n.*per_rank"):
                    ckpt.save(1).result()
                tensor[place] ^= int(rank == RANK)
            assert not ckpt.store.checkpoints(f"bits{background}")
            dist.barrier()
            assert_same(ckpt.store.load(ckpt.save(1).result()), state)


def replicas_of_a_shard_that_differ_are_refused():
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, local = dist.init_device_mesh("cpu", (2, 2)), torch.zeros(5000)
    local[17] = RANK == 3
    ckpt = Checkpointer("store", "replicas", state={"x": DTensor.from_local(local, mesh, [Replicate(), Shard(0)])})
    with pytest.raises(ValueError, match=r"x differs between ranks 1 and 3\n.*to_local"), ckpt:
        ckpt.save().result()


def buffers_and_small_tensors_are_those_of_rank_0():
    class Copying(nn.Module):
        def state_dict(self):
            return copy.deepcopy(super().state_dict())

    model, norm = Copying(), nn.BatchNorm1d(300_000)
    model.register_buffer("queue", torch.full((300_000,), RANK))
    norm.running_var.fill_(RANK)
    state = {"model": model, "norm": Callback(norm.state_dict, print), "small": torch.full((1023,), float(RANK))}
    with Checkpointer("store", "buffers", state=state) as ckpt:
        saved = ckpt.store.load(ckpt.save(extras={"bytes": bytes([RANK]) * (2 << 20)}).result())
    assert not any(one.any() for one in (saved["model"]["queue"], saved["norm"]["running_var"], saved["small"]))
    assert saved["bytes"] == bytes(2 << 20)


class Loop:
    """Its learning rate changes at every step, and its batch norm sees other data on each rank."""

    def __init__(self, wrap, make_optimizer, seed, **options):
        self.model = wrap(nn.Sequential(*network(seed), nn.Linear(2, 1100), nn.BatchNorm1d(1100), nn.Linear(1100, 2)))
        self.optimizer = make_optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.options = options
        torch.manual_seed(100 * seed + RANK)

    def checkpointer(self, run, per_rank=False):
        state = {"model": self.model, "scheduler": self.scheduler}
        ckpt = Checkpointer("store", run, state=state, **self.options)
        ckpt.register("optimizer", self.optimizer, per_rank=per_rank)
        return ckpt

    def train(self, steps):
        for _ in range(steps):
            self.model(torch.randn(4, 10)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return [one.detach().clone() for one in self.model.parameters()]


def resumes_exactly(run, make, per_rank=False):
    loop = make(seed=0)
    with loop.checkpointer(run, per_rank) as ckpt:
        loop.train(2)
        ckpt.save(2)
    expected, resumed = loop.train(2), make(seed=1)
    with resumed.checkpointer(run, per_rank) as ckpt, warnings() as logged:
        assert ckpt.restore().step == 2
    assert_same(resumed.train(2), expected)
    assert not logged


def fewer_ranks_are_told(run, make):
    group = dist.new_group([0, 1])
    if RANK < 2:
        loop = make(group)
        with loop.checkpointer(run) as ckpt, warnings() as logged:
            with pytest.raises(tensorkeep.Mismatch, match=r"optimizer: .* only on as many ranks as saved it"):
                ckpt.restore()
            assert ckpt.restore(strict=False).missing == ["optimizer"]
        assert "was 4 and is 2 now" in logged[0]
        assert_same(loop.model.state_dict().popitem()[1], Store("store").load(run)["model"].popitem()[1])


def fsdp1(group=None, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    options |= {"auto_wrap_policy": wrap.ModuleWrapPolicy([nn.Linear]), "device_id": torch.device("cpu")}
    return functools.partial(FullyShardedDataParallel, process_group=group, **options)


def fsdp1_resumes_exactly():
    for original in (False, True):
        make = functools.partial(Loop, fsdp1(use_orig_params=original), torch.optim.AdamW)
        for per_rank in (False, True):
            resumes_exactly(f"fsdp1-{original}-{per_rank}", make, per_rank)
    fewer_ranks_are_told("fsdp1-False-False", lambda group: Loop(fsdp1(group), torch.optim.AdamW, 1, group=group))


def fsdp1_resumes_whatever_its_state_dicts_are_set_to():
    from torch.distributed import fsdp

    def wrap(model, *settings):
        model = fsdp1()(model)
        with pytest.warns(FutureWarning):
            model.set_state_dict_type(model, *settings)
        return model

    kinds = fsdp.StateDictType
    for number, settings in enumerate(
        [(kinds.FULL_STATE_DICT, fsdp.FullStateDictConfig(rank0_only=True)), (kinds.SHARDED_STATE_DICT,)]
    ):
        make = functools.partial(Loop, lambda model, settings=settings: wrap(model, *settings), torch.optim.AdamW)
        resumes_exactly(f"settings{number}", make)


class Tied(nn.Module):
    def __init__(self, seed, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm, self.last = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Linear(5, 1)
        self.twin = nn.Conv2d(3, 3, 3, padding=1)
        self.twin.weight = self.conv.weight
        self.to(dtype)

    def forward(self, images):
        return self.last(self.twin(self.norm(self.conv(images))))


def save_and_restore(run, saved, restored, **options):
    with Checkpointer("store", run, state={"model": saved}, **options) as ckpt:
        ckpt.save(1)
    with Checkpointer("store", run, state={"model": restored}, **options) as ckpt:
        ckpt.restore()
    return dict(Store("store").load(run)["model"])


def fsdp1_gathers_nothing():
    from torch.distributed import fsdp
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    kinds, images = fsdp.ShardingStrategy, torch.ones(2, 3, 5, 5)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    half = fsdp.MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16, _module_classes_to_ignore=())
    settings = [
        {},
        {"use_orig_params": True},
        {"use_orig_params": True, "sharding_strategy": kinds.SHARD_GRAD_OP},
        {"sharding_strategy": kinds.HYBRID_SHARD, "device_mesh": mesh},
        {"mixed_precision": half},
    ]
    for number, options in enumerate(settings):
        saved, restored = Tied(0), Tied(1)
        restored.last = checkpoint_wrapper(restored.last)
        saved, restored = (fsdp1(**options)(model).eval() for model in (saved, restored))
        # After this, units may hold on to their whole weights.
        with torch.no_grad():
            expected, _ = saved(images), restored(images)
        with pytest.MonkeyPatch.context() as patch, warnings() as logged:
            patch.setattr(FlatParamHandle, "unshard", lambda _: pytest.fail("it gathers"))
            assert_same(save_and_restore(f"ranges{number}", saved, restored), dict(Tied(0).state_dict()))
        with torch.no_grad():
            assert_same(restored(images), expected)
        assert not logged

    # Whole tensors, as earlier versions saved them too, and in another dtype.
    save_and_restore("whole", Tied(2, torch.bfloat16), restored := fsdp1()(Tied(1)))
    assert_same(restored.state_dict(), Tied(2, torch.bfloat16).float().state_dict())


def fsdp1_gathers_where_ranges_will_not_do():
    def doubled(seed):
        model = Tied(seed)
        model.last.register_state_dict_post_hook(
            lambda _, state, at, __: state.update({f"{at}bias": state[f"{at}bias"] * 2})
        )
        model.last.register_load_state_dict_pre_hook(
            lambda _, state, at, *__: state.update({f"{at}bias": state[f"{at}bias"] / 2})
        )
        return model

    def checking(seed):
        model = Tied(seed)
        model.last.register_load_state_dict_pre_hook(lambda _, state, at, *__: state[f"{at}bias"].isfinite())
        return model

    def channels_last(seed):
        return Tied(seed).to(memory_format=torch.channels_last)

    for make, group in [(doubled, None), (checking, None), (channels_last, None), (Tied, False)]:
        run = make.__name__ if group is None else f"own{RANK}"
        restored, expected = fsdp1()(make(1)), dict(make(0).state_dict())
        assert_same(save_and_restore(run, fsdp1()(make(0)), restored, group=group), expected)
        assert_same(dict(restored.state_dict()), expected)


def fsdp1_refuses_an_optimizer_saved_as_one():
    """Earlier versions saved it so, unless it was registered per rank."""
    from tensorkeep.live import sharding

    make = functools.partial(Loop, fsdp1(), torch.optim.AdamW)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "is_sharded_optimizer", lambda *_: False)
        resumes_exactly("earlier per rank", make, per_rank=True)
        with make(seed=0).checkpointer("earlier") as ckpt:
            ckpt.save(0)
    with (
        pytest.raises(tensorkeep.Mismatch, match="saved whole, but under FSDP1"),
        make(seed=0).checkpointer("earlier") as ckpt,
    ):
        ckpt.restore()


def ddp(group=None):
    """Left to itself, DDP sums in another order in a process's first step."""
    return functools.partial(nn.parallel.DistributedDataParallel, process_group=group, find_unused_parameters=True)


def zero_resumes_exactly():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make(group=None, seed=1, **options):
        zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, process_group=group)
        return Loop(ddp(group), functools.partial(zero, **options), seed, group=group)

    resumes_exactly("zero", make)
    resumes_exactly("zero per rank", functools.partial(make, parameters_as_bucket_view=True), per_rank=True)
    resumes_exactly(f"zero alone{RANK}", functools.partial(make, dist.new_subgroups(1)[0]))
    fewer_ranks_are_told("zero", make)
    overlapping = ZeroRedundancyOptimizer(network(0).parameters(), torch.optim.AdamW, overlap_with_ddp=True)
    with pytest.raises(tensorkeep.Unsupported, match="overlap_with_ddp"):
        Checkpointer("store", "zero", state={"optimizer": overlapping})

    plain = Loop(ddp(), torch.optim.AdamW, 0)
    with plain.checkpointer("before zero") as ckpt:
        plain.train(2)
        ckpt.save(2)
    expected, resumed = plain.train(2), make()
    with resumed.checkpointer("before zero") as ckpt:
        ckpt.restore()
    assert_same(resumed.train(2), expected)


SCENARIOS = [
    one_bit_that_differs_is_refused,
    replicas_of_a_shard_that_differ_are_refused,
    buffers_and_small_tensors_are_those_of_rank_0,
    fsdp1_resumes_exactly,
    fsdp1_resumes_whatever_its_state_dicts_are_set_to,
    fsdp1_gathers_nothing,
    fsdp1_gathers_where_ranges_will_not_do,
    fsdp1_refuses_an_optimizer_saved_as_one,
    zero_resumes_exactly,
]
