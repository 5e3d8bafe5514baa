"""A `Trainer` with one more line. Kill it, and start it again: python transformers_trainer.py [DIRECTORY [STEPS]]"""

import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed

import tensorkeep
from tensorkeep.integrations import transformers

directory = Path(sys.argv[1] if len(sys.argv) > 1 else "transformers-example")
set_seed(0)
config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
counting = [list(range(start, start + 8)) for start in range(56)]
arguments = TrainingArguments(
    str(directory / "output"),
    max_steps=int(sys.argv[2]) if len(sys.argv) > 2 else 100,
    learning_rate=0.01,
    save_steps=5,
    save_total_limit=2,
    report_to="none",
)
dataset = [{"input_ids": numbers, "labels": numbers} for numbers in counting]
trainer = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=dataset)

store = tensorkeep.Store(directory / "store")
transformers.attach(trainer, store, "transformers")
trainer.train(resume_from_checkpoint=True)

with tempfile.TemporaryDirectory() as exported:
    model = AutoModelForCausalLM.from_pretrained(store.export("transformers@latest", exported))
    print(f"step {store.get('transformers').step} has {model.num_parameters()} parameters")
