"""Scenarios for a bare DeepSpeed engine on two ranks."""

import copy
import functools
import sys
from pathlib import Path

import cpu_sharding
import deepspeed
import pytest
import torch
import torch.distributed as dist
from sharded_support import RANK, assert_same, no_gathering, run_all, warnings
from torch import nn

import tensorkeep
from tensorkeep import Checkpointer, Mismatch, Store, Unsupported

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2, "hysteresis": 2}},
}


class Network(nn.Module):
    """It has tied and frozen weights, a buffer that changes, a scalar, and sizes that two ranks do not divide."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(37, 33), nn.Linear(33, 37)
        self.head.weight = self.embed.weight
        self.frozen, self.conv = nn.Linear(33, 33).requires_grad_(False), nn.Conv1d(5, 5, 3, padding=1)
        self.scale, self.dropout = nn.Parameter(torch.rand(())), nn.Dropout(0.2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.dropout(self.conv(self.frozen(self.embed(tokens)))) * self.scale / self.calls.item()
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), tokens.flatten())


def engine_of(stage, precision="fp32", seed=0, model=None, zero=(), given=None, **settings):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        # At stage 0, DeepSpeed cannot clip the gradient of a scalar.
        "gradient_clipping": 1.0 if stage else 0.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "sub_group_size": 500,
            "stage3_param_persistence_threshold": 50,
            **dict(zero),
        },
        **copy.deepcopy(PRECISIONS[precision]),
    }
    config = {key: value for key, value in (config | settings).items() if value is not None}
    model = Network(seed) if model is None else model
    trained = [one for one in model.parameters() if one.requires_grad]
    engine, *_ = deepspeed.initialize(model=model, config=config, **{"model_parameters": trained} | (given or {}))
    if stage and dist.get_world_size() > 1:
        assert cpu_sharding.assert_sharded(engine) == f"zero{stage}"
    torch.manual_seed(100 * seed + RANK)
    return engine


def train(engine, batches):
    for _ in range(batches):
        tokens = torch.randint(37, (2, 5))
        is_plain = isinstance(engine.module, Network)
        loss = engine(tokens) if is_plain else engine(input_ids=tokens, labels=tokens).loss
        # The loss scale falls at the second of these, which comes after the save.
        overflows = engine.fp16_enabled() and engine.global_steps in (4, 5)
        engine.backward(loss * 1e9 if overflows else loss)
        engine.step()


def weights(engine):
    """Gathered by DeepSpeed."""
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return {name: one.clone() for name, one in engine.module.state_dict().items()}


def outcome(engine):
    counters = [engine.global_steps, engine.global_samples, engine.micro_steps, engine.skipped_steps]
    counters += [engine.optimizer.state_dict().get("cur_scale") or getattr(engine.optimizer, "cur_scale", 1)]
    moments = [dict(one) for one in engine.basic_optimizer.state.values()]
    masters = [one.detach() for one in engine.basic_optimizer.state]
    return copy.deepcopy([weights(engine), counters, engine.get_lr(), moments, masters])


def save(run, engine, step=1):
    with no_gathering(), Checkpointer("store", run, state={"model": engine}) as ckpt:
        ckpt.save(step)


def restore(run, engine, **options):
    with Checkpointer("store", run, state={"model": engine}) as ckpt:
        return ckpt.restore(**options)


def resumes_exactly(run, make, batches=10):
    engine = make(seed=0)
    with warnings() as logged, Checkpointer("store", run, state={"model": engine}) as ckpt:
        train(engine, batches)
        with no_gathering():
            ckpt.save(1).result()
        train(engine, 8)
        expected = outcome(engine)
        assert engine.global_steps > engine.skipped_steps + 2
        # Going back, in an engine that has trained on.
        if batches % 2 == 0:
            ckpt.restore()
            train(engine, 8)
            assert_same(outcome(engine), expected)
        resumed = make(seed=1)
        assert restore(run, resumed).step == 1
        train(resumed, 8)
        assert_same(outcome(resumed), expected)
    assert not logged, logged
    # Gathering would have changed what the first engine keeps whole.
    train(again := make(seed=0), batches)
    assert_same(dict(Store("store").load(run)["model"]), weights(again))
    return resumed


def every_stage_and_precision_resumes_exactly():
    for stage in range(4):
        for precision in ("fp32", "bf16"):
            resumes_exactly(f"{stage}-{precision}", functools.partial(engine_of, stage, precision))
    summed_in_fp32 = functools.partial(engine_of, 1, "bf16", data_types={"grad_accum_dtype": "fp32"})
    assert type(resumes_exactly("bf16-optimizer", summed_in_fp32).optimizer).__name__ == "BF16_Optimizer"


def the_loss_scale_resumes():
    with pytest.MonkeyPatch.context() as patch:
        # DeepSpeed asks for fast fp16 instructions, and torch does without.
        patch.setattr(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda _: True)
        for stage in range(4):
            assert resumes_exactly(f"{stage}-fp16", functools.partial(engine_of, stage, "fp16")).skipped_steps == 2


def rarer_settings_resume():
    autocast = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    for stage in (0, 2, 3):
        zero = {"stage3_param_persistence_threshold": 0}
        resumes_exactly(f"autocast{stage}", functools.partial(engine_of, stage, zero=zero, **autocast))
    with warnings() as logged:
        save("persistent", engine_of(3, **autocast))
    assert "set stage3_param_persistence_threshold to 0" in logged[0]
    # Its momentum has another dtype than the master weights.
    muon = {"optimizer": {"type": "Muon", "params": {"torch_adam": True}}, "zero": {"reduce_scatter": False}}
    with torch._dynamo.config.patch(disable=True):
        resumes_exactly("muon", functools.partial(engine_of, 2, "bf16", **muon))

    def partitioned_from_the_start(seed):
        with deepspeed.zero.Init(config_dict_or_path={"train_batch_size": 2, "zero_optimization": {"stage": 3}}):
            model = Network(seed)
        return engine_of(3, seed=seed, model=model)

    resumes_exactly("init", partitioned_from_the_start, batches=0)
    resumes_exactly("hpz", functools.partial(engine_of, 3, "bf16", zero={"zero_hpz_partition_size": 2}))


def compiled_optimizers_resume():
    """DeepSpeed compiles these first, which takes minutes."""
    adam, offload = {"type": "AdamW", "params": {"lr": 0.01}}, {"device": "cpu", "pin_memory": False}
    offloads = [(2, offload), (3, offload), (3, offload | {"ratio": 0.5})]
    for number, (stage, where) in enumerate([(0, None), (2, None), (3, None), *offloads]):
        make = functools.partial(engine_of, stage, "bf16", zero={"offload_optimizer": where}, optimizer=adam)
        resumed = resumes_exactly(f"compiled{number}", make, batches=30)
        assert type(resumed.basic_optimizer).__name__ == ("DeepSpeedCPUAdam" if where else "FusedAdam")


def offload_resumes_exactly():
    for stage, what in [(2, ["offload_optimizer"]), (3, ["offload_optimizer", "offload_param"])]:
        zero = {name: {"device": "cpu", "pin_memory": False} for name in what}
        resumes_exactly(f"offload{stage}", functools.partial(engine_of, stage, "bf16", zero=zero))


def the_scripts_own_optimizer_and_scheduler_resume():
    def make(stage, seed):
        model = Network(seed)
        optimizer = torch.optim.AdamW([{"params": [model.embed.weight]}, {"params": model.conv.parameters()}], 0.01)
        model.scale.requires_grad = model.head.bias.requires_grad = False
        given = {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n)}
        return engine_of(stage, seed=seed, model=model, given=given, optimizer=None, scheduler=None)

    for stage in (0, 2, 3):
        resumes_exactly(f"own{stage}", functools.partial(make, stage))


def a_save_amid_accumulation_is_exact_or_warns():
    resumes_exactly("amid0", functools.partial(engine_of, 0), batches=5)
    train(engine := engine_of(2), 3)
    with warnings() as logged:
        save("amid2", engine)
    assert "in the middle of DeepSpeed's gradient accumulation" in logged[0]
    with pytest.raises(Unsupported, match="holds gradients"):
        restore("amid2", engine)


def weights_alone_go_into_any_engine():
    train(source := engine_of(3), 8)
    save("source", source)
    expected = weights(source)
    for stage, precision in [(0, "bf16"), (1, "fp32"), (2, "bf16"), (3, "bf16")]:
        plain = Network(2)
        plain.load_state_dict(expected)
        reference, started, lenient = (engine_of(stage, precision, 1, model) for model in (plain, None, None))
        before = weights(lenient)
        with pytest.raises(Mismatch, match=r"model/optimizer: saved with (ZeRO stage 3|precision fp32), here"):
            restore("source", lenient)
        assert_same(weights(lenient), before)
        assert restore("source", lenient, strict=False).missing == ["model/optimizer"]
        restore(f"started{stage}", started, start_from="source")
        # A step would bring back master weights that were left as they were.
        for engine in (reference, started, lenient):
            torch.manual_seed(RANK)
            train(engine, 6)
        assert_same(outcome(started), outcome(reference))
        assert_same(outcome(lenient), outcome(reference))
    restore("source", plain := Network(3))
    assert_same(dict(plain.state_dict()), expected)
    inference = engine_of(3, seed=4, optimizer=None, scheduler=None, given={"model_parameters": None})
    assert inference.basic_optimizer is None
    restore("source", inference)
    assert_same(weights(inference), expected)


def other_trained_parameters_are_a_mismatch():
    save("frozen", engine_of(2))
    model = Network(0)
    model.conv.bias.requires_grad = False
    with pytest.raises(Mismatch, match=r"saved with parameters conv\.bias \(5,\) in group 0"):
        restore("frozen", engine_of(2, model=model))


def parts_and_untried_engines_are_refused():
    engine = engine_of(3)
    for part in (engine.module, engine.optimizer, nn.Sequential(engine)):
        with pytest.raises(Unsupported, match="register only the DeepSpeed engine"):
            Checkpointer("store", "parts", state={"part": part})
    engine = engine_of(2)
    state = {"model": engine, "optimizer": engine.basic_optimizer}
    with pytest.raises(Unsupported, match="DeepSpeed has wrapped"), Checkpointer("store", "parts", state=state) as ckpt:
        ckpt.save(1)
    with pytest.raises(Unsupported, match="over 2 ranks, of which 1"):
        Checkpointer("store", f"alone{RANK}", state={"model": engine}, group=False)
    with pytest.raises(Unsupported, match="with elastic_checkpoint"):
        save("elastic", engine_of(2, zero={"elastic_checkpoint": True}))
    layers = deepspeed.pipe.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], num_stages=2)
    with pytest.raises(Unsupported, match="with pipeline parallelism"):
        save("pipeline", engine_of(0, model=layers))


def hugging_face_models_are_saved_for_export():
    import peft
    import transformers

    sizes = {"hidden_size": 12, "intermediate_size": 13, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=37, tie_word_embeddings=True, **sizes)

    def make(adapted, seed):
        torch.manual_seed(seed)
        model = transformers.LlamaForCausalLM(config)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM")) if adapted else model
        return engine_of(3, "bf16", seed, model)

    for run, adapted in [("llama", False), ("lora", True)]:
        resumes_exactly(run, functools.partial(make, adapted), batches=8)
    if not RANK:
        Store("store").export("lora", "exported")
    dist.barrier()
    restore("from adapter", engine := make(True, seed=2), start_from="./exported")
    saved, found = Store("store").load("lora")["model"], weights(engine)
    names = [name for name in saved if "lora_" in name]
    assert_same([found[name] for name in names], [saved[name] for name in names])


def the_code_in_the_docs_runs():
    """`test_docs` runs without DeepSpeed, so it leaves this block out."""
    page = (Path(__file__).parents[2] / "docs/reference/ranks.md").read_text()
    code = page.partition("```py\n")[2].partition("```")[0].replace("/shared/", "").replace("100_001", "4")
    batches = tensorkeep.Batches(torch.utils.data.DataLoader(torch.randint(37, (8, 5)), batch_size=2))
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    config |= {"zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}, "gradient_accumulation_steps": 2}
    exec(code, globals() | {"model": Network(0), "config": config, "batches": batches})
    engine, *_ = deepspeed.initialize(model=(model := Network(1)), model_parameters=model.parameters(), config=config)
    assert restore("gpt2", engine).step == engine.global_steps == 3


def another_number_of_ranks():
    """One rank runs this, on the store that two have left."""
    for stage in (1, 2, 3):
        engine = engine_of(stage, "bf16", seed=1)
        with pytest.raises(Mismatch, match=r"only on as many ranks as saved it \(2\)"):
            restore(f"{stage}-bf16", engine)
        restore(f"{stage}-bf16", engine, strict=False)
        assert_same(weights(engine), dict(Store("store").load(f"{stage}-bf16")["model"]))
    restore("0-bf16", engine := engine_of(0, "bf16", seed=1))
    assert engine.global_steps == 5 and engine.lr_scheduler.get_last_lr() == engine.get_lr()
    resumes_exactly("one rank", functools.partial(engine_of, 3, "bf16"))


if __name__ == "__main__":
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    run_all([globals()[name] for name in sys.argv[1:]])
