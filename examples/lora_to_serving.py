"""From a LoRA fine-tune to a served model: python lora_to_serving.py DIRECTORY SHARED_STORE [BASE_MODEL]

The trainer is killed and resumes, while another process scores its checkpoints. The best one is merged, registered
and pushed to SHARED_STORE, such as s3://models/store. A process that has nothing else then loads it from there.
With no BASE_MODEL, such as distilbert/distilgpt2, the script makes a tiny one.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed

import tensorkeep
from tensorkeep.integrations.transformers import attach, from_pretrained

WORDS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
TEXTS = [" ".join((WORDS * 2)[start : start + 6]) for start in range(10)]


def make_base(directory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, PreTrainedTokenizerFast

    set_seed(0)
    config = GPT2Config(vocab_size=10, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="zero"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


def outputs_of(model, tokenizer):
    ids = tokenizer(TEXTS[0], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        return model.eval()(input_ids=ids, labels=ids)


def train(base, dies_at):
    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    lora = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS)["input_ids"]]
    settings = {"max_steps": 30, "save_steps": 5, "learning_rate": 0.003, "per_device_train_batch_size": 1}
    arguments = TrainingArguments("output", report_to="none", disable_tqdm=True, **settings)
    trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Kill()])
    # A checkpoint stays until the evaluator has scored it, and after that only if it is the best or the last.
    attach(trainer, "store", "sft", keep=tensorkeep.Keep(last=1, best=1, by="score", mode="min", unscored=10))
    trainer.train(resume_from_checkpoint=True)


def evaluate():
    store = tensorkeep.Store("store")
    for checkpoint in store.watch("sft", timeout="10m"):
        model = from_pretrained(AutoPeftModelForCausalLM, checkpoint, store=store)
        score = outputs_of(model, from_pretrained(AutoTokenizer, checkpoint, store=store)).loss.item()
        store.annotate(checkpoint, metrics={"score": score})
        print(f"step {checkpoint.step} scores {score:.4f}", flush=True)


def merge_and_publish(shared):
    store = tensorkeep.Store("store")
    adapter = store.export("sft@best", "adapter", weights_only=True, overwrite=True)
    with tensorkeep.track("merge", store=store):
        model = AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload()
        tokenizer = AutoTokenizer.from_pretrained(adapter)
        model.save_pretrained("merged")
        tokenizer.save_pretrained("merged")
    store.alias(store.register("merge/merged", "chat"), "prod")
    store.push("chat:prod", shared)
    return outputs_of(model, tokenizer).logits.tolist()


def serve(shared):
    with tempfile.TemporaryDirectory() as empty:
        os.chdir(empty)
        os.environ["TENSORKEEP_CACHE"] = empty
        model = from_pretrained(AutoModelForCausalLM, "chat:prod", store=shared)
        return outputs_of(model, from_pretrained(AutoTokenizer, "chat:prod", store=shared)).logits.tolist()


def main(directory, shared, base=None):
    shared = tensorkeep.Store(shared).location
    Path(directory).mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    # Nothing has been computed yet, so a fork is safe, and spares each process the imports.
    processes = multiprocessing.get_context("fork")

    def start(work, *arguments):
        process = processes.Process(target=work, args=arguments)
        process.start()
        return process

    def call(work, *arguments):
        with processes.Pool(1) as pool:
            return pool.apply(work, arguments)

    if base is None:
        call(make_base, base := os.path.abspath("base"))
    evaluator, killed = start(evaluate), start(train, base, 17)
    killed.join()
    print("the trainer was killed:", not tensorkeep.Store("store").run("sft").alive, flush=True)
    call(train, base, None)
    evaluator.join()
    print("the best is step", tensorkeep.Store("store").get("sft@best").step)
    expected = call(merge_and_publish, shared)
    print("the served logits are the same:", call(serve, shared) == expected, flush=True)
    subprocess.run([sys.executable, "-m", "tensorkeep", "--store", shared, "lineage", "chat:prod"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
