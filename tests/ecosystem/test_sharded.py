"""A bare DeepSpeed engine, and Accelerate with FSDP and DeepSpeed, on CPU ranks. One launch runs many scenarios."""

import os
import sysconfig

import pytest
import torch
from sharded_support import assert_passed, assert_same, launch

from tensorkeep import Store

pytestmark = pytest.mark.ecosystem

ENGINE_SCENARIOS = [
    "every_stage_and_precision_resumes_exactly",
    "the_loss_scale_resumes",
    "offload_resumes_exactly",
    "the_scripts_own_optimizer_and_scheduler_resume",
    "a_save_amid_accumulation_is_exact_or_warns",
    "weights_alone_go_into_any_engine",
    "other_trained_parameters_are_a_mismatch",
    "hugging_face_models_are_saved_for_export",
    "the_code_in_the_docs_runs",
    "parts_and_untried_engines_are_refused",
]

FSDP_RUNS = ["fsdp2", "fsdp2-bf16", "fsdp1", "fsdp1-original-bf16"]
ZERO_RUNS = ["zero1", "zero2-bf16", "zero2-dummy", "zero3-bf16", "zero3-dummy"]


def passes(script, ranks, directory, arguments, scenarios):
    output = launch(script, ranks, directory, *arguments)
    for scenario in scenarios:
        assert_passed(scenario, ranks, directory, output)


def test_a_deepspeed_engine(tmp_path, python):
    passes("deepspeed_ranks.py", 2, tmp_path, ENGINE_SCENARIOS, ENGINE_SCENARIOS)
    passes("deepspeed_ranks.py", 1, tmp_path, ["another_number_of_ranks"], ["another_number_of_ranks"])
    python(
        """
        import sys

        sys.modules["deepspeed"] = None
        import peft, safetensors.torch, tensorkeep, torch, transformers

        store = tensorkeep.Store("store")
        store.export("3-bf16", "weights.safetensors", key="model")
        exported, saved = safetensors.torch.load_file("weights.safetensors"), store.load("3-bf16")["model"]
        torch.testing.assert_close(exported, dict(saved), rtol=0, atol=0)

        store.export("llama", "base")
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        torch.testing.assert_close(model.state_dict(), store.load("llama")["model"], rtol=0, atol=0)
        store.export("lora", "adapter")
        loaded, saved = peft.PeftModel.from_pretrained(model, "adapter").state_dict(), store.load("lora")["model"]
        names = [name for name in saved if "lora_" in name]
        assert names and all(saved[name].any() and loaded[name].eq(saved[name]).all() for name in names)
        """
    )


def test_deepspeeds_rarer_settings(tmp_path):
    """In processes of their own, since the last leaves a group behind that later engines would use."""
    passes("deepspeed_ranks.py", 2, tmp_path, ["rarer_settings_resume"], ["rarer_settings_resume"])


@pytest.mark.skipif("TORCH_EXTENSIONS_DIR" not in os.environ, reason="set TORCH_EXTENSIONS_DIR to keep compiled ops")
@pytest.mark.timeout(1200)
def test_deepspeeds_compiled_optimizers(tmp_path, monkeypatch):
    # DeepSpeed looks for ninja on the path, and the environment may not be activated.
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    output = launch("deepspeed_ranks.py", 2, tmp_path, "compiled_optimizers_resume", timeout=1180)
    assert_passed("compiled_optimizers_resume", 2, tmp_path, output)


@pytest.mark.parametrize("runs", [FSDP_RUNS, ZERO_RUNS], ids=["fsdp", "deepspeed"])
def test_accelerate(tmp_path, runs):
    import transformers

    for ranks, scenario, chosen in [(2, "resumes_exactly", runs), (3, "on_another_number_of_ranks", runs[1::2])]:
        passes("accelerate_ranks.py", ranks, tmp_path, [scenario, *chosen], [f"{scenario}-{run}" for run in chosen])
    (tmp_path / "exports").mkdir()
    for run in runs:
        Store(tmp_path / "store").export(run, tmp_path / "exports" / run)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exports" / run)
        assert_same(dict(model.state_dict()), torch.load(tmp_path / f"{run}.pt")["weights"])
