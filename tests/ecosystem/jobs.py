"""Real libraries, each doing a small job. Usage: jobs.py JOB RUN [STEP TO BE KILLED IN]

A job prints a digest of its weights. A restart takes another seed, so whatever is not restored shows.
"""

import hashlib
import os
import signal
import sys

import numpy as np

import tensorkeep

JOB, RUN, *REST = sys.argv[1:]
KILLED_IN = int(REST[0]) if REST else None
SEED = int(os.path.exists(f"{RUN}.started"))
STEPS, WORDS = 10, [f"w{number}" for number in range(30)]


def reach(step):
    if step == KILLED_IN:
        os.kill(os.getpid(), signal.SIGKILL)


def loop(state, one_step):
    with tensorkeep.Checkpointer("store", RUN, state=state, every=2, background=False) as ckpt:
        ckpt.restore()
        print("from", ckpt.step)
        for step in range(ckpt.step + 1, STEPS + 1):
            one_step()
            reach(step)
            ckpt.tick(step)


def sentences(count):
    return [" ".join(np.random.default_rng(row).choice(WORDS, 6)) for row in range(count)]


def tokenizer():
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


TRAINER = {"max_steps": STEPS, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
TRAINER |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}


def train(trainer):
    import transformers

    from tensorkeep.integrations.transformers import attach

    class Progress(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            print("from", state.global_step)

        def on_step_end(self, args, state, control, **_):
            reach(state.global_step)

    trainer.add_callback(Progress())
    attach(trainer, "store", RUN, background=False)
    trainer.train(resume_from_checkpoint=True)
    return trainer.model.state_dict().values()


def llama(**options):
    import torch
    import transformers

    if not os.path.exists("base"):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained("base")
    torch.manual_seed(SEED)
    return transformers.AutoModelForCausalLM.from_pretrained("base", **options)


def trl_lora(optim="adamw_torch", **options):
    import datasets
    import peft
    import trl

    lora = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    rows = datasets.Dataset.from_dict({"text": sentences(24)})
    arguments = trl.SFTConfig(RUN, bf16=False, optim=optim, **TRAINER)
    return train(
        trl.SFTTrainer(llama(**options), arguments, train_dataset=rows, processing_class=tokenizer(), peft_config=lora)
    )


def four_bits():
    import transformers

    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def trl_qlora():
    return trl_lora(quantization_config=four_bits(), device_map="cpu")


def qlora_loop():
    import peft
    import torch

    model = peft.prepare_model_for_kbit_training(llama(quantization_config=four_bits(), device_map="cpu"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj"])).train()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 0.01)

    def one_step():
        tokens = torch.randint(32, (2, 6))
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    loop({"model": model, "optimizer": optimizer}, one_step)
    return model.state_dict().values()


def torchao_optimizer():
    import torch
    import transformers

    os.environ["TORCHDYNAMO_DISABLE"], torch._dynamo.config.disable = "1", True
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(144).view(24, 6) % 31]
    arguments = transformers.TrainingArguments(RUN, optim="adamw_torch_8bit", **TRAINER)
    return train(transformers.Trainer(llama(), arguments, train_dataset=rows))


def sentence_transformers():
    import datasets
    import sentence_transformers as library
    import torch
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    if not os.path.exists("base"):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        transformers.BertModel(transformers.BertConfig(vocab_size=32, **sizes)).save_pretrained("base")
        tokenizer().save_pretrained("base")
    model = library.SentenceTransformer("base", device="cpu")
    pairs = datasets.Dataset.from_dict({"anchor": sentences(24), "positive": sentences(48)[24:]})
    arguments = library.SentenceTransformerTrainingArguments(RUN, **TRAINER)
    return train(library.SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)))


def timm_ema():
    import timm
    import timm.optim
    import timm.scheduler
    import timm.utils
    import torch

    torch.manual_seed(SEED), np.random.seed(SEED)
    model = timm.create_model("test_resnet", num_classes=4, drop_path_rate=0.1)
    ema, mixup = timm.utils.ModelEmaV3(model, 0.9), timm.data.Mixup(0.5, num_classes=4)
    optimizer = timm.optim.create_optimizer_v2(model, "lookahead_adamw", lr=0.01)
    scheduler, progress = timm.scheduler.CosineLRScheduler(optimizer, STEPS, warmup_t=3), {"steps": 0}

    def one_step():
        images, labels = mixup(torch.randn(4, 3, 32, 32), torch.randint(4, (4,)))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        progress["steps"] += 1
        scheduler.step(progress["steps"])
        ema.update(model, progress["steps"])

    loop({"model": model, "ema": ema, "optimizer": optimizer, "scheduler": scheduler, "progress": progress}, one_step)
    return [*model.state_dict().values(), *ema.state_dict().values()]


def diffusers():
    import diffusers
    import torch
    from diffusers.optimization import get_cosine_schedule_with_warmup
    from diffusers.training_utils import EMAModel

    torch.manual_seed(SEED)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks)
    ema, noising = EMAModel(model.parameters(), use_ema_warmup=True), diffusers.DDPMScheduler(50)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 3, STEPS)

    def one_step():
        noise, times = torch.randn(2, 3, 8, 8), torch.randint(50, (2,))
        optimizer.zero_grad()
        (
            model(noising.add_noise(torch.rand(2, 3, 8, 8), noise, times), times).sample - noise
        ).square().mean().backward()
        optimizer.step(), scheduler.step(), ema.step(model.parameters())

    loop({"model": model, "ema": ema, "optimizer": optimizer, "scheduler": scheduler}, one_step)
    return [*model.state_dict().values(), *ema.shadow_params]


def hydra_lightning():
    import hydra
    import lightning
    import torch
    import torchmetrics

    from tensorkeep.integrations.lightning import CheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self, cfg):
            super().__init__()
            self.save_hyperparameters(cfg)
            self.net, self.mean = hydra.utils.instantiate(self.hparams.net), torchmetrics.MeanMetric()

        def on_train_start(self):
            print("from", self.global_step)

        def training_step(self, x, _):
            reach(self.global_step + 1)
            self.mean(loss := torch.nn.functional.dropout(self.net(x)).square().mean())
            self.log("loss", self.mean)
            return loss

        def configure_optimizers(self):
            return hydra.utils.instantiate(self.hparams.optimizer, self.parameters())

    os.makedirs("conf", exist_ok=True)
    with open("conf/train.yaml", "w") as file:
        file.write("width: 4\nlogging: {note: '???'}\noptimizer: {_target_: torch.optim.Adam, lr: 0.01}\n")
        file.write("net: {_target_: torch.nn.Linear, in_features: '${width}', out_features: 2}\n")
    with hydra.initialize_config_dir(os.path.abspath("conf"), version_base=None):
        cfg = hydra.compose("train", ["optimizer.lr=0.02"])
    loader = torch.utils.data.DataLoader(torch.arange(32.0).view(8, 4), 4, shuffle=True)
    lightning.seed_everything(SEED)
    module, saver = Module(cfg), lightning.pytorch.callbacks.ModelCheckpoint(RUN, save_last=True)
    plugins = [CheckpointIO("store", RUN, config=cfg, background=False)]
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    lightning.Trainer(max_steps=STEPS, callbacks=[saver], plugins=plugins, **quiet).fit(
        module, loader, ckpt_path="last"
    )
    return module.state_dict().values()


def streaming():
    import datasets
    import torch

    for shard in range(4):
        with open(f"{shard}.jsonl", "w") as file:
            file.writelines(f'{{"x": [{row}.0]}}\n' for row in range(8 * shard, 8 * shard + 8))
    rows = datasets.load_dataset("json", data_files="*.jsonl", split="train", streaming=True)
    torch.manual_seed(SEED)
    loader = torch.utils.data.DataLoader(rows.shuffle(seed=3, buffer_size=9).with_format("torch"), 4, num_workers=2)
    model, batches = torch.nn.Linear(1, 1), tensorkeep.Batches(loader)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def one_step():
        optimizer.zero_grad()
        model(next(batches)["x"].float()).square().mean().backward()
        optimizer.step()

    loop({"model": model, "optimizer": optimizer, "data": batches}, one_step)
    return model.state_dict().values()


def keras_on_torch(backend="torch"):
    os.environ |= {"KERAS_BACKEND": backend, "KERAS_HOME": "."}
    import keras

    keras.utils.set_random_seed(SEED)
    layers = [
        keras.layers.Dense(8),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.05, STEPS)), "mse")
    loop({"model": model}, lambda: model.train_on_batch(x := np.random.rand(6, 4).astype("f4"), x[:, :2]))
    return model.get_weights()


def keras_on_jax():
    return keras_on_torch("jax")


def flax_optax():
    import jax
    import optax
    from flax import nnx

    np.random.seed(SEED)
    rngs = nnx.Rngs(SEED)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    model = nnx.Sequential(*layers)
    transform = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(0.05, STEPS)))
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: ((model(x) - 1) ** 2).mean())(model))

    loop({"model": model, "optimizer": optimizer}, lambda: update(model, optimizer, np.random.rand(6, 4).astype("f4")))
    return jax.tree.leaves(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))


if __name__ == "__main__":
    open(f"{RUN}.started", "w").close()
    sys.stdout.reconfigure(line_buffering=True)
    arrays = [np.asarray(one.detach().double() if hasattr(one, "detach") else one) for one in globals()[JOB]()]
    assert all(np.isfinite(one).all() for one in arrays)
    print("weights", hashlib.sha256(b"".join(one.tobytes() for one in arrays)).hexdigest())
