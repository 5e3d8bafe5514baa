"""An unedited `Trainer` under `tensorkeep run --resume`, and saves on a signal."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import pytest
import torch
import trainer_support as support
from test_transformers import BEST, SCORES, hf, make_trainer, stop, train, unbroken  # noqa: F401
from trainer_support import same, steps

import tensorkeep
from tensorkeep.integrations import _launch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def library(hf):  # noqa: F811
    return hf


@pytest.fixture
def launched(library, store, monkeypatch):
    """One start of the command, in this process."""

    @contextlib.contextmanager
    def start(mirror=None):
        settings = {"store": store.location, "run": "run", "mirror": mirror, "directory": tempfile.mkdtemp(dir=".")}
        monkeypatch.setenv(_launch.VARIABLE, json.dumps(settings))
        _launch.current.cache_clear()
        installer = _launch.install()
        try:
            yield
        finally:
            installer.remove()
            monkeypatch.delenv(_launch.VARIABLE)

    return start


class Crash(Exception):
    pass


def crash(_):
    raise Crash


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_one_command_starts_resumes_and_returns_when_finished(library, store, launched):
    whole = unbroken(library)
    with launched(), pytest.raises(Crash):
        train(library, None, at={5: crash})
    with launched():
        resumed = train(library, None)
        drawn = torch.rand(1)
    assert resumed.steps_done == [5, 6, 7, 8] and same(resumed.model.state_dict(), whole)
    with launched():
        again = train(library, None)
    assert again.steps_done == [] and same(again.model.state_dict(), whole) and torch.rand(1) == drawn
    assert type(again) is library.Trainer and store.run("run").status == "finished"


def test_changed_arguments_are_refused_by_name_and_more_steps_are_not(library, store, launched):
    with launched():
        train(library, None, max_steps=4, hub_token="hf_secret")
    with launched(), pytest.raises(tensorkeep.Mismatch, match=r"weight_decay was 0\.0, and is 0\.5"):
        train(library, None, max_steps=4, weight_decay=0.5)
    with launched(), pytest.raises(tensorkeep.Mismatch, match="max_steps was 4, and is 2"):
        train(library, None, max_steps=2)
    with launched(), pytest.raises(tensorkeep.Mismatch, match="the model's parameters have changed"):
        train(library, None, max_steps=4, lora=True)
    with launched():
        assert train(library, None, max_steps=6, logging_steps=1, output_dir="elsewhere").steps_done == [5, 6]


@pytest.mark.ecosystem
@pytest.mark.parametrize("its_store", [None, "another-store"])
def test_the_directories_of_another_experiment_are_not_resumed(library, launched, caplog, its_store):
    train(library, its_store, max_steps=2, weight_decay=0.5)
    with launched():
        assert train(library, None, max_steps=3).steps_done == [1, 2, 3]
    assert "its saves may replace" in caplog.text


@pytest.mark.ecosystem
def test_a_script_that_asks_to_resume_moves_over_from_its_stock_directories(library, launched, caplog):
    train(library, None, max_steps=2)
    with launched():
        assert train(library, None, True, max_steps=3).steps_done == [3]
    assert "starts from the beginning" not in caplog.text


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.ecosystem
def test_a_second_stage_resumes_from_the_first(library, launched, by_path):
    def stages(**second):
        first = train(library, None, max_steps=2)
        last = library.trainer_utils.get_last_checkpoint("out") if by_path else True
        return first.steps_done, train(library, None, last, max_steps=6, **second).steps_done

    with launched(), pytest.raises(Crash):
        stages(at={5: crash})
    with launched():
        assert stages() == ([], [5, 6])


@pytest.mark.ecosystem
def test_a_stage_trains_again_once_the_one_before_has_trained_on(library, launched):
    def stages(length):
        first, second = train(library, None, max_steps=length), make_trainer(library, None, max_steps=2, output_dir="2")
        second.model = second.model_wrapped = first.model
        second.train()
        return first.steps_done, second.steps_done

    for length, expected in (2, ([1, 2], [1, 2])), (2, ([], [])), (4, ([3, 4], [1, 2])), (4, ([], [])):
        with launched():
            assert stages(length) == expected


@pytest.mark.ecosystem
def test_a_time_limit_does_not_finish_a_run(library, launched, caplog):
    for at, expected in ({3: stop}, [1, 2, 3]), (None, [4, 5, 6, 7, 8]), (None, []):
        with launched():
            assert train(library, None, at=at).steps_done == expected
        assert ("nothing is trained" in caplog.text) == (not expected)


def test_a_resume_logs_the_losses_of_an_unbroken_run(library, launched):
    def losses(**more):
        trainer = make_trainer(library, None, logging_steps=3, **more)
        result = trainer.train()
        logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return logged, result.training_loss, result.metrics["train_loss"]

    whole = losses(output_dir="stock")
    with launched(), pytest.raises(Crash):
        losses(at={5: crash})
    for _ in range(2):
        with launched():
            assert losses() == whole


def other_adapter(trainer):
    trainer.model.peft_config["default"].lora_alpha = 3


def other_dropout(trainer):
    trainer.model.config.resid_pdrop = 0.5


def other_rate(trainer):
    trainer.optimizer.param_groups[0]["lr"] = 0.5


def other_frozen(trainer):
    trainer.model.requires_grad_(True)


def other_last_tokens(trainer):
    trainer.train_dataset[0]["input_ids"][-1] = 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (other_adapter, "lora_alpha was 8, and is 3"),
        (other_dropout, "resid_pdrop was 0.1, and is 0.5"),
        (other_rate, "lr was 0.1, and is 0.5"),
        (other_frozen, "parameters have changed"),
        (other_last_tokens, "training data"),
    ],
)
@pytest.mark.ecosystem
def test_changes_outside_the_arguments_are_refused_too(library, launched, change, named):
    def make():
        trainer = make_trainer(library, None, lora=True, at={3: crash})
        trainer.optimizer = torch.optim.SGD([one for one in trainer.model.parameters() if one.requires_grad], lr=0.1)
        trainer.train_dataset = [row | {"input_ids": [0] * 500} for row in trainer.train_dataset]
        trainer.data_collator = lambda rows: {name: torch.ones(2, 3, dtype=int) for name in rows[0]}
        return trainer

    with launched(), pytest.raises(Crash):
        make().train()
    change(trainer := make())
    with launched(), pytest.raises(tensorkeep.Mismatch, match=named):
        trainer.train()


@pytest.mark.ecosystem
def test_the_next_trial_does_not_resume_a_pruned_one(library, launched):
    with launched():
        with pytest.raises(Crash):
            train(library, None, output_dir="trial-0", at={3: crash})
        assert train(library, None, output_dir="trial-1", max_steps=8).steps_done[0] == 1


@pytest.mark.ecosystem
def test_a_finished_run_finds_its_best_in_a_new_directory(library, launched):
    whole = unbroken(library, **BEST)
    for output in "monday", "tuesday":
        with launched():
            trainer = train(library, None, output_dir=output, **BEST)
        assert trainer.state.best_model_checkpoint == f"{output}/checkpoint-4"
        assert same(trainer.model.state_dict(), whole)
        shutil.rmtree(output)


@pytest.mark.ecosystem
def test_a_save_by_time_never_becomes_the_best(library, launched, monkeypatch):
    settings = BEST | {"save_steps": 6}
    whole = unbroken(library, **settings)
    monkeypatch.setattr("tensorkeep.integrations.transformers._session.LONGEST_UNSAVED", 1e-9)
    with launched():
        assert same(train(library, None, **settings).model.state_dict(), whole)


@pytest.mark.ecosystem
def test_parameters_outside_the_model_are_named(library, store, caplog):
    trainer = make_trainer(library, store, max_steps=1)
    trainer.optimizer = torch.optim.SGD([*trainer.model.parameters(), torch.nn.Parameter(torch.ones(1))])
    trainer.train()
    assert "1 of the optimizer's parameters are not in the model" in caplog.text


def folds(library, which, crashes_in=None):
    done = {}
    for fold in which:
        trainer = make_trainer(library, None, max_steps=4, at={3: crash} if fold == crashes_in else None)
        trainer.train_dataset = [row for number, row in enumerate(trainer.train_dataset) if number % 3 != fold][:6]
        trainer.train()
        done[fold] = trainer
    return done


@pytest.mark.parametrize("again", [[0, 1, 2], [1, 2]])
@pytest.mark.ecosystem
def test_folds_never_take_each_others_state(library, store, launched, again):
    whole = folds(library, range(3))
    shutil.rmtree("out")
    with launched(), pytest.raises(Crash):
        folds(library, range(3), crashes_in=1)
    with launched():
        resumed = folds(library, again)
    assert [one.steps_done for one in resumed.values()] == [[], [3, 4], [1, 2, 3, 4]][-len(again) :]
    assert all(same(one.model.state_dict(), whole[fold].model.state_dict()) for fold, one in resumed.items())
    assert [run.name for run in store.runs()] == ["run", "run.trainer-2", "run.trainer-3"]


@pytest.mark.ecosystem
def test_an_empty_machine_resumes_from_the_mirror_and_finds_the_best(library, store, launched):
    settings, mirror = BEST | {"save_total_limit": 1}, os.path.abspath("mirror")
    whole = unbroken(library, **settings)
    for at in {7: terminate}, None, None:
        for directory in (store.location, "out"):
            shutil.rmtree(directory, ignore_errors=True)
        with launched(mirror), pytest.raises(tensorkeep.Preempted) if at else contextlib.nullcontext():
            trainer = train(library, None, at=at, **settings)
            assert trainer.steps_done in ([8], []) and same(trainer.model.state_dict(), whole)
    assert trainer.steps_done == [] and steps(tensorkeep.Store(mirror)) == [4, 8]


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.ecosystem
def test_early_stopping_keeps_its_patience_and_stays_stopped(library, launched, by_path):
    def start(**more):
        trainer = make_trainer(library, None, **BEST | {"max_steps": 20} | more)
        trainer.add_callback(library.EarlyStoppingCallback(2))
        trainer.train(library.trainer_utils.get_last_checkpoint("out") if by_path and Path("out").exists() else None)
        return trainer.steps_done

    with launched(), pytest.raises(Crash):
        start(at={7: crash})
    for expected in [7, 8], []:
        with launched():
            assert start() == expected


@pytest.mark.ecosystem
def test_a_trainer_that_never_saves_does_so_by_time_and_keeps_only_the_last(library, store, launched, monkeypatch):
    monkeypatch.setattr("tensorkeep.integrations.transformers._session.LONGEST_UNSAVED", 1e-9)
    with launched(), pytest.raises(Crash):
        train(library, None, save_strategy="no", at={4: crash})
    assert steps(store) == [3]
    with launched():
        assert same(train(library, None, save_strategy="no").model.state_dict(), unbroken(library))
    assert steps(store) == [8]


@pytest.mark.ecosystem
def test_a_script_that_attaches_or_names_a_checkpoint_keeps_its_way(library, store, launched):
    train(library, None, output_dir="stock", max_steps=4)
    with launched():
        assert train(library, tensorkeep.Store("own"), max_steps=2).steps_done == [1, 2]
    assert steps(tensorkeep.Store("own")) == [2] and not store.runs()
    for _ in range(2):
        with launched():
            assert train(library, None, "stock/checkpoint-2", max_steps=4).steps_done == [3, 4]


@pytest.mark.parametrize("step", [3, 5])
def test_a_signal_saves_and_loses_no_evaluation(library, store, step, monkeypatch):
    """An epoch has five steps."""
    monkeypatch.setitem(SCORES, 5, 1.0)
    settings = {"eval_strategy": "epoch", "save_steps": 100}
    with pytest.raises(tensorkeep.Preempted) as stop:
        train(library, store, at={step: terminate}, options={"on_signal": True}, **settings)
    assert (stop.value.signal, steps(store), store.run("run").status) == (signal.SIGTERM, [step], "preempted")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed = train(library, store, True, **settings)
    assert same(resumed.model.state_dict(), unbroken(library, **settings)) and steps(store) == [8]
    assert [entry["step"] for entry in resumed.state.log_history if "eval_score" in entry] == [5, 8]


def test_a_signal_to_one_rank_stops_both(library, store):
    def work(rank):
        with pytest.raises(tensorkeep.Preempted):
            at = {2: terminate} if rank else None
            train(library, store, at=at, save_steps=100, ddp_backend="gloo", options={"on_signal": True})

    assert support.on_two_ranks(work) == [0, 0] and steps(store) == [3]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.ecosystem
def test_a_resume_writes_no_tensors_to_disk(library, store, lora):
    def look(_):
        files = [path for path in Path("out").rglob("*") if path.suffix == ".safetensors" or path.stem == "optimizer"]
        sizes.extend(path.stat().st_size for path in files)

    sizes = []
    train(library, store, lora=lora, at={4: lambda trainer: setattr(trainer.control, "should_training_stop", True)})
    resumed = train(library, store, True, lora=lora, at={5: look})
    assert sizes == [0, 0] and same(resumed.model.state_dict(), unbroken(library, lora=lora))


def test_the_command_says_if_it_attached_nothing_and_needs_a_name(store):
    def run(*words):
        command = [sys.executable, "-m", "tensorkeep", "--store", store.location, "run", "--resume", *words]
        return subprocess.run([*command, "--", sys.executable, "-c", "pass"], capture_output=True, text=True)

    done, nameless = run("--name", "run"), run()
    assert done.returncode == 0 and "no trainer was attached" in done.stderr
    assert nameless.returncode == 2 and "--name" in nameless.stderr


@pytest.mark.parametrize(("step", "accumulation"), [(1, 1), (4, 1), (5, 1), (7, 1), (1, 2), (5, 2)])
@pytest.mark.ecosystem
def test_a_collator_that_draws_random_numbers_resumes_exactly(library, store, step, accumulation):
    def collate(rows):
        batch = library.default_data_collator(rows)
        shift = torch.randint(3, batch["input_ids"].shape) + random.randrange(2) + numpy.random.randint(2)
        return batch | {"input_ids": (batch["input_ids"] + shift) % 16}

    def start(store, resume=None, **settings):
        trainer = make_trainer(library, store, gradient_accumulation_steps=accumulation, **settings)
        trainer.data_collator = collate
        trainer.train(resume)
        return trainer.model.state_dict()

    with pytest.raises(tensorkeep.Preempted):
        start(store, at={step: terminate}, options={"on_signal": True})
    assert same(start(store, True), start(None, output_dir="stock"))


SCRIPT = """
import time, torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

class Slow(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print("stepped", flush=True)
        time.sleep(0.05)

arguments = transformers.TrainingArguments(
    "out", max_steps=10**6, use_cpu=True, dataloader_num_workers=1, report_to="none"
)
transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 10**5, callbacks=[Slow()]).train()
"""


@pytest.mark.parametrize("send", [os.killpg, os.kill])
@pytest.mark.ecosystem
def test_a_signal_reaches_a_trainer_behind_a_shell(store, send):
    Path("train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tensorkeep", "--store", store.location, "run", "--name", "run", "--resume"]
    command += ["--", "sh", "-c", '"$0" train.py; exit 1', sys.executable]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as job:
        assert b"stepped\n" in job.stdout
        send(job.pid, signal.SIGUSR1)
        assert job.wait(60) == 128 + signal.SIGUSR1
    assert len(steps(store)) == 1 and store.run("run").status == "preempted"
