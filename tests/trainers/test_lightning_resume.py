"""Lightning goes on from any place in its loop with the bits of an unbroken run, and saves at a signal."""

import functools
import importlib
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import numpy
import pytest
import torch
import trainer_support as support
from torch.utils.data import DataLoader
from trainer_support import KILLED, same, steps

import tensorkeep
from tensorkeep.integrations import _launch
from tensorkeep.integrations.lightning import CheckpointIO, _launched

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = torch.arange(48.0).view(12, 4) / 48


@pytest.fixture
def pl(request):
    return importlib.import_module(getattr(request, "param", "lightning.pytorch"))


class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows=ROWS):
        self.rows, self.own = rows, numpy.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (torch.rand(4) + random.random() + self.own.random()) / 10


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (row + torch.rand(4) / 10 for row in ROWS[torch.randperm(12)])


class Counting:
    """A stream that has a state of its own, and no length."""

    at = 0

    def __iter__(self):
        while self.at < 4:
            self.at += 1
            yield ROWS[3 * self.at - 3 : 3 * self.at]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def stateful(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(ROWS, 3, shuffle=True, **options)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 3, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(ROWS, 3, shuffle=True, num_workers=1, persistent_workers=True),
    "generator": lambda: DataLoader(ROWS, 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "stream": lambda: DataLoader(Stream(), 3),
    "two": lambda: [DataLoader(ROWS, 3, shuffle=True), DataLoader(ROWS[:6], 3, shuffle=True)],
    "stateful": stateful,
    "stateful stream": Counting,
    "batches": lambda: tensorkeep.Batches(DataLoader(Noisy(), 3, shuffle=True)),
    "subset": lambda: DataLoader(ROWS[torch.randperm(12)], 3),
}


@functools.cache
def net_class(pl):
    import torchmetrics

    class Net(pl.LightningModule):
        """Its weights depend on the order, the streams and each validation, and its metrics on whole epochs."""

        def __init__(self, loader="shuffled", lr=0.1):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 4))
            self.register_buffer("offset", torch.zeros(()))
            self.mean, self.checked = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
            self.loader, self.lr, self.trained = loader, lr, []

        def train_dataloader(self):
            return LOADERS[self.loader]()

        def val_dataloader(self):
            workers = {"num_workers": 1, "persistent_workers": True} if self.loader == "persistent" else {}
            return DataLoader(ROWS[:2], 2, **workers)

        def on_train_epoch_start(self):
            self.offset += 0.01
            self.weight = 1 + self.current_epoch

        def training_step(self, batch, index):
            self.trained.append((self.current_epoch, index))
            batch = sum(batch) if isinstance(batch, list) else batch
            loss = (self.layers(batch) - batch - self.offset).square().mean() * self.weight
            self.mean(loss)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=3)
            return loss

        def validation_step(self, batch):
            self.checked(1.0)
            self.log("checked", self.checked)
            self.log("score", abs(self.global_step - 4) + torch.rand(()) / 2)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0, threshold=9)
            each_step = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}
            return [optimizer], [each_step, {"scheduler": plateau, "monitor": "loss"}]

    return Net


def make_trainer(pl, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return pl.Trainer(callbacks=list(callbacks), **{"max_epochs": 3} | quiet | options)


def seed(number=0):
    number += int(os.environ.get("RANK", 0))
    random.seed(number), numpy.random.seed(number), torch.manual_seed(number)


def fit(pl, *callbacks, resume=None, net=(), **options):
    seed()
    trainer = make_trainer(pl, *callbacks, **{"enable_checkpointing": bool(callbacks)} | options)
    trainer.fit(net_class(pl)(*net), ckpt_path=resume)
    return trainer


def outcome(trainer):
    found = trainer.lightning_module.state_dict() | trainer.callback_metrics
    counts = trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped
    return found | {"counts": torch.tensor(counts), "lr": torch.tensor(trainer.optimizers[0].param_groups[0]["lr"])}


def at_step(pl, step, action):
    def hook(trainer, *_):
        if trainer.global_step == step:
            action()

    return pl.callbacks.LambdaCallback(on_before_optimizer_step=hook)


def check_each_checkpoint(pl, store, caplog, saving, **options):
    whole = outcome(fit(pl, **options))
    callback = pl.callbacks.ModelCheckpoint("out", save_top_k=-1, **saving)
    saved = fit(pl, callback, plugins=[CheckpointIO(store, "run")], **options)
    assert same(outcome(saved), whole)
    checkpoints, batches = store.checkpoints("run"), saved.lightning_module.trained
    assert len(checkpoints) > 1
    for checkpoint in checkpoints:
        resumed = fit(pl, resume=checkpoint.id, plugins=[CheckpointIO(store, "run")], **options)
        rest = resumed.lightning_module.trained
        assert len(rest) < len(batches) and rest == batches[len(batches) - len(rest) :], checkpoint
        assert same(outcome(resumed), whole), checkpoint
    assert "exact" not in caplog.text


@pytest.mark.parametrize("loader", [one for one in LOADERS if one != "subset"])
@pytest.mark.parametrize(
    "saving", [{"every_n_train_steps": 2}, pytest.param({}, marks=pytest.mark.ecosystem)], ids=["steps", "epochs"]
)
@pytest.mark.ecosystem
def test_each_kind_of_loader_resumes_exactly(pl, store, caplog, loader, saving):
    check_each_checkpoint(pl, store, caplog, saving, net=[loader], max_epochs=2)


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 3}),
        ({"every_n_train_steps": 1}, {"val_check_interval": 2, "max_epochs": 2}),
        ({}, {"val_check_interval": 3, "accumulate_grad_batches": 2}),
        ({}, {"val_check_interval": 3, "check_val_every_n_epoch": None}),
        ({"every_n_train_steps": 2}, {"max_steps": 6, "max_epochs": -1}),
        ({"every_n_train_steps": 5}, {"reload_dataloaders_every_n_epochs": 2, "net": ["subset"]}),
    ],
    ids=str,
)
def test_each_place_in_the_loop_resumes_exactly(pl, store, caplog, saving, options):
    check_each_checkpoint(pl, store, caplog, saving, **options)


@pytest.mark.ecosystem
def test_manual_optimization_that_fetches_and_accumulates_by_itself_resumes_exactly(pl, store, caplog, monkeypatch):
    def training_step(self, dataloader_iter):
        batch = next(dataloader_iter)[0]
        self.trained.append((self.current_epoch, index := self.trainer.fit_loop.batch_idx))
        self.manual_backward((self.layers(batch) - batch).square().mean())
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    monkeypatch.setattr(net_class(pl), "automatic_optimization", False)
    monkeypatch.setattr(net_class(pl), "training_step", training_step)
    check_each_checkpoint(pl, store, caplog, {}, val_check_interval=3, max_epochs=2)


@pytest.mark.ecosystem
def test_a_save_after_fit_keeps_the_streams(pl, store):
    fit(pl, plugins=[CheckpointIO(store, "run")], max_epochs=1, net=["stream"]).save_checkpoint("end.ckpt")
    resumed = fit(pl, resume="end.ckpt", plugins=[CheckpointIO(store, "run")], net=["stream"])
    assert same(outcome(resumed), outcome(fit(pl, net=["stream"])))


@pytest.mark.ecosystem
def test_a_loader_that_gives_other_batches_is_found_out(pl, store, caplog, monkeypatch):
    fit(
        pl,
        pl.callbacks.ModelCheckpoint("out", every_n_train_steps=3),
        plugins=[CheckpointIO(store, "run")],
        max_steps=3,
    )
    monkeypatch.setitem(LOADERS, "shuffled", lambda: DataLoader(Noisy(ROWS.flip(0)), 3, shuffle=True))
    fit(pl, resume="run", plugins=[CheckpointIO(store, "run")], max_epochs=1)
    assert caplog.text.count("gives another batch") == 1


@pytest.mark.ecosystem
def test_what_cannot_be_exact_is_said_once_at_a_save(pl, store, caplog, monkeypatch):
    monkeypatch.setitem(LOADERS, "shuffled", lambda: DataLoader(Noisy(), 3, num_workers=1, persistent_workers=True))
    monkeypatch.setattr(net_class(pl), "on_train_batch_end", lambda *_: None, raising=False)
    callback = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=1)
    fit(pl, callback, plugins=[CheckpointIO(store, "run")], max_epochs=1)
    assert caplog.text.count("persistent_workers") == caplog.text.count("the module's on_train_batch_end") == 1


def test_what_lightning_removes_leaves_the_mirror(pl, store):
    callback = pl.callbacks.ModelCheckpoint("out", monitor="score", save_last=True)
    fit(pl, callback, plugins=[CheckpointIO(store, "run", mirror="mirror")], max_epochs=4)
    assert steps(tensorkeep.Store("mirror")) == steps(store)
    assert 4 in steps(store) and len(steps(store)) <= 2


@pytest.mark.parametrize("pl", ["lightning.pytorch", "pytorch_lightning"], indirect=True)
def test_a_signal_saves_at_the_next_optimizer_step(pl, store):
    def train(*callbacks):
        plugins = [CheckpointIO(store, "run", on_signal=True, mirror="mirror")]
        return fit(pl, *callbacks, resume="last", plugins=plugins, accumulate_grad_batches=2, net=["workers"])

    def send(trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (1, 0):
            workers = trainer.fit_loop._combined_loader._iterator.iterators[0]._workers
            for pid in (*(one.pid for one in workers), os.getpid()):
                os.kill(pid, signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(tensorkeep.Preempted) as stopped:
        train(pl.callbacks.LambdaCallback(on_train_batch_end=send), pl.callbacks.ModelCheckpoint("out", save_last=True))
    assert (stopped.value.code, store.run("run").status) == (143, "preempted")
    assert steps(store) == steps(tensorkeep.Store("mirror")) == [2, 3]
    assert signal.getsignal(signal.SIGTERM) == before
    resumed = train(pl.callbacks.ModelCheckpoint("out", save_last=True))
    assert resumed.lightning_module.trained[0] == (1, 2)
    assert same(outcome(resumed), outcome(fit(pl, accumulate_grad_batches=2, net=["workers"])))
    assert steps(store) == [6]


@pytest.mark.ecosystem
def test_a_slurm_job_is_requeued_once_its_step_is_saved(pl, store, monkeypatch):
    requeued = []
    connector = sys.modules[f"{pl.__name__}.trainer.connectors.signal_connector"]
    monkeypatch.setattr(connector, "call", lambda words: requeued.append((words, store.run("run").status)) or 0)
    for name, value in {"JOB_ID": 7, "NTASKS": 1, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(tensorkeep.Preempted):
        sending = at_step(pl, 5, lambda: signal.raise_signal(signal.SIGUSR1))
        fit(pl, sending, enable_checkpointing=False, plugins=[CheckpointIO(store, "run", on_signal=True)])
    assert (requeued, steps(store)) == ([(["scontrol", "requeue", "7"], "preempted")], [6])
    resumed = fit(pl, plugins=[CheckpointIO(store, "run", on_signal=True)])
    os.remove("hpc_ckpt_1.ckpt")
    assert resumed.lightning_module.trained[0] == (1, 2) and same(outcome(resumed), outcome(fit(pl)))


def test_under_ddp_a_signal_to_one_rank_stops_all_and_each_gets_its_own_streams_back(pl, store, caplog):
    def train(*callbacks):
        plugins = [CheckpointIO(store, "run", on_signal=[signal.SIGUSR2])]
        options = {"enable_checkpointing": False, "strategy": "ddp", "devices": 2, "max_epochs": 4}
        return fit(pl, *callbacks, resume="last", plugins=plugins, **options)

    def work(rank):
        with pytest.raises(tensorkeep.Preempted):
            train(at_step(pl, 3, lambda: rank and signal.raise_signal(signal.SIGUSR2)))
        assert (steps(store), store.run("run").status) == ([4], "preempted")
        resumed = train()
        assert resumed.lightning_module.trained[0] == (2, 0)
        assert same(outcome(resumed), outcome(fit(pl, strategy="ddp", devices=2, max_epochs=4)))
        saving = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=3)
        fit(pl, saving, plugins=[CheckpointIO(store, "steps")], strategy="ddp", devices=2, max_epochs=2)
        resumed = fit(
            pl, resume="steps", plugins=[CheckpointIO(store, "steps")], strategy="ddp", devices=2, max_epochs=4
        )
        assert resumed.lightning_module.trained[0] == (1, 1)
        assert same(outcome(resumed), outcome(fit(pl, strategy="ddp", devices=2, max_epochs=4)))

    assert support.on_two_ranks(work) == [0, 0]
    alone = fit(pl, resume="steps", plugins=[CheckpointIO(store, "alone")], max_epochs=2)
    assert alone.lightning_module.trained == [(1, 1), (1, 2), (1, 3)]
    assert caplog.text.count("the number of ranks was 2") == 1


def start(store, mirror=None):
    """What one start of `tensorkeep run --resume` does to `fit`."""
    directory = Path(f"launch-{os.urandom(4).hex()}").absolute()
    directory.mkdir()
    launch = _launch.Launch(store.location, "run", mirror, directory)

    def launched(trainer, module):
        _launched.fit(launch, trainer, lambda path: trainer.fit(module, ckpt_path=path), None)
        return trainer

    return launched


def script(pl, launched, *callbacks, net=(), **options):
    seed()
    return launched(make_trainer(pl, *callbacks, **options), net_class(pl)(*net))


def dying(pl, step):
    def die(trainer, *_):
        if trainer.global_step == step:
            trainer.strategy.checkpoint_io._files.settle(wait=True)
            trainer.strategy.checkpoint_io._saver.wait()
            support.die()

    return pl.callbacks.LambdaCallback(on_before_optimizer_step=die)


@pytest.mark.parametrize(
    "saving",
    [
        [],
        [{"monitor": "score", "save_weights_only": True}],
        [{"monitor": "score", "save_top_k": 2, "save_last": True}],
        [{"filename": "latest-{step}"}, {"monitor": "score"}],
    ],
    ids=str,
)
@pytest.mark.parametrize("step", [5, pytest.param(9, marks=pytest.mark.ecosystem)])
@pytest.mark.ecosystem
def test_a_launched_script_resumes_on_an_empty_machine_and_keeps_its_best(pl, store, saving, step):
    def run(launched, root, *more):
        callbacks = [pl.callbacks.ModelCheckpoint(**one) for one in saving]
        return script(pl, launched, *more, *callbacks, enable_checkpointing=bool(saving), default_root_dir=root)

    stock = run(lambda trainer, module: trainer.fit(module) or trainer, "stock")
    assert support.in_child(lambda: run(start(store, "mirror"), "first", dying(pl, step))) == KILLED
    for trained in (12 - step // 4 * 4, 0):
        for name in ("store", "first", "out"):
            shutil.rmtree(name, ignore_errors=True)
        resumed = run(start(store, "mirror"), "out")
        assert len(resumed.lightning_module.trained) == trained and same(outcome(resumed), outcome(stock))
        assert sorted(one.name for one in Path("out").glob("*/*")) == sorted(
            one.name for one in Path("stock").glob("*/*")
        )
        for ours, theirs in zip(resumed.checkpoint_callbacks, stock.checkpoint_callbacks, strict=True):
            best = [net_class(pl).load_from_checkpoint(one.best_model_path).state_dict() for one in (ours, theirs)]
            assert same(*best)
    assert set(tensorkeep.Store("mirror").checkpoints("run")) == set(tensorkeep.Store("store").checkpoints("run"))
    assert "resume" not in [one.name for one in tensorkeep.Store("store").checkpoints("run")]


@pytest.mark.ecosystem
def test_a_launched_trainer_that_stopped_early_trains_again_only_if_its_length_grows(pl, store):
    def run(epochs, **options):
        stopping = pl.callbacks.EarlyStopping("score", patience=1)
        return script(pl, start(store), stopping, max_epochs=epochs, **options)

    first, after_first = run(5), torch.rand(1)
    again, after_again = run(5), torch.rand(1)
    assert (first.global_step, again.lightning_module.trained) == (8, [])
    assert same(outcome(again), outcome(first)) and after_first == after_again
    with pytest.raises(tensorkeep.Mismatch, match="gradient_clip_val"):
        run(5, gradient_clip_val=1.0)
    with pytest.raises(tensorkeep.Mismatch, match=r"lr was 0\.1, and is 0\.2"):
        run(5, net=["shuffled", 0.2])
    assert run(6).lightning_module.trained[0] == (2, 0)


def test_each_fit_of_a_launched_script_has_its_own_run(pl, store):
    def run(launched, *callbacks):
        trainer = script(pl, launched, *callbacks, pl.callbacks.ModelCheckpoint(monitor="score"), max_epochs=1)
        trainer.fit_loop.max_epochs = 3
        launched(trainer, module := trainer.lightning_module)
        found = {name: one.clone() for name, one in outcome(trainer).items()}
        trainer.validate(module, ckpt_path="best", verbose=False)
        return module.trained, found, module.state_dict()

    assert support.in_child(lambda: run(start(store), dying(pl, 9))) == KILLED
    resumed, stock = run(start(store)), run(lambda trainer, module: trainer.fit(module) or trainer)
    assert resumed[0][0] == (2, 0) and same(resumed[1], stock[1]) and same(resumed[2], stock[2])
    assert (store.get("run").step, store.get("run.trainer-2").step) == (4, 12)


@pytest.mark.ecosystem
def test_on_more_ranks_a_launched_script_may_split_its_batch(pl, store):
    def run(size, epochs, **options):
        seed()
        trainer, module = make_trainer(pl, max_epochs=epochs, **options), net_class(pl)()
        launch = _launch.Launch(store, "run", None, f"start-{size}")
        _launched.fit(launch, trainer, lambda _: trainer.fit(module, DataLoader(ROWS, size)), None)
        return module.trained

    def work(rank):
        with pytest.raises(tensorkeep.Mismatch, match="the batch size was 6, and is 2"):
            run(2, 2, strategy="ddp", devices=2)
        assert run(3, 2, strategy="ddp", devices=2) == [(1, 0), (1, 1)]

    run(6, 1)
    assert support.on_two_ranks(work) == [0, 0]


@pytest.mark.ecosystem
def test_more_steps_go_on_within_the_epoch_that_was_cut_short(pl, store):
    def run(launched, max_steps):
        return script(pl, launched, max_steps=max_steps, max_epochs=-1, limit_val_batches=0)

    run(start(store), 6)
    longer = run(start(store), 11)
    assert longer.lightning_module.trained[0] == (1, 2)
    assert same(outcome(longer), outcome(run(lambda trainer, module: trainer.fit(module) or trainer, 11)))


def test_a_launched_module_with_a_late_hook_resumes_within_an_epoch(pl, store):
    class Averaging(net_class(pl)):
        def on_train_batch_end(self, *_):
            self.offset += 0.125

    def run(launched, *more):
        seed()
        trainer = make_trainer(pl, pl.callbacks.ModelCheckpoint("out", every_n_train_steps=1), *more)
        return launched(trainer, Averaging())

    assert support.in_child(lambda: run(start(store), dying(pl, 2))) == KILLED
    resumed = run(start(store))
    assert resumed.lightning_module.trained[0] in ((0, 1), (0, 2))
    assert same(outcome(resumed), outcome(run(start(tensorkeep.Store("unbroken")))))


@pytest.mark.ecosystem
def test_a_time_limit_does_not_finish_a_launched_run(pl, store):
    limit = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == 2)
    )
    ends = [script(pl, start(store), limit).global_step for _ in range(2)]
    assert ends == [2, fit(pl).global_step]


@pytest.mark.ecosystem
def test_a_launched_trainer_saves_when_it_has_not_for_long(pl, store, monkeypatch):
    monkeypatch.setattr(_launched._Launched, "_longest_unsaved", 1e-9)
    assert support.in_child(lambda: script(pl, start(store), dying(pl, 3))) == KILLED
    assert steps(store) == [3]
    assert same(outcome(script(pl, start(store))), outcome(fit(pl)))


@pytest.mark.ecosystem
def test_a_finder_among_the_callbacks_does_not_undo_a_resume(pl, store):
    def run(launched, *callbacks):
        finder = pl.callbacks.LearningRateFinder(num_training_steps=15, early_stop_threshold=None, max_lr=0.01)
        return script(pl, launched, finder, *callbacks)

    assert support.in_child(lambda: run(start(store), dying(pl, 6))) == KILLED
    resumed = run(start(store))
    whole = run(lambda trainer, module: trainer.fit(module) or trainer)
    # The finder runs again, and then one epoch is not repeated.
    assert len(resumed.lightning_module.trained) == len(whole.lightning_module.trained) - 4
    assert same(outcome(resumed), outcome(whole))


@pytest.mark.ecosystem
def test_tuners_and_trial_runs_get_no_run_and_a_scripts_own_files_stay_whole(pl, store):
    launched, module = start(store), net_class(pl)()
    launched(make_trainer(pl, fast_dev_run=True), module)
    trainer = make_trainer(pl, max_epochs=1)
    trainer.fit = lambda *_: (delattr(trainer, "fit"), launched(trainer, module))
    pl.tuner.Tuner(trainer).lr_find(module, num_training=3, update_attr=False)
    assert store.runs() == []

    module = net_class(pl)()
    module.hparams["needs_pickle"] = range(3)
    trainer = launched(make_trainer(pl, max_epochs=1), module)
    assert [one.name for one in store.runs()] == ["run"]
    assert net_class(pl).load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    trainer.save_checkpoint("whole.ckpt")
    shutil.rmtree("store")
    assert torch.load("whole.ckpt", weights_only=False)["hyper_parameters"] == {"needs_pickle": range(3)}
