"""What the trainers log becomes the run's history, which a kill does not change."""

import csv
import gc
from pathlib import Path

import pytest
import test_lightning_resume as lightning
import test_transformers as transformers
import trainer_support as support
from test_launched_transformers import launched, library  # noqa: F401
from trainer_support import KILLED

import tensorkeep
from tensorkeep.integrations.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")

hf, pl = transformers.hf, lightning.pl


def curves(store, run="run", **options):
    found, by_name = store.history(run, **options), {}
    for name, step, value in zip(found["name"], found["step"], found["value"], strict=True):
        by_name.setdefault(name, []).append((step, value))
    return by_name


def logged_by(trainer):
    by_name = {}
    for entry in trainer.state.log_history:
        for name in entry.keys() - {"step"}:
            by_name.setdefault(name, {})[entry["step"]] = entry[name]
    return {name: list(points.items()) for name, points in by_name.items()}


@pytest.mark.parametrize("settings", [{}, {"save_strategy": "no"}, {"options": {"background": False}}], ids=str)
def test_all_that_transformers_logs_is_recorded(hf, store, settings):
    trainer = transformers.make_trainer(hf, store, logging_steps=1, save_steps=5, **settings)
    trainer.compute_metrics = None
    trainer.evaluate()
    before = trainer.state.log_history
    trainer.train()
    trainer.evaluate()
    trainer.state.log_history[:0] = before
    assert curves(store) == logged_by(trainer) and [step for step, _ in curves(store)["eval_loss"]] == [0, 8]


def test_transformers_ends_with_the_curves_of_an_unbroken_run(hf, store):
    settings = {"logging_steps": 1, "save_steps": 4, "eval_strategy": "steps", "eval_steps": 2}
    whole = logged_by(transformers.train(hf, None, output_dir="stock", **settings))

    def die(trainer):
        trainer._tensorkeep._saver.wait()
        support.die()

    assert support.in_child(lambda: transformers.train(hf, store, at={7: die}, **settings)) == KILLED
    assert curves(store)["loss"] == whole["loss"][:6]
    transformers.train(hf, store, True, **settings)
    for name in ("loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "eval_score"):
        assert curves(store)[name] == whole[name]
    assert len(curves(store, abandoned=True)["loss"]) == 10


def test_a_training_that_leaves_no_trace_in_a_run_says_so(hf, store, caplog):
    transformers.train(hf, store, logging_steps=1, max_steps=2)
    before = curves(store, abandoned=True)
    transformers.train(hf, store, logging_steps=1, max_steps=3, save_strategy="no")
    assert curves(store, abandoned=True) == before and caplog.text.count("logged is not recorded") == 1


def test_a_tracked_transformers_trainer_needs_no_attaching(hf, store):
    with tensorkeep.track("run", store=store):
        trainer = transformers.train(hf, None, logging_steps=1, max_steps=3, save_strategy="no")
    assert curves(store) == logged_by(trainer)


def test_a_baseline_before_each_start_does_not_cut_a_tracked_curve(hf, store):
    for last, resume in ((2, None), (4, True)):
        with tensorkeep.track("run", store=store):
            trainer = transformers.make_trainer(
                hf, None, max_steps=last, save_steps=2, eval_strategy="steps", eval_steps=1
            )
            trainer.compute_metrics = None
            trainer.evaluate()
            trainer.train(resume)
    assert [step for step, _ in curves(store)["eval_loss"]] == [0, 1, 2, 3, 4]


def test_each_launched_trainer_has_its_own_last_evaluation(hf, store, launched):  # noqa: F811
    scores = []
    with tensorkeep.track("run", store=store), launched():
        for steps in (2, 3):
            trainer = transformers.train(hf, None, max_steps=steps, output_dir=f"fold-{steps}")
            trainer.compute_metrics = None
            scores.append([(steps, trainer.evaluate()["eval_loss"])])
    assert [curves(store, run)["eval_loss"] for run in ("run", "run.trainer-2")] == scores


@pytest.fixture
def logs_each_step(pl, monkeypatch):
    net = lightning.net_class(pl)
    stock = net.training_step

    def training_step(self, batch, index):
        self.log("step_loss", loss := stock(self, batch, index))
        return loss

    monkeypatch.setattr(net, "training_step", training_step)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_what_lightning_gives_its_logger_is_recorded_at_the_global_step(pl, store, logs_each_step, is_tracked):
    options = {"logger": pl.loggers.CSVLogger("logs"), "log_every_n_steps": 2, "enable_checkpointing": False}
    if is_tracked:
        with tensorkeep.track("run", store=store):
            lightning.fit(pl, pl.callbacks.LearningRateMonitor("step"), **options)
    else:
        lightning.fit(pl, pl.callbacks.LearningRateMonitor("step"), plugins=[CheckpointIO(store, "run")], **options)
    rows, found = list(csv.DictReader(next(Path("logs").rglob("metrics.csv")).open())), curves(store)
    assert found.keys() == rows[0].keys() - {"step"}
    for name in ("step_loss", "loss", "score"):
        assert found[name] == [(int(row["step"]) + 1, float(row[name])) for row in rows if row[name]]


def test_a_save_between_validations_makes_no_point_of_the_last_score(pl, store):
    callback = pl.callbacks.ModelCheckpoint(monitor="score", every_n_train_steps=1, save_top_k=-1)
    lightning.fit(pl, callback, plugins=[CheckpointIO(store, "run")], logger=pl.loggers.CSVLogger("logs"))
    rows = csv.DictReader(next(Path("logs").rglob("metrics.csv")).open())
    scores = [(int(row["step"]) + 1, float(row["score"])) for row in rows if row["score"]]
    assert curves(store)["score"] == scores
    assert sum("score" in one.metrics for one in store.checkpoints("run")) > len(scores)


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 3}, {"save_on_train_epoch_end": True}], ids=str)
def test_lightning_killed_right_after_a_save_loses_no_point(pl, store, logs_each_step, saving):
    class Dying(pl.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            trainer.strategy.checkpoint_io._saver.wait()
            support.die()

    def fit(run, kind, resume=None):
        plugins = [CheckpointIO(store, run)]
        return lightning.fit(pl, kind(run, **saving), plugins=plugins, resume=resume, log_every_n_steps=1)

    fit("whole", pl.callbacks.ModelCheckpoint)
    assert support.in_child(lambda: fit("run", Dying)) == KILLED
    trainer = fit("run", pl.callbacks.ModelCheckpoint, "run@latest")
    assert curves(store) == curves(store, "whole") and len(curves(store)["step_loss"]) == 12
    [scores] = trainer.validate(trainer.lightning_module, verbose=False)
    assert curves(store)["score"][-1] == (12, scores["score"])


def test_an_unedited_lightning_script_has_the_curves_of_the_plugin(pl, store, logs_each_step):
    def run(fit, *callbacks):
        options = {"logger": pl.loggers.CSVLogger("logs"), "log_every_n_steps": 1}
        lightning.script(pl, fit, pl.callbacks.LearningRateMonitor("step"), *callbacks, **options)

    def with_plugin(trainer, module):
        trainer.strategy.checkpoint_io = CheckpointIO(store, "whole")
        trainer.fit(module)

    run(with_plugin)
    assert support.in_child(lambda: run(lightning.start(store), lightning.dying(pl, 6))) == KILLED
    run(lightning.start(store))
    assert curves(store) == curves(store, "whole") and len(curves(store)["step_loss"]) == 12


def test_tracking_leaves_to_the_plugin_what_callbacks_give_the_loggers(pl, store, caplog):
    last = pl.callbacks.LambdaCallback(on_fit_end=lambda trainer, _: trainer.logger.log_metrics({"final": 7}))
    options = {"logger": [pl.loggers.CSVLogger(name) for name in "ab"], "plugins": [CheckpointIO(store, "run")]}
    with tensorkeep.track("tracked", store=store):
        lightning.fit(pl, pl.callbacks.LearningRateMonitor("step"), last, log_every_n_steps=1, **options)
    assert {len(points) for name, points in curves(store).items() if name.startswith("lr-")} == {12}
    assert curves(store)["final"] == [(12, 7)] and not curves(store, "tracked")
    assert "not recorded" not in caplog.text


def test_an_evaluation_in_a_process_that_does_not_train_is_tracked_or_warned_of(pl, store, caplog):
    def validate():
        trainer = lightning.make_trainer(pl, plugins=[CheckpointIO(store, "run")])
        return trainer.validate(lightning.net_class(pl)(), ckpt_path="run@latest", verbose=False)[0]["score"]

    lightning.fit(pl, pl.callbacks.ModelCheckpoint("out"), plugins=[CheckpointIO(store, "run")])
    with tensorkeep.track("scoring", store=store):
        score = validate()
    assert curves(store, "scoring")["score"] == [(0, score)]
    validate()
    gc.collect()
    assert caplog.text.count("an evaluation is not recorded in run 'run'") == 1


def test_a_second_fit_goes_on_from_the_last_step_and_not_the_last_save(pl, store, logs_each_step):
    saving = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=3)
    trainer = lightning.fit(pl, saving, plugins=[CheckpointIO(store, "run")], log_every_n_steps=1, max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module)
    assert [step for step, _ in curves(store)["step_loss"]] == list(range(1, 9))


def test_a_second_training_that_counts_anew_replaces_the_first(hf, store):
    trainer = transformers.train(hf, store, logging_steps=1)
    trainer.args.max_steps = 3
    trainer.train()
    assert curves(store) == logged_by(trainer)


def test_the_values_of_rank_0_count(store):
    def work(rank):
        for until in (3, 4):
            with tensorkeep.Checkpointer(store, "run", state={"seen": []}, every=2, keep="all") as ckpt:
                ckpt.restore(2 if until == 4 else None)
                for step in range(ckpt.step + 1, until + 1):
                    ckpt.tick(step, {"loss": until + 10 * rank})
                    ckpt.log({"rank": rank})

    assert support.on_two_ranks(work) == [0, 0]
    assert curves(store) == {"loss": [(1, 3), (2, 3), (3, 4), (4, 4)], "rank": [(1, 0), (2, 0), (3, 0), (4, 0)]}
