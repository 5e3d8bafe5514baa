"""Lightning's sharded strategies on CPU ranks: python lightning_ranks.py SCENARIO..., on each rank."""

import os
import signal
import sys
from pathlib import Path

import cpu_sharding
import lightning.pytorch as pl
import pytest
import sharded_support as support
import torch
from torch.distributed import fsdp
from torch.distributed.tensor import parallel

import tensorkeep
from tensorkeep.integrations import _launch
from tensorkeep.integrations.lightning import CheckpointIO, _launched

RANKS = int(os.environ["WORLD_SIZE"])
ROWS = torch.arange(24.0 * 40).view(24, 40).sin()


class Net(pl.LightningModule):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(40, 66), torch.nn.Dropout(dropout), torch.nn.Linear(66, 40))

    def configure_model(self):
        if self.device_mesh is None or hasattr(self.layers[0].weight, "to_local") or hasattr(self.layers, "reshard"):
            return
        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)
        else:
            fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def on_fit_start(self):
        self.trainer.how = cpu_sharding.assert_sharded(self.trainer.strategy.model)

    def on_train_epoch_start(self):
        """With this hook, a resume within an epoch loads the shards a second time."""

    def training_step(self, batch):
        self.trainer.batches += 1
        return (self.layers(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.layers(batch)
        self.log("score", float(abs(self.global_step - 4)))

    def test_step(self, batch):
        self.trainer.output = self.layers(ROWS)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]


class FSDPOnCPU(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        policy = fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear])
        if any(isinstance(part, fsdp.FullyShardedDataParallel) for part in model.modules()):
            return model
        options = {"auto_wrap_policy": policy, "device_id": torch.device("cpu"), "use_orig_params": True}
        return fsdp.FullyShardedDataParallel(model, **options)


class DeepSpeedOnCPU(pl.strategies.DeepSpeedStrategy):
    setup_environment = pl.strategies.DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def make_strategy(kind):
    if kind == "fsdp2":
        return pl.strategies.ModelParallelStrategy(RANKS, 1)
    if kind == "tensor_parallel":
        return pl.strategies.ModelParallelStrategy(1, RANKS)
    if kind == "fsdp1":
        return FSDPOnCPU()
    zero = {"stage": int(kind[-1]), "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
    config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": 3}
    return DeepSpeedOnCPU(config=config, process_group_backend="gloo")


def make_trainer(kind, *callbacks, **options):
    # Without a GPU, Lightning would refuse FSDP.
    pl.trainer.connectors.accelerator_connector._AcceleratorConnector._check_strategy_and_fallback = lambda _: None
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options = {"max_epochs": 3, "devices": RANKS} | options
    options["enable_checkpointing"] = any(isinstance(one, pl.callbacks.ModelCheckpoint) for one in callbacks)
    trainer = pl.Trainer(strategy=make_strategy(kind), callbacks=list(callbacks), **quiet | options)
    trainer.batches = 0
    return trainer


def fit(trainer, resume=None):
    torch.manual_seed(0)
    module = Net()
    torch.manual_seed(support.RANK)
    is_one_replica = getattr(trainer.strategy, "_tensor_parallel_size", 1) > 1
    data = torch.utils.data.DataLoader(ROWS, 6 if is_one_replica else 3, shuffle=True)
    trainer.fit(module, data, [ROWS[:2]], ckpt_path=resume)
    return trainer


def output(trainer, checkpoint=None):
    trainer.test(None if checkpoint else trainer.lightning_module, [0], ckpt_path=checkpoint, verbose=False)
    return trainer.output


def at_step(step, action):
    return pl.callbacks.LambdaCallback(on_train_batch_start=lambda one, *_: one.global_step == step and action())


def check(kind):
    rank, store = support.RANK, tensorkeep.Store(kind)
    whole = fit(make_trainer(kind))
    assert whole.how == kind.replace("tensor_parallel", "fsdp2")
    expected, after_one_epoch = output(whole), output(fit(make_trainer(kind, max_epochs=1)))

    def with_plugin(*callbacks):
        saving = pl.callbacks.ModelCheckpoint(f"{kind}-out", monitor="score", save_last=True)
        return make_trainer(kind, *callbacks, saving, plugins=[CheckpointIO(store, "run", on_signal=True)])

    with support.warnings() as warnings:
        with pytest.raises(tensorkeep.Preempted):
            fit(with_plugin(at_step(5, lambda: rank and signal.raise_signal(signal.SIGTERM))))
        assert (store.get("run").step, store.run("run").status) == (7, "preempted")
        resumed = fit(with_plugin(), "last")
    assert [one for one in warnings if not one.startswith("signal")] == []
    assert resumed.batches == 5
    support.assert_same(output(resumed), expected)
    resumed.save_checkpoint(f"{kind}-final.ckpt")
    support.assert_same(output(resumed, "best"), after_one_epoch)
    if not rank:
        from safetensors.torch import load_file

        plain = Net.load_from_checkpoint(f"{kind}-final.ckpt").eval()
        exactly = {} if kind == "tensor_parallel" else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(plain.layers(ROWS), expected, **exactly)
        exported = load_file(store.export("run", f"{kind}.safetensors", key="state_dict"))
        support.assert_same(exported, dict(plain.state_dict()))

    def launched(*callbacks):
        trainer, directory = make_trainer(kind, *callbacks), Path(f"start-{kind}-{len(starts)}")
        starts.append(directory.mkdir(exist_ok=True))
        launch = _launch.Launch(store, "launched", None, directory)
        return _launched.fit(launch, trainer, lambda path: fit(trainer, path), None)

    starts = []
    with pytest.raises(ZeroDivisionError):
        launched(at_step(6, lambda: 1 / 0))
    for batches in (8, 0):
        again = launched()
        assert again.batches == batches
        support.assert_same(output(again), expected)


def saving_gathers_nothing():
    for kind in ("fsdp1", "fsdp2"):
        trainer = fit(make_trainer(kind, max_epochs=1, plugins=[CheckpointIO("quiet", kind)]))
        with support.no_gathering():
            trainer.save_checkpoint(f"{kind}-quiet.ckpt")


def other_ranks():
    """After the others, on another number of ranks."""
    with support.warnings() as warnings:
        resumed = fit(make_trainer("fsdp2", plugins=[CheckpointIO("fsdp2", "again")]), "launched")
    assert resumed.batches == 0 and (support.RANK or "number of ranks" in "".join(warnings))
    support.assert_same(output(resumed), Net.load_from_checkpoint("fsdp2-final.ckpt").eval().layers(ROWS))
    more = fit(make_trainer("fsdp2", max_epochs=4, plugins=[CheckpointIO("fsdp2", "again")]), "launched")
    assert {int(one["step"]) for one in more.optimizers[0].state.values()} == {12 + more.batches} != {12}
    with pytest.raises(tensorkeep.Mismatch, match="as many ranks"):
        fit(make_trainer("fsdp1", plugins=[CheckpointIO("fsdp1", "run")]), "run")


def scenario(name):
    def run():
        check(name) if name.startswith(("fsdp", "zero", "tensor")) else globals()[name]()

    run.__name__ = name
    return run


if __name__ == "__main__":
    support.run_all(map(scenario, sys.argv[1:]))
