"""Transformers and Accelerate."""

from pathlib import Path

import pytest
import torch

import tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture
def make(hf):
    sizes = {"vocab_size": 8, "n_positions": 4, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    return lambda width=4: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=width, **sizes))


@pytest.fixture
def trainer(hf, make):
    def trainer(steps, **options):
        each = {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "disable_tqdm": True}
        settings = hf.TrainingArguments("out", max_steps=steps, use_cpu=True, report_to="none", **each, **options)
        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
        return hf.Trainer(make(), settings, train_dataset=data, eval_dataset=data)

    return trainer


@pytest.mark.parametrize("loader", ["GPT2LMHeadModel", "AutoModelForCausalLM"])
@pytest.mark.parametrize(("path", "options"), [("net", {}), (Path("net"), {"max_shard_size": 500})])
def test_pretrained(hf, make, run, files_of, loader, path, options):
    make().save_pretrained(path, **options)
    loaded = getattr(hf, loader).from_pretrained(path)
    [saved] = run.outputs
    assert (saved.name, saved.framework, files_of(saved)) == ("net", "transformers", files_of("net"))
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]


def test_load_resolves_although_files_were_added(hf, make, run):
    make().save_pretrained("repo/net")
    Path("repo/net/tokenizer.json").write_text("{}")
    loaded, _ = hf.AutoModel.from_pretrained("repo", subfolder="net", output_loading_info=True)
    assert run.outputs == run.inputs == [tensorkeep.origin(loaded)]


def test_saves_that_write_nothing(make, run):
    make().save_pretrained("net", is_main_process=False)
    Path("file").touch()
    make().save_pretrained("file")
    assert run.outputs == []


@pytest.mark.parametrize("loader", ["GPT2LMHeadModel", "AutoModelForCausalLM"])
@pytest.mark.parametrize(
    ("options", "commit"), [({}, "a" * 40), ({"revision": "v2"}, "b" * 40), ({"revision": "b" * 40}, "b" * 40)]
)
def test_hub_id_and_revision(hf, make, track, files_of, loader, options, commit):
    repository = Path("cache/models--org--net").absolute()
    for folder in ("refs", "blobs"):
        (repository / folder).mkdir(parents=True)
    for ref, digit in [("main", "a"), ("v2", "b")]:
        (repository / "refs" / ref).write_text(digit * 40)
        make().save_pretrained(snapshot := repository / "snapshots" / (digit * 40))
        for file in list(snapshot.iterdir()):
            file.symlink_to(file.rename(repository / "blobs" / f"{digit}-{file.name}"))

    run = track()
    model = getattr(hf, loader).from_pretrained("org/net", cache_dir="cache", **options)
    [loaded] = run.inputs
    assert (loaded.name, loaded.path) == ("org/net", f"hf://org/net@{commit}")
    assert loaded.size == sum(map(len, files_of(repository / "snapshots" / commit).values()))
    assert tensorkeep.origin(model) == loaded


@pytest.mark.parametrize("asked", ["old", "org/net"])
def test_inputs_redirect_config_and_weights(hf, make, track, asked):
    make().save_pretrained("old")
    track("first")
    (new := make(width=6)).save_pretrained("new")
    track("second", inputs={asked: "first"})
    assert torch.equal(hf.AutoModelForCausalLM.from_pretrained(asked).lm_head.weight, new.lm_head.weight)


def test_input_for_one_file_of_a_directory_is_refused(hf, make, track):
    track("first")
    make().save_pretrained("net")
    track("second", inputs={"net/model.safetensors": "first"})
    with pytest.raises(tensorkeep.Unsupported, match="cannot be made to read"):
        hf.AutoModel.from_pretrained("net")


def test_trainer(trainer, run, files_of):
    (one := trainer(4, save_total_limit=1)).train()
    one.save_model()
    early, late, final = run.outputs
    assert [(one.name, one.step, one.held) for one in run.outputs] == [
        ("checkpoint-2", 2, False),
        ("checkpoint-4", 4, True),
        ("out", 4, True),
    ]
    assert [early.metrics["eval_loss"], late.metrics["eval_loss"]] == [
        entry["eval_loss"] for entry in one.state.log_history if "eval_loss" in entry
    ]
    assert files_of(late) == files_of("out/checkpoint-4")
    assert files_of(final).keys() == {file.name for file in Path("out").iterdir() if file.is_file()}


def test_resuming_is_one_input(trainer, track):
    first = track("first")
    trainer(2).train()
    second = track("second")
    (resumed := trainer(4)).train(resume_from_checkpoint=True)
    assert second.inputs == first.outputs == [tensorkeep.origin(resumed.model)]
    assert [one.parents for one in second.outputs] == [[first.outputs[0].id]]

    track("third", inputs={"out/checkpoint-4": "first"})
    with pytest.raises(tensorkeep.Unsupported):
        trainer(6).train(resume_from_checkpoint=True)


def test_best_checkpoint_is_the_parent_of_the_final_model(trainer, run):
    (one := trainer(4, load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)).train()
    one.save_model("final")
    best, _, final = run.outputs
    assert (final.step, final.parents) == (2, [best.id])


@pytest.mark.parametrize("automatic", [False, True])
def test_accelerate(run, files_of, automatic):
    import accelerate

    project = accelerate.utils.ProjectConfiguration("project", automatic_checkpoint_naming=automatic)
    accelerator, net = accelerate.Accelerator(cpu=True, project_config=project), torch.nn.Linear(2, 2)
    net, _ = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
    accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))
    path = accelerator.save_state(None if automatic else "state")
    accelerator.load_state(None if automatic else "state")
    accelerator.save_model(net, "final")
    state, final = run.outputs
    assert (state.framework, files_of(state), files_of(final)) == ("accelerate", files_of(path), files_of("final"))
    assert run.inputs == [state]
