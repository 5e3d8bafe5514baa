import argparse
import dataclasses
import enum
import functools
import importlib
import inspect
import os
import shutil
from pathlib import Path

import pytest
import torch
import trainer_support as support
from trainer_support import KILLED, same, steps

import tensorkeep
from tensorkeep.integrations.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")

SCORES = [5.0, 2.0, 4.0, 3.0, 6.0]
BOTH = pytest.mark.parametrize("pl", ["lightning.pytorch", "pytorch_lightning"], indirect=True)


class Size(enum.Enum):
    SMALL = 4


@dataclasses.dataclass(frozen=True)
class Schedule:
    decay: float


@pytest.fixture
def pl(request):
    return importlib.import_module(getattr(request, "param", "lightning.pytorch"))


@functools.cache
def net_class(pl):
    class Net(pl.LightningModule):
        def __init__(self, settings=None, dropout=0.5):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 4))
            self.first_epoch = None

        def training_step(self, batch):
            self.first_epoch = self.current_epoch if self.first_epoch is None else self.first_epoch
            self.log("score", SCORES[self.current_epoch], on_step=False, on_epoch=True)
            return (self.layers(batch) - batch).square().mean()

        def test_step(self, batch):
            pass

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    return Net


def data():
    return torch.utils.data.DataLoader(torch.arange(32.0).view(8, 4) / 32, batch_size=4, shuffle=True)


def make_trainer(pl, store, *callbacks, epochs=5, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    plugins = [CheckpointIO(store, "run")] if store else []
    options = {"plugins": plugins, "enable_checkpointing": bool(callbacks)} | quiet | options
    return pl.Trainer(callbacks=list(callbacks), max_epochs=epochs, **options)


def fit(pl, store, *callbacks, resume=None, net=None, **options):
    torch.manual_seed(0)
    trainer = make_trainer(pl, store, *callbacks, **options)
    trainer.fit(net_class(pl)(**net or {}), data(), ckpt_path=resume)
    return trainer


def top(pl, **options):
    return pl.callbacks.ModelCheckpoint("out", **{"monitor": "score", "save_top_k": 2, "save_last": True} | options)


def with_last(*kept):
    """Older versions write `last.ckpt` after every epoch, and newer ones only along with another file."""
    return sorted({*kept, torch.load("out/last.ckpt")["global_step"]})


def at_epoch(pl, epoch, action):
    return pl.callbacks.LambdaCallback(on_train_epoch_start=lambda one, _: one.current_epoch == epoch and action(one))


def weights(trainer):
    return trainer.lightning_module.state_dict()


def files(directory="out"):
    return sorted(path.name for path in Path(directory).glob("*.ckpt"))


@BOTH
@pytest.mark.parametrize("last", [True, "link"])
def test_the_files_and_their_contents_are_those_of_stock_lightning(pl, store, last):
    fit(pl, None, top(pl, save_last=last))
    os.rename("out", "stock")
    trainer = fit(pl, store, top(pl, save_last=last))
    assert files() == files("stock")
    assert steps(store) == with_last(4, 8)
    for name in files():
        ours, stock = torch.load(f"out/{name}"), torch.load(f"stock/{name}")
        assert same(ours["state_dict"], stock["state_dict"])
        assert (list(ours), ours["callbacks"], ours["loops"]) == (list(stock), stock["callbacks"], stock["loops"])
    best = torch.load("stock/epoch=1-step=4.ckpt")["state_dict"]
    assert same(net_class(pl).load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict(), best)
    trainer.test(dataloaders=data(), ckpt_path="best", verbose=False)
    assert same(weights(trainer), best)
    assert (store.get("run@best").step, store.get("run@best").metrics) == (4, {"score": 2.0})
    assert store.run("run").status == "finished"


def test_files_of_one_step_share_a_checkpoint(pl, store):
    fit(pl, store, top(pl), pl.callbacks.ModelCheckpoint("latest"), epochs=2)
    assert [one.step for one in store.checkpoints(dropped=True)] == [4, 2]
    assert torch.load("out/last.ckpt")["callbacks"][top(pl).state_key]["last_model_path"].endswith("last.ckpt")
    assert torch.load("latest/epoch=1-step=4.ckpt")["global_step"] == 4
    with pytest.raises(tensorkeep.Unsupported, match=store.get("run").id):
        store.import_path("out/last.ckpt", "backup")


@pytest.mark.parametrize("last", [True, "link"])
@pytest.mark.parametrize("epoch", [0, 3])
def test_a_kill_during_a_save_costs_only_that_save(pl, store, last, epoch):
    def train():
        def block(trainer):
            trainer.strategy.checkpoint_io._files.settle(wait=True)
            support.block_commits(store)
            # The failure must not be noticed before the kill.
            tensorkeep.Pending.done = lambda _: False

        dying = at_epoch(pl, epoch + 1, lambda _: support.die())
        fit(pl, store, top(pl, save_last=last, monitor=None, save_top_k=1), at_epoch(pl, epoch, block), dying)

    assert support.in_child(train) == KILLED
    support.allow_commits(store)
    assert f"epoch={epoch}-step={2 * epoch + 2}.ckpt" in files()
    resumed = fit(pl, store, top(pl, save_last=last, monitor=None, save_top_k=1), resume="last")
    assert resumed.lightning_module.first_epoch == epoch
    assert same(weights(resumed), weights(fit(pl, None)))
    assert files() == ["epoch=4-step=10.ckpt", "last.ckpt"]
    assert steps(store) == [10]


def test_a_kill_before_any_file_operation_of_a_save_resumes_exactly(pl, store, monkeypatch, tmp_path):
    whole = weights(fit(pl, None, epochs=3))

    def train():
        def arm(trainer):
            trainer.strategy.checkpoint_io._files.settle(wait=True)
            support.die_at_file_operation(number, "out")

        fit(pl, store, top(pl, save_top_k=1), at_epoch(pl, 1, arm), epochs=2)

    for number in range(30):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        store = tensorkeep.Store("store")
        if (status := support.in_child(train)) == 0:
            break
        assert status == KILLED
        resumed = fit(pl, store, top(pl, save_top_k=1), epochs=3, resume="last")
        assert resumed.lightning_module.first_epoch >= 1
        assert same(weights(resumed), whole)
        assert torch.load(resumed.checkpoint_callback.best_model_path)["global_step"] == 4
    assert 5 < number < 29


def test_with_max_steps_a_finished_epoch_is_not_entered_again(pl, store):
    def stop(trainer):
        raise InterruptedError

    limits = {"epochs": None, "max_steps": 8}
    with pytest.raises(InterruptedError):
        fit(pl, store, top(pl, monitor=None, save_top_k=1), at_epoch(pl, 2, stop), **limits)
    resumed = fit(pl, store, top(pl, monitor=None, save_top_k=1), resume="last", **limits)
    assert same(weights(resumed), weights(fit(pl, None, **limits)))


def test_a_config_of_hydra_needs_no_pickle_and_its_export_loads(pl, store):
    from omegaconf import OmegaConf

    settings = OmegaConf.create({"root": "/data", "sets": {"train": "${root}/train", "test": "???"}})
    fit(pl, store, top(pl), epochs=1, net={"settings": settings})
    loaded = net_class(pl).load_from_checkpoint("out/last.ckpt").hparams.settings
    assert OmegaConf.to_container(loaded) == OmegaConf.to_container(settings)
    assert (
        net_class(pl).load_from_checkpoint(store.export("run", "alone.ckpt")).hparams.settings.sets.train
        == "/data/train"
    )


def test_an_export_has_nothing_of_ours_to_convert(pl, store, caplog):
    fit(pl, store, top(pl), epochs=1)
    caplog.clear()
    assert torch.load(store.export("run", "alone.ckpt"))["epoch"] == 0
    assert not caplog.text


def test_a_failed_save_is_raised_and_removes_nothing(pl, store):
    def block(trainer):
        trainer.strategy.checkpoint_io._files.settle(wait=True)
        support.block_commits(store)

    with pytest.raises(tensorkeep.StorageError):
        fit(pl, store, top(pl, save_top_k=1), at_epoch(pl, 1, block))
    support.allow_commits(store)
    assert steps(store) == [2]
    assert store.run("run").status == "failed"
    assert torch.load("out/epoch=0-step=2.ckpt")["global_step"] == torch.load("out/last.ckpt")["global_step"] == 2
    with pytest.raises(tensorkeep.NotFound, match="never finished"):
        net_class(pl).load_from_checkpoint("out/epoch=1-step=4.ckpt")


@pytest.mark.parametrize("source", ["last", "run@latest"])
def test_only_fit_falls_back_past_damage(pl, store, caplog, source):
    fit(pl, store, top(pl, save_top_k=3), epochs=2)
    with support.damaging_new_packs(store):
        fit(pl, store, top(pl, save_top_k=3), epochs=3, resume="last")
    with pytest.raises(tensorkeep.Damaged):
        net_class(pl).load_from_checkpoint("out/last.ckpt")
    with pytest.raises(tensorkeep.Damaged):
        make_trainer(pl, store).test(net_class(pl)(), data(), ckpt_path="out/last.ckpt")
    resumed = fit(pl, store, top(pl, save_top_k=3), resume=source)
    assert resumed.lightning_module.first_epoch == 2
    assert same(weights(resumed), weights(fit(pl, None)))
    assert "resuming from" in caplog.text


def test_it_takes_over_from_stock_files(pl, store):
    fit(pl, None, top(pl), epochs=2)
    stock = fit(pl, None, resume="out/last.ckpt")
    assert same(weights(fit(pl, store, top(pl), resume="last")), weights(stock))
    assert files() == ["epoch=1-step=4.ckpt", "epoch=3-step=8.ckpt", "last.ckpt"]
    assert steps(store) == with_last(8)


def test_a_fit_that_does_not_resume_loses_nothing(pl, store, caplog):
    fit(pl, store, top(pl), epochs=2)
    fit(pl, store, top(pl), epochs=1)
    assert "starts over" in caplog.text
    assert steps(store) == [2, 4, 2]
    assert torch.load("out/last.ckpt")["global_step"] == 4


@pytest.mark.ecosystem
def test_hyperparameters_need_no_pickle_and_a_new_process_loads_them(pl, store, python):
    settings = argparse.Namespace(size=Size.SMALL, data=Path("a/b"), inner=argparse.Namespace(one=Schedule(0.5)))
    fit(pl, store, top(pl), epochs=1, net={"settings": settings})
    assert net_class(pl).load_from_checkpoint("out/last.ckpt").hparams.settings == settings

    fit(pl, store, epochs=1, net={"settings": argparse.Namespace(data=Path("a"))}).save_checkpoint("files/final.ckpt")
    os.mkdir("moved")
    for name in ("files", "store"):
        shutil.move(name, "moved")
    done = python("""
        from tensorkeep.integrations import accelerate, lightning, transformers
        import sys
        assert not {"torch", "lightning", "transformers", "accelerate"} & set(sys.modules)
        import pytorch_lightning

        class Net(pytorch_lightning.LightningModule):
            def __init__(self, settings):
                super().__init__()
                print(settings)

        Net.load_from_checkpoint("moved/files/final.ckpt", strict=False)
    """)
    assert done.stdout == "Namespace(data=PosixPath('a'))\n"


def test_other_objects_are_pickled_only_on_request(pl, store):
    net = {"settings": range(3)}
    with pytest.raises(tensorkeep.Unsupported, match="hyper_parameters/settings"):
        fit(pl, store, top(pl), net=net)
    assert files() == []
    fit(pl, None, top(pl), epochs=1, net=net, plugins=[CheckpointIO(store, "run", allow_pickle=True)])
    with pytest.raises(tensorkeep.Unsupported, match="unpickling"):
        net_class(pl).load_from_checkpoint("out/last.ckpt")
    # Older versions have no such parameter, and take it for a hyperparameter.
    if "weights_only" in inspect.signature(net_class(pl).load_from_checkpoint).parameters:
        assert net_class(pl).load_from_checkpoint("out/last.ckpt", weights_only=False).hparams.settings == range(3)


def test_tracking_records_nothing_twice(pl, store):
    with tensorkeep.track("tracked", store=store) as run:
        fit(pl, store, top(pl), epochs=1)
        net_class(pl).load_from_checkpoint("out/last.ckpt")
        assert (run.outputs, run.inputs) == ([], [store.get("run")])
    assert len(store.checkpoints(dropped=True)) == 1


def test_ddp_resumes_after_a_kill(pl, store):
    def train(rank, store, *callbacks, resume=None):
        return fit(pl, store, *callbacks, resume=resume, net={"dropout": 0.0}, strategy="ddp", devices=2, epochs=4)

    def resume(rank):
        resumed = train(rank, store, top(pl), resume="last")
        assert resumed.lightning_module.first_epoch in (2, 3)
        assert same(torch.load("out/last.ckpt")["state_dict"], weights(resumed))
        assert same(weights(resumed), weights(train(rank, None)))

    dying = at_epoch(pl, 3, lambda _: support.die())
    assert support.on_two_ranks(lambda rank: train(rank, store, top(pl), dying)) == [KILLED] * 2
    assert support.on_two_ranks(resume) == [0, 0]


def test_ddp_started_by_lightning_hands_its_weights_back(pl, store, tmp_path, monkeypatch):
    class Local(pl.strategies.DDPStrategy):
        def setup_distributed(self):
            support.join_group(self.local_rank, tmp_path / "group")
            super().setup_distributed()

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1")
    trainer = fit(pl, store, top(pl), epochs=2, strategy=Local(start_method="fork"), devices=2)
    assert same(torch.load("out/last.ckpt")["state_dict"], weights(trainer))
    assert steps(store) == [1, 2]


def test_what_would_bypass_the_plugin_is_refused_by_name(pl, store):
    # XLA's strategies cannot be made without XLA.
    members = {"__module__": f"{pl.__name__}.strategies.xla", "save_checkpoint": None}
    with pytest.raises(tensorkeep.Unsupported, match="XLAStrategy"):
        make_trainer(pl, store, strategy=type("XLAStrategy", (pl.strategies.SingleDeviceStrategy,), members)())
    with pytest.raises(tensorkeep.Unsupported, match="AsyncCheckpointIO"):
        make_trainer(pl, None, plugins=[pl.plugins.AsyncCheckpointIO(CheckpointIO(store, "run"))])
    with pytest.raises(ValueError, match="'every' is not an option"):
        CheckpointIO(store, "run", every=3)


def test_an_unsupported_version_is_refused_at_set_up(pl, store, monkeypatch):
    from tensorkeep.integrations.lightning import _adapt

    monkeypatch.setattr(pl.Trainer, "_run", lambda self, module: None)
    monkeypatch.setattr(_adapt, "problems", [])
    monkeypatch.setattr(_adapt, "_PACKAGES", [pl.__name__])
    monkeypatch.setattr(_adapt.ImportWatcher, "start", lambda _: None)
    _adapt.when_imported(CheckpointIO)
    with pytest.raises(tensorkeep.Unsupported, match=r"Trainer has no _run\(self, model, ckpt_path\)"):
        CheckpointIO(store, "run")
    monkeypatch.setattr(pl, "__version__", "2.3.3")
    _adapt.problems.clear()
    _adapt.when_imported(CheckpointIO)
    with pytest.raises(tensorkeep.Unsupported, match=r"2\.3\.3 is too old.*2\.4 or later"):
        CheckpointIO(store, "run")


def test_the_example_goes_on_where_it_ended(pl, store):
    for epochs in ("2", "3"):
        support.run_example("lightning_plugin.py", ".", epochs)
    assert store.get("lightning").step == 24
    assert len(store.run("lightning").attempts) == 2
    assert store.get("lightning").parents


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {}),
        ({"save_on_train_epoch_end": False}, {}),
        ({}, {"check_val_every_n_epoch": 2}),
        ({}, {"val_check_interval": 0.5}),
    ],
)
def test_a_resume_after_the_validation_of_an_epoch_is_exact(pl, store, saving, options):
    class Validated(net_class(pl)):
        def validation_step(self, batch):
            pass

    def train(store, directory, epochs, resume=None):
        torch.manual_seed(0)
        callback = pl.callbacks.ModelCheckpoint(directory, save_last=True, **saving)
        trainer = make_trainer(pl, store, callback, epochs=epochs, **options)
        trainer.fit(Validated(), data(), data(), ckpt_path=resume)
        return weights(trainer)

    train(store, "out", 2)
    assert same(train(store, "out", 4, "last"), train(None, "stock", 4))


@pytest.mark.parametrize("source", ["last", "run", "run@4"])
def test_the_mirror_alone_is_enough_to_resume(pl, store, source):
    def train(**options):
        plugins = [CheckpointIO(store.location, "run", mirror="mirror")]
        return fit(pl, None, top(pl), plugins=plugins, **options)

    train(epochs=2)
    shutil.rmtree("store")
    resumed = train(resume=source)
    assert resumed.lightning_module.first_epoch == 2
    assert same(weights(resumed), weights(fit(pl, None)))
    assert steps(tensorkeep.Store("store")) == with_last(4, 8)


def fit_other(pl, store, run="other", **options):
    """A run with other weights than all the rest, in the same directory."""
    plugins = [CheckpointIO(store, run)]
    return fit(pl, None, top(pl, **options), epochs=3, net={"dropout": 0.1}, plugins=plugins)


@pytest.mark.parametrize("last", [True, "link"])
@pytest.mark.parametrize("earlier", ["another run", "another store", "a restart"])
def test_last_in_an_old_directory_starts_a_new_run_from_the_beginning(pl, store, caplog, earlier, last):
    place = "elsewhere" if earlier == "another store" else store
    fit_other(pl, place, "other" if earlier == "another run" else "run", save_last=last)
    if earlier == "a restart":
        tensorkeep.Checkpointer(store, "run", restart=True).close()
    new = fit(pl, store, top(pl, save_last=last), resume="last")
    assert new.lightning_module.first_epoch == 0
    assert same(weights(new), weights(fit(pl, None)))
    assert "starts from the beginning" in caplog.text


@BOTH
@pytest.mark.parametrize("counts", [True, False])
def test_last_is_the_runs_own_after_another_run_used_the_directory(pl, store, counts):
    own = fit(pl, store, top(pl), epochs=2)
    fit_other(pl, store, enable_version_counter=counts)
    tester = make_trainer(pl, store, top(pl))
    tester.test(net_class(pl)(), data(), ckpt_path="last", verbose=False)
    assert same(weights(tester), weights(own))
    resumed = fit(pl, store, top(pl), resume="last")
    assert resumed.lightning_module.first_epoch == 2
    assert same(weights(resumed), weights(fit(pl, None)))


def test_slurm_does_not_resume_another_runs_file(pl, store, monkeypatch):
    fit_other(pl, store).save_checkpoint("hpc_ckpt_1.ckpt")
    environments = importlib.import_module("lightning.pytorch.plugins.environments")
    monkeypatch.setattr(environments.SLURMEnvironment, "detect", staticmethod(lambda: True))
    plugins = [CheckpointIO(store, "run"), environments.LightningEnvironment()]
    assert fit(pl, None, plugins=plugins).lightning_module.first_epoch == 0
    plugins[0] = CheckpointIO(store, "other")
    assert fit(pl, None, plugins=plugins).lightning_module.first_epoch == 3


@pytest.mark.parametrize("source", ["out/last.ckpt", "other"])
def test_a_named_checkpoint_of_another_run_resumes(pl, store, source):
    fit_other(pl, store)
    resumed = fit(pl, store, top(pl), resume=source, net={"dropout": 0.1})
    assert resumed.lightning_module.first_epoch == 3
    assert same(weights(resumed), weights(fit(pl, None, net={"dropout": 0.1})))


@pytest.mark.parametrize("validates", [False, True])
def test_a_plateau_scheduler_gets_the_score_of_the_saved_epoch(pl, store, validates):
    class Net(net_class(pl)):
        def validation_step(self, batch):
            self.log("checked", SCORES[self.current_epoch])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "checked" if validates else "score"}

    def train(store, *callbacks, resume=None, epochs=5):
        torch.manual_seed(0)
        trainer = make_trainer(pl, store, *callbacks, epochs=epochs, num_sanity_val_steps=0)
        trainer.fit(Net(), data(), [torch.ones(4)] if validates else None, ckpt_path=resume)
        return trainer

    train(store, top(pl, monitor=None, save_top_k=1), epochs=3)
    resumed, whole = train(store, top(pl, monitor=None, save_top_k=1), resume="last"), train(None)
    assert resumed.lightning_module.first_epoch == 3 and same(weights(resumed), weights(whole))
    assert (
        resumed.lr_scheduler_configs[0].scheduler.state_dict() == whole.lr_scheduler_configs[0].scheduler.state_dict()
    )


def test_last_follows_a_rewind(pl, store):
    fit(pl, store, top(pl), epochs=4)
    store.rewind("run@4")
    resumed = fit(pl, store, top(pl), resume="last")
    assert resumed.lightning_module.first_epoch == 2
    assert same(weights(resumed), weights(fit(pl, None)))


def test_beginning_anew_over_the_same_file_keeps_the_earlier_best(pl, store):
    for epochs in (3, 1):
        fit(
            pl,
            store,
            top(pl, filename="best", save_top_k=1, save_last=False, enable_version_counter=False),
            epochs=epochs,
        )
    assert steps(store) == [4, 2]


def test_reopening_without_the_monitor_keeps_the_best(pl, store):
    fit(pl, store, top(pl, save_top_k=1, monitor="score"), epochs=3)
    fit(pl, store, top(pl, save_top_k=1, monitor=None), resume="last")
    assert 4 in steps(store)


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("hook", ["on_after_backward", "on_train_batch_end"])
def test_half_a_step_is_saved_only_on_request_and_with_a_warning(pl, store, caplog, hook, asks):
    def fail(trainer, *_):
        if trainer.global_step == 3:
            raise ZeroDivisionError

    if asks and "save_on_exception" not in inspect.signature(pl.callbacks.ModelCheckpoint).parameters:
        pytest.skip("this version of Lightning cannot save on an exception")
    saving = top(pl, save_on_exception=True) if asks else top(pl)
    with pytest.raises(ZeroDivisionError):
        fit(pl, store, saving, pl.callbacks.LambdaCallback(**{hook: fail}))
    assert asks or steps(store) == [2]
    assert caplog.text.count("a part of a step") == (asks and hook == "on_after_backward")
