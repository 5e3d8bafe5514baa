from pathlib import Path

import pytest
import torch

import tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def peft():
    import peft

    return peft


@pytest.fixture
def base(store):
    """Makes a base model at a path, unless there is one, and loads it."""
    import transformers

    def load(path="base", width=16):
        if not Path(path).exists():
            sizes = {"vocab_size": 8, "n_positions": 4, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
            transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=width, **sizes)).save_pretrained(path)
        return transformers.AutoModelForCausalLM.from_pretrained(path)

    return load


@pytest.fixture
def lora(peft):
    return lambda: peft.LoraConfig(r=16, task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)


def logits(model):
    return model.eval()(input_ids=torch.tensor([[1, 2, 3]])).logits


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("loader", ["PeftModel", "PeftMixedModel"])
def test_adapter(peft, base, lora, run, files_of, loader, safe):
    peft.get_peft_model(base(), lora()).save_pretrained(Path("adapter"), safe_serialization=safe)
    loaded = getattr(peft, loader).from_pretrained(base(), "adapter")
    under, saved = run.outputs
    assert (saved.framework, saved.parents, files_of(saved)) == ("peft", [under.id], files_of("adapter"))
    assert run.inputs == [under, saved]
    assert tensorkeep.origin(loaded) == saved


def test_other_ranks_record_nothing(peft, base, lora, track):
    model = peft.get_peft_model(base(), lora())
    run = track()
    model.save_pretrained("adapter", is_main_process=False)
    assert run.outputs == []


@pytest.mark.parametrize(("path", "options"), [("adapters/other", {}), ("adapters", {"subfolder": "other"})])
def test_several_adapters_are_one_record(peft, base, lora, track, files_of, path, options):
    model = peft.get_peft_model(base(), lora())
    model.add_adapter("other", lora())
    run = track()
    model.save_pretrained("adapters")
    model.load_adapter(path, "again", **options)
    [saved] = run.outputs
    assert "other/adapter_config.json" in files_of(saved)
    assert files_of(saved) == files_of("adapters")
    assert run.inputs == [saved] == [tensorkeep.origin(model)]


def test_auto_class_has_the_base_and_the_adapter_as_inputs(peft, base, lora, track):
    first = track("first")
    peft.get_peft_model(base(), lora()).save_pretrained("adapter")
    second = track("second")
    peft.AutoPeftModelForCausalLM.from_pretrained("adapter").merge_and_unload().save_pretrained("merged")
    assert second.inputs == first.outputs
    assert [one.parents for one in second.outputs] == [[one.id for one in first.outputs]]


def test_hub_ids(peft, base, lora, track, snapshot):
    model = peft.get_peft_model(base(snapshot("org/base")), lora())
    model.peft_config["default"].base_model_name_or_path = "org/base"
    model.save_pretrained(snapshot("org/adapter"), save_embedding_layers=False)
    run = track()
    peft.AutoPeftModelForCausalLM.from_pretrained("org/adapter", cache_dir="cache")
    assert [(one.name, one.path, one.framework) for one in run.inputs] == [
        ("org/base", f"hf://org/base@{'a' * 40}", "transformers"),
        ("org/adapter", f"hf://org/adapter@{'a' * 40}", "peft"),
    ]


def test_reading_a_config_is_no_input(peft, base, lora, track):
    peft.get_peft_model(base(), lora()).save_pretrained("adapter")
    run = track()
    peft.PeftConfig.from_pretrained("adapter")
    assert run.inputs == []


@pytest.mark.parametrize("asked", ["old", "org/adapter"])
def test_inputs_redirect_the_adapter_and_its_choice_of_base(peft, base, lora, track, asked):
    peft.get_peft_model(base(), lora()).save_pretrained("old")
    new = peft.get_peft_model(base("wider", width=24), lora())
    track("first")
    new.save_pretrained("new")
    track("second", inputs={asked: "first"})
    assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(asked)), logits(new))
