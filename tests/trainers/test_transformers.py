import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import trainer_support as support
from trainer_support import KILLED, same, steps

import tensorkeep
from tensorkeep.integrations.transformers import attach

pytestmark = pytest.mark.filterwarnings("ignore")

SCORES = {2: 5.0, 4: 2.0, 6: 4.0, 8: 3.0}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "score"}
BEST |= {"greater_is_better": False}


@pytest.fixture(scope="module")
def hf():
    import transformers

    # Loaded lazily, and otherwise by each forked process.
    assert transformers.Trainer and transformers.GPT2LMHeadModel
    return transformers


def make_model(hf, lora=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if not lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))


def make_trainer(hf, store, *, at=None, lora=False, kind=None, options=None, **settings):
    """`at` has what to do at the end of a step, before its save."""

    class Script(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.steps_done.append(state.global_step)
            (at or {}).get(state.global_step, lambda _: None)(trainer)

    settings = {"output_dir": "out", "max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 2} | settings
    arguments = hf.TrainingArguments(use_cpu=True, report_to="none", disable_tqdm=True, learning_rate=0.01, **settings)
    data = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(10)]
    trainer = (kind or hf.Trainer)(
        make_model(hf, lora),
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        compute_metrics=lambda _: {"score": SCORES[trainer.state.global_step]},
        callbacks=[Script()],
    )
    trainer.steps_done = []
    if store:
        attach(trainer, store, "run", **options or {})
    return trainer


def train(hf, store, resume=None, **settings):
    trainer = make_trainer(hf, store, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def unbroken(hf, **settings):
    return train(hf, None, output_dir="stock", **settings).model.state_dict()


def stop(trainer):
    trainer.control.should_training_stop = True


def block(store):
    def action(trainer):
        if trainer.args.process_index == 0:
            trainer._tensorkeep._settle(trainer, wait=True)
            support.block_commits(store)
        # The failure must not be noticed before the kill.
        tensorkeep.Pending.done = lambda _: False

    return action


def directories(output="out"):
    return sorted(path.name for path in Path(output).iterdir())


@pytest.mark.parametrize(
    "settings", [{}, {"save_total_limit": 2}, BEST | {"save_total_limit": 2}, BEST | {"save_total_limit": 1}]
)
def test_it_keeps_and_ends_with_what_the_stock_trainer_does(hf, store, settings):
    stock, ours = train(hf, None, output_dir="stock", **settings), train(hf, store, **settings)
    assert directories() == directories("stock") == [f"checkpoint-{step}" for step in steps(store)]
    assert same(ours.model.state_dict(), stock.model.state_dict())
    assert not list(Path("out").rglob("*.safetensors")) and not list(Path("out").rglob("optimizer.pt"))
    if "eval_steps" in settings:
        assert ours.state.best_model_checkpoint == "out/checkpoint-4"
        assert store.get("run@best").metrics["eval_score"] == 2.0
    assert store.run("run").status == "finished"


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_exports_to_the_stock_directory(hf, store, lora):
    whole = unbroken(hf, lora=lora)

    def add_a_large_file(directory):
        Path(directory, "vocabulary").mkdir()
        Path(directory, "vocabulary/words.txt").write_text("word " * 20_000)

    trainer = make_trainer(hf, store, lora=lora)
    trainer.processing_class = type("Tokenizer", (), {"save_pretrained": staticmethod(add_a_large_file)})()
    trainer.train()
    store.export("run@8", "final")
    assert directories("final") == sorted([*directories("stock/checkpoint-8"), "vocabulary"])
    assert Path("final/vocabulary/words.txt").read_text() == "word " * 20_000
    if lora:
        import peft

        loaded = peft.PeftModel.from_pretrained(make_model(hf), "final")
        assert all("lora" in name for name in store.load("run")["adapter_model"])
    else:
        loaded = hf.AutoModelForCausalLM.from_pretrained("final")
    assert same(loaded.state_dict(), whole)
    without_us = train(hf, None, str(store.export("run@4", "half")), lora=lora, output_dir="other")
    assert same(without_us.model.state_dict(), whole)


@pytest.mark.parametrize(
    ("step", "lora", "by_path"), [(2, False, True), (6, False, True), (6, True, False), (2, False, False)]
)
def test_a_kill_during_a_save_costs_only_that_save(hf, store, step, lora, by_path):
    settings = {"lora": lora, "save_total_limit": 1}
    whole = unbroken(hf, **settings)
    at = {step: block(store), step + 1: lambda _: support.die()}
    assert support.in_child(lambda: train(hf, store, at=at, **settings)) == KILLED
    support.allow_commits(store)
    last = hf.trainer_utils.get_last_checkpoint("out")
    assert last == f"out/checkpoint-{step}"
    resumed = train(hf, store, last if by_path else True, **settings)
    assert resumed.steps_done[0] == step - 1
    assert same(resumed.model.state_dict(), whole)
    assert (directories(), steps(store)) == (["checkpoint-8"], [8])


def test_a_kill_between_a_commit_and_its_directory_resumes_from_that_commit(hf, store, caplog):
    train(hf, store, at={2: stop}, save_total_limit=1)
    shutil.copytree("out", "before")
    train(hf, store, True, at={4: stop}, save_total_limit=1)
    shutil.rmtree("out")
    os.rename("before", "out")
    assert train(hf, store, "out/checkpoint-2", save_total_limit=1).steps_done[0] == 5 and "replaced" in caplog.text


def test_a_kill_before_any_file_operation_of_a_save_resumes_exactly(hf, store, monkeypatch, tmp_path):
    settings = {"save_total_limit": 1, "max_steps": 5}
    whole = unbroken(hf, **settings)

    for number in range(30):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        store = tensorkeep.Store("store")
        at = {4: lambda _, number=number: support.die_at_file_operation(number, "checkpoint-4")}
        at[5] = lambda trainer: (trainer._tensorkeep._settle(trainer, wait=True), os._exit(0))
        if (status := support.in_child(lambda: train(hf, store, at=at, **settings))) == 0:  # noqa: B023
            break
        assert status == KILLED
        resumed = train(hf, store, hf.trainer_utils.get_last_checkpoint("out"), **settings)
        assert resumed.steps_done[0] in (3, 5)
        assert same(resumed.model.state_dict(), whole)
    assert 2 < number < 29


@pytest.mark.parametrize("source", [True, "out/checkpoint-6"])
def test_a_resume_falls_back_past_damage(hf, store, source):
    train(hf, store, at={4: stop})
    with support.damaging_new_packs(store):
        train(hf, store, True, at={6: stop})
    with pytest.raises(tensorkeep.Damaged):
        train(hf, store, "run@6")
    resumed = train(hf, store, source)
    assert resumed.steps_done[0] == 5
    assert same(resumed.model.state_dict(), unbroken(hf))
    assert steps(store) == [2, 4, 6, 8]
    assert store.verify().ok


@pytest.mark.parametrize("lora", [False, True])
def test_the_store_alone_is_enough_to_resume_and_to_load_the_best(hf, store, lora):
    settings = BEST | {"save_total_limit": 2, "lora": lora}
    train(hf, store, at={6: stop}, **settings)
    shutil.rmtree("out")
    assert same(train(hf, store, True, **settings).model.state_dict(), unbroken(hf, **settings))
    assert directories() == ["checkpoint-4", "checkpoint-8"]


def test_it_takes_over_from_stock_directories(hf, store):
    train(hf, None, at={4: stop})
    resumed = train(hf, store, True, save_total_limit=1)
    assert resumed.steps_done[0] == 5
    assert same(resumed.model.state_dict(), unbroken(hf))
    assert directories() == ["checkpoint-2", "checkpoint-4", "checkpoint-8"]


def test_a_missing_store_is_no_reason_to_start_over(hf, store):
    train(hf, store, max_steps=2)
    shutil.rmtree("store")
    with pytest.raises(tensorkeep.NotFound):
        train(hf, tensorkeep.Store("store"), True)
    assert directories() == ["checkpoint-2"]


def test_training_without_a_resume_loses_nothing(hf, store, caplog):
    train(hf, store, max_steps=4)
    train(hf, store, max_steps=2, save_total_limit=1)
    assert "starts over" in caplog.text
    assert steps(store) == [2, 4, 2]


def test_keep_takes_the_place_of_the_limit(hf, store):
    train(hf, store, save_total_limit=1, options={"keep": tensorkeep.Keep(every_steps=4)})
    assert (steps(store), directories()) == ([4, 8], ["checkpoint-4", "checkpoint-8"])


def test_a_subclass_keeps_its_own_methods(hf, store):
    class Own(hf.Trainer):
        def _save(self, *args, **kwargs):
            with torch.no_grad():
                self.model.transformer.ln_f.bias.neg_()
                super()._save(*args, **kwargs)
                self.model.transformer.ln_f.bias.neg_()

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", "note").write_text("own")

        def _load_from_checkpoint(self, directory, model=None):
            self.note = Path(directory, "note").read_text()
            super()._load_from_checkpoint(directory, model)

    trainer = train(hf, store, kind=Own, max_steps=2)
    assert isinstance(trainer, Own) and type(trainer).__name__ == "Own"
    assert torch.equal(store.load("run")["model"]["transformer.ln_f.bias"], -trainer.model.transformer.ln_f.bias)
    assert train(hf, store, True, kind=Own, max_steps=3).note == "own"


def test_tracking_records_nothing_twice(hf, store):
    with tensorkeep.track("tracked", store=store) as run:
        train(hf, store, max_steps=2, eval_steps=2)
        train(hf, store, True, max_steps=4, **BEST).save_model("final")
        assert [one.name for one in run.outputs] == ["final"]
        assert [one.run for one in run.inputs] == ["run", "run"]
    assert len(store.checkpoints(dropped=True)) == 3


def test_two_ranks_resume_after_a_kill(hf, store):
    settings = BEST | {"ddp_backend": "gloo", "save_total_limit": 2}

    def resume(rank):
        resumed = train(hf, store, True, **settings)
        assert resumed.steps_done[0] == 3
        assert same(resumed.model.state_dict(), unbroken(hf, **settings))

    at = {4: block(store), 5: lambda _: support.die()}
    assert support.on_two_ranks(lambda _: train(hf, store, at=at, **settings)) == [KILLED] * 2
    support.allow_commits(store)
    assert support.on_two_ranks(resume) == [0, 0]
    assert steps(store) == [4, 8]
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(os.listdir(store.export("run", "final")))


def test_what_would_bypass_the_store_is_refused_at_set_up(hf, store, monkeypatch):
    class Own(hf.Trainer):
        def _save_checkpoint(self, model, trial):
            self.save_model()

    with pytest.raises(tensorkeep.Unsupported, match="Own has a _save_checkpoint"):
        make_trainer(hf, store, kind=Own)
    with pytest.raises(tensorkeep.Unsupported, match="save_on_each_node"):
        make_trainer(hf, store, save_on_each_node=True)
    with pytest.raises(tensorkeep.Conflict, match="attached already"):
        attach(make_trainer(hf, store), store, "other")
    trainer = make_trainer(hf, None)
    monkeypatch.delattr(hf.Trainer, "_load_best_model")
    with pytest.raises(tensorkeep.Unsupported, match="Trainer has no _load_best_model"):
        attach(trainer, store, "run")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.56.2")
    with pytest.raises(tensorkeep.Unsupported, match=r"4\.56\.2 is too old: tensorkeep needs 4\.57"):
        attach(trainer, store, "run")


def test_an_export_stays_inside_its_directory(store):
    store.save({"files": {"../outside": b"x"}}, "run")
    with pytest.raises(tensorkeep.TensorkeepError, match="outside"):
        store.export("run", "inside/model")
    assert not list(Path().rglob("outside"))


def test_the_example_goes_on_where_it_ended(hf, store):
    for last_step in ("10", "20"):
        support.run_example("transformers_trainer.py", ".", last_step)
    assert steps(store, "transformers") == [15, 20]
    assert store.get("transformers").parents


@pytest.mark.parametrize("source", [True, "out/checkpoint-4", "run@4"])
def test_the_mirror_alone_is_enough_to_resume(hf, store, source):
    train(hf, store, at={4: stop}, options={"mirror": "mirror"})
    shutil.rmtree("store")
    resumed = train(hf, "store", source, options={"mirror": "mirror"})
    assert resumed.steps_done[0] == 5
    assert same(resumed.model.state_dict(), unbroken(hf))


def test_a_pointer_does_not_pass_for_a_checkpoint(hf, store):
    train(hf, store, max_steps=2)
    for source in ("out", "out/checkpoint-2"):
        with pytest.raises(tensorkeep.Unsupported, match=f"only a pointer(.|\n)*{store.get('run').id}"):
            store.import_path(source, "backup")


def train_other(hf, store, run="other", **settings):
    """A run with other weights than all the rest, in the same directory."""
    trainer = make_trainer(hf, None, seed=7, **settings)
    attach(trainer, store, run)
    trainer.train()
    return trainer


@pytest.mark.parametrize("earlier", ["another run", "another store", "a lost store", "a restart"])
def test_a_new_run_in_an_old_directory_starts_from_the_beginning(hf, store, caplog, earlier):
    place = "elsewhere" if "store" in earlier else store
    train_other(hf, place, "other" if earlier == "another run" else "run", max_steps=4)
    if earlier == "a lost store":
        shutil.rmtree("elsewhere")
    if earlier == "a restart":
        tensorkeep.Checkpointer(store, "run", restart=True).close()
    new = train(hf, store, True)
    assert new.steps_done[0] == 1
    assert same(new.model.state_dict(), unbroken(hf))
    assert "from the beginning" in caplog.text and "checkpoint-4 is a checkpoint" in caplog.text
    assert earlier != "another run" or steps(store, "other") == [2, 4]


def test_a_stock_directory_resumes_from_among_those_of_another_run(hf, store):
    train(hf, None, at={2: stop})
    train_other(hf, store, max_steps=6, save_steps=3)
    resumed = train(hf, store, True)
    assert resumed.steps_done[0] == 3
    assert same(resumed.model.state_dict(), unbroken(hf))


@pytest.mark.parametrize("source", ["out/checkpoint-4", "out/checkpoint-6", "other@6"])
def test_a_named_checkpoint_of_another_run_resumes_with_its_best(hf, store, caplog, source):
    train_other(hf, store, at={6: stop}, **BEST)
    resumed = train(hf, store, source, seed=7, **BEST)
    assert resumed.steps_done[0] == int(source[-1]) + 1
    assert same(resumed.model.state_dict(), unbroken(hf, seed=7, **BEST))
    assert ("get_last_checkpoint" in caplog.text) == (source == "out/checkpoint-6")


def test_the_best_is_not_taken_from_a_directory_that_another_run_wrote_over(hf, store):
    train(hf, store, at={6: stop}, **BEST)
    train_other(hf, store, **BEST)
    resumed = train(hf, store, True, **BEST)
    assert resumed.steps_done[0] == 7
    assert same(resumed.model.state_dict(), unbroken(hf, **BEST))


def test_a_best_step_that_was_not_saved_is_not_taken_from_another_run(hf, store):
    train_other(hf, store, max_steps=4)
    ours = train(hf, store, **BEST | {"load_best_model_at_end": False, "save_steps": 6})
    assert ours.state.best_model_checkpoint is None


def test_a_rewound_run_goes_on_from_there_and_keeps_all_if_asked(hf, store):
    whole = train(hf, store).model.state_dict()
    store.rewind("run@4")
    resumed = train(hf, store, True, options={"keep": "all"})
    assert resumed.steps_done[0] == 5
    assert same(resumed.model.state_dict(), whole)
    assert sorted(steps(store)) == [2, 4, 6, 6, 8, 8]


@pytest.mark.parametrize(("metric", "mirror"), [(None, None), ("score", None), (None, "mirror")])
def test_leaving_keep_out_costs_no_best(hf, store, metric, mirror):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 1}
    settings |= {"metric_for_best_model": metric, "greater_is_better": False}
    keep = tensorkeep.Keep(best=2, by="eval_score", mode="min")
    train(hf, store, at={6: stop}, options={"keep": keep, "mirror": mirror}, **settings)
    if mirror:
        shutil.rmtree("store")
    train(hf, "store", True, at={8: stop}, options={"mirror": mirror}, **settings)
    kept = tensorkeep.Store(mirror or "store")
    assert (steps(kept), kept.get("run@best").step) == ([4, 8], 4)


def test_ranking_by_another_metric_warns(hf, store, caplog):
    train(hf, store, at={2: stop}, **BEST)
    train(hf, store, True, at={4: stop}, **BEST)
    assert "kept its best" not in caplog.text
    train(hf, store, True, **BEST | {"metric_for_best_model": "loss"})
    assert "kept its best by eval_score" in caplog.text


def test_an_exception_within_a_step_saves_nothing(hf, store):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(hf, store, at={3: interrupt})
    assert (steps(store), store.run("run").status) == ([2], "failed")
