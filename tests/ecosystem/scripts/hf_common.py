"""Tiny models and data for the scripts that use Transformers."""

import common
import tokenizers
import transformers

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ARGUMENTS = {
    "num_train_epochs": common.EPOCHS,
    "per_device_train_batch_size": common.BATCH,
    "learning_rate": 0.01,
    "warmup_steps": 4,
    "logging_steps": 2,
    "save_steps": common.SAVE_STEPS,
    "save_total_limit": 2,
    "report_to": "none",
    "disable_tqdm": True,
}


class Progress(transformers.TrainerCallback):
    def __init__(self, earlier_steps=0):
        self.earlier_steps = earlier_steps

    def on_step_end(self, args, state, control, **_):
        common.say("step", self.earlier_steps + state.global_step)


def llama():
    transformers.set_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(attention_dropout=0.1, **SIZES))


def rows(count=common.ROWS):
    return [{"input_ids": row, "labels": row} for row in common.tokens(count)]


def sentences(count=common.ROWS):
    return [" ".join(f"w{number}" for number in row) for row in common.tokens(count).tolist()]


def tokenizer():
    vocabulary = {"<pad>": 0, "<eos>": 1} | {f"w{number}": number for number in range(2, 32)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
