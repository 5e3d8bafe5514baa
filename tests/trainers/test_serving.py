"""From a checkpoint to a loaded model: `from_pretrained`, pointer folders, exported folders, and their lineage."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import trainer_support as support
from test_transformers import hf, make_model, make_trainer, train  # noqa: F401

import tensorkeep
from tensorkeep.integrations.transformers import attach, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def auto(hf):  # noqa: F811
    return hf.AutoModelForCausalLM


@pytest.fixture
def library(hf):  # noqa: F811
    return hf


@pytest.fixture
def tokenizer(library):
    from tokenizers import Tokenizer, models

    words = {f"w{number}": number for number in range(16)} | {"x" * 70_000: 15}
    return library.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "w0")))


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([[1, 2, 3]])).logits


def with_lora(library, **settings):
    if not os.path.exists("base"):
        make_model(library).save_pretrained("base")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(library.AutoModelForCausalLM.from_pretrained("base"), config)


def lora_trainer(library, store, **options):
    stock = make_trainer(library, None, max_steps=4, hub_token="hf_secret")
    trainer = library.Trainer(with_lora(library), stock.args, train_dataset=stock.train_dataset)
    attach(trainer, store, "run", **options)
    return trainer


def weights_on_disk():
    return list(Path(os.environ["TENSORKEEP_CACHE"]).rglob("*model*.safetensors"))


@pytest.mark.parametrize("layout", ["one file", "shards", "pickle", "no dtype"])
def test_a_stored_folder_loads_as_the_stock_call_does(library, auto, store, tokenizer, layout, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE", "cache")
    model = make_model(library).to(torch.bfloat16)
    model.save_pretrained("saved", max_shard_size=600 if layout == "shards" else "1GB")
    tokenizer.save_pretrained("saved")
    if layout == "pickle":
        os.remove("saved/model.safetensors")
        torch.save(model.state_dict(), "saved/pytorch_model.bin")
    if layout == "no dtype":
        Path("saved/config.json").write_text(
            json.dumps(json.loads(Path("saved/config.json").read_text()) | {"dtype": None})
        )
    store.alias(store.register(store.import_path("saved", "run")[0], "chat"), "prod")
    for cls, options in (auto, {"dtype": "auto"}), (library.GPT2LMHeadModel, {"dtype": torch.float32}):
        ours, stock = from_pretrained(cls, "chat:prod", store=store, **options), cls.from_pretrained("saved", **options)
        assert ours.dtype == stock.dtype and torch.equal(logits(ours), logits(stock))
        assert ours.lm_head.weight is ours.transformer.wte.weight
    assert from_pretrained(library.AutoTokenizer, "chat:prod", store=store).get_vocab() == tokenizer.get_vocab()
    assert not weights_on_disk() and not list(Path("cache").rglob("*.bin"))


def test_what_cannot_be_loaded_is_named(library, auto, store):
    store.save({"w": torch.ones(2)}, "plain")
    with pytest.raises(tensorkeep.Unsupported, match="no Hugging Face model"):
        from_pretrained(auto, "plain", store=store)
    with pytest.raises(tensorkeep.Unsupported, match=r"store\.path"):
        from_pretrained(torch.nn.Linear, "plain", store=store)
    train(library, store, max_steps=2)
    with pytest.raises(tensorkeep.NotFound, match="no tokenizer"):
        from_pretrained(library.AutoTokenizer, "run", store=store)


def test_stock_loaders_read_a_checkpoint_folder_even_while_it_is_saved(library, auto, store, tokenizer):
    class Load(library.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            loaded = auto.from_pretrained(f"out/checkpoint-{state.global_step}")
            seen.append(support.same(loaded.state_dict(), model.state_dict()))

    trainer, seen = make_trainer(library, store, max_steps=4), []
    trainer.processing_class, trainer.data_collator = tokenizer, library.default_data_collator
    trainer.add_callback(Load())
    trainer.train()
    assert seen == [True, True]
    generator = library.pipeline("text-generation", "out/checkpoint-4", device="cpu")
    assert torch.equal(logits(generator.model), logits(trainer.model))
    # Another process follows the note.
    note = Path("out/checkpoint-4/WHERE_ARE_THE_WEIGHTS.txt").read_text()
    subprocess.run([sys.executable, "-m", *shlex.split(note.splitlines()[2])], check=True)
    assert torch.equal(logits(auto.from_pretrained("DIRECTORY")), logits(trainer.model))
    # On a new machine, a resume writes the folders again.
    train(library, store, resume=True, max_steps=4, output_dir="new")
    assert torch.equal(logits(auto.from_pretrained("new/checkpoint-4")), logits(trainer.model))


def test_an_adapter_loads_in_every_way(library, auto, store):
    trainer, folder = lora_trainer(library, store), "out/checkpoint-4"
    trainer.train()
    for loaded in (
        peft.PeftModel.from_pretrained(auto.from_pretrained("base"), folder),
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        auto.from_pretrained(folder),
        from_pretrained(peft.PeftModel, "run", store=store, model=auto.from_pretrained("base")),
        from_pretrained(peft.AutoPeftModelForCausalLM, "run", store=store),
        from_pretrained(auto, "run", store=store),
    ):
        assert torch.equal(logits(loaded), logits(trainer.model))


def test_a_trainer_records_its_base_and_its_arguments_without_secrets(library, store, caplog):
    lora_trainer(library, store, config={"dataset": "chat", "seed": "mine"}).train()
    resumed = lora_trainer(library, store)
    resumed.args.max_steps = 6
    resumed.train(resume_from_checkpoint=True)
    [base] = store.run("run").inputs
    assert base.path == os.path.abspath("base") and all(base.id in one.parents for one in store.checkpoints())
    config = store.get("run@4").config
    assert (config["learning_rate"], config["dataset"], config["seed"]) == (0.01, "chat", "mine")
    assert store.run("run").config["max_steps"] == 6 and store.run("run").config["dataset"] == "chat"
    assert "hf_secret" not in json.dumps(config) and "tensorkeep" not in {record.name for record in caplog.records}
    assert b"hf_secret" not in (store.export("run", "whole") / "training_args.bin").read_bytes()
    assert resumed.args.hub_token == "hf_secret"
    command = [sys.executable, "-m", "tensorkeep", "--store", store.location, "--json", "diff", "run@4", "run@6"]
    diff = json.loads(subprocess.check_output(command))
    assert {"path": "max_steps", "before": "4", "after": "6"} in diff["config"]
    assert not [one for one in diff["values"] if one["path"].startswith(("tensorkeep/", "files/rng"))]


def test_a_model_from_a_config_has_no_base(library, auto, store):
    make_model(library).save_pretrained("base")
    trainer = make_trainer(library, store, max_steps=2)
    trainer.model.config.name_or_path = trainer.model.name_or_path = "base"
    trainer.train()
    assert store.get("run").parents == []


@pytest.mark.parametrize("how", ["export", "path", "folder", "ref"])
def test_a_merge_leads_back_to_its_training_run_and_base(library, store, how):
    lora_trainer(library, store).train()
    trained, load = store.get("run"), peft.AutoPeftModelForCausalLM.from_pretrained
    if how == "export":
        store.export("run", "exported").rename("moved")
    source = {"export": "moved", "folder": "out/checkpoint-4"}.get(how) or (how == "path" and store.path("run"))
    with tensorkeep.track("merge", store=store):
        model = load(source) if source else from_pretrained(peft.AutoPeftModelForCausalLM, "run", store=store)
        model.merge_and_unload().save_pretrained("merged")
    assert set(store.get("merge").parents) == {trained.id, *trained.parents}


@pytest.mark.parametrize("kind", ["plain", "compiled", "renamed", "lora", "resized"])
def test_a_checkpointers_model_exports_as_a_folder(library, auto, store, tokenizer, kind):
    model = with_lora(library) if kind in ("lora", "resized") else make_model(library)
    if kind == "resized":
        model.resize_token_embeddings(20)
    if kind == "renamed":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = library.MixtralForCausalLM(library.MixtralConfig(vocab_size=16, num_key_value_heads=1, **sizes))
    optimizer = torch.optim.Adam(model.parameters())
    state = {
        "model": torch.compile(model) if kind == "compiled" else model,
        "optimizer": optimizer,
        "tokenizer": tokenizer,
    }
    with tensorkeep.Checkpointer(store, "run", state=state) as ckpt:
        ckpt.save(1).result()
        assert ckpt.restore().step == 1
    base = auto.from_pretrained("base") if kind in ("lora", "resized") else None
    if kind == "resized":
        base.resize_token_embeddings(20)
    folder = store.export("run", "folder")
    loaded = peft.PeftModel.from_pretrained(base, folder) if base else auto.from_pretrained(folder)
    assert torch.equal(logits(loaded), logits(model))
    assert json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["w3"] == 3
    if kind != "resized":
        assert torch.equal(logits(from_pretrained(auto, "run", store=store)), logits(model))
    if kind == "plain":
        model.save_pretrained("stock")
        assert store.load(folder).keys() == store.load(Path("stock")).keys()
        assert (folder / "config.json").read_text() == Path("stock/config.json").read_text()


@pytest.mark.ecosystem
def test_a_vision_language_model_exports_with_the_stock_names(library, store):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, text = library.CLIPVisionConfig(image_size=4, patch_size=2, **sizes), library.LlamaConfig(**sizes)
    model = library.LlavaForConditionalGeneration(library.LlavaConfig(vision_config=vision, text_config=text))
    tensorkeep.Checkpointer(store, "run", state={"model": model}).save(1).result()
    model.save_pretrained("stock")
    assert support.same(store.load(store.export("run", "folder")), store.load(Path("stock")))
    assert support.same(from_pretrained(type(model), "run", store=store).state_dict(), model.state_dict())


def test_one_of_several_models_is_chosen_by_its_key(library, auto, store):
    state = {"policy": make_model(library), "reference": make_model(library)}
    state["policy"].lm_head.weight.data += 1
    tensorkeep.Checkpointer(store, "run", state=state).save(1).result()
    with pytest.raises(ValueError, match="several models"):
        store.export("run", "folder")
    for key, model in state.items():
        assert torch.equal(logits(auto.from_pretrained(store.path("run", key=key))), logits(model))
        assert torch.equal(logits(from_pretrained(auto, "run", store=store, key=key)), logits(model))


@pytest.mark.ecosystem
def test_a_sharded_model_exports_as_a_folder(library, auto, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def work(_):
        model, mesh = make_model(library), init_device_mesh("cpu", (2,))
        for part in (*model.transformer.h, model):
            fully_shard(part, mesh=mesh)
        assert model.lm_head.weight.to_local().shape[0] == 8
        with tensorkeep.Checkpointer(store, "run", state={"model": model}) as ckpt:
            ckpt.save(1)

    assert support.on_two_ranks(work) == [0, 0]
    loaded = auto.from_pretrained(store.path("run"))
    assert loaded.config.architectures == ["GPT2LMHeadModel"] and torch.equal(
        logits(loaded), logits(make_model(library))
    )


def test_weights_only_leaves_out_a_trainers_state(library, store):
    train(library, store, max_steps=2)
    assert set(os.listdir(store.path("run"))) == {"config.json", "generation_config.json", "model.safetensors"}
    assert {"optimizer.pt", "scheduler.pt", "rng_state.pth"} < set(os.listdir(store.path("run", weights_only=False)))


def test_lightning_records_its_hyperparameters(store):
    import lightning.pytorch as pl

    from tensorkeep.integrations.lightning import CheckpointIO

    class Module(pl.LightningModule):
        def __init__(self, rate, api_key):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    trainer = pl.Trainer(max_steps=1, logger=False, accelerator="cpu", plugins=[CheckpointIO(store, "run")])
    trainer.fit(Module(0.1, "abc"), torch.utils.data.DataLoader(torch.ones(1, 1)))
    assert store.get("run").config == {"rate": 0.1, "api_key": "***"}
    served = torch.load(store.path("run"))
    assert {"state_dict", "hyper_parameters"} <= served.keys() and "optimizer_states" not in served
    assert torch.equal(Module.load_from_checkpoint(store.path("run")).layer.weight, trainer.model.layer.weight)


def test_an_adapter_finds_its_base_in_the_store_once_the_folder_is_gone(library, store):
    make_model(library).save_pretrained("base")
    store.import_path("base", "base")
    trainer = lora_trainer(library, store)
    trainer.train()
    shutil.rmtree("base")
    loaded = from_pretrained(peft.AutoPeftModelForCausalLM, "run", store=store)
    assert torch.equal(logits(loaded), logits(trainer.model))


@pytest.mark.parametrize("method", ["bitsandbytes", "torchao"])
@pytest.mark.ecosystem
def test_a_quantized_folder_loads(library, auto, store, method):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    library.LlamaForCausalLM(library.LlamaConfig(vocab_size=64, **sizes)).save_pretrained("base")
    if method == "torchao":
        if library.__version__.startswith("4."):
            pytest.skip("Transformers 4 cannot write these tensors as safetensors")
        config = library.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    else:
        config = library.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    auto.from_pretrained("base", quantization_config=config, device_map="cpu").save_pretrained("small")
    store.import_path("small", "small")
    loaded = from_pretrained(auto, "small", store=store, device_map="cpu")
    assert torch.equal(logits(loaded), logits(auto.from_pretrained("small", device_map="cpu")))


def test_shards_saved_over_a_checkpoint_folder_are_read_instead(library, auto, store):
    make_trainer(library, store, max_steps=2).train()
    other = make_model(library)
    other.save_pretrained("out/checkpoint-2", max_shard_size=1000)
    assert torch.equal(logits(auto.from_pretrained("out/checkpoint-2")), logits(other))


def test_a_tokenizer_may_join_a_run_later_and_the_folder_follows_a_new_dtype(library, auto, store, tokenizer):
    model = make_model(library)
    with tensorkeep.Checkpointer(store, "run", state={"model": model}) as ckpt:
        ckpt.save(1)
    with tensorkeep.Checkpointer(store, "run", state={"model": model, "tokenizer": tokenizer}) as ckpt:
        assert ckpt.restore().step == 1
        ckpt.save(2).result()
        model.bfloat16()
        ckpt.save(3)
    assert from_pretrained(auto, "run", store=store, dtype="auto").dtype == torch.bfloat16
