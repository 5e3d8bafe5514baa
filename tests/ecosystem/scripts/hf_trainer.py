"""The Trainer, with gradient accumulation, evaluation and the best model at the end. It also runs under torchrun."""

import os

from common import ROWS, SAVE_STEPS, say, say_weights
from hf_common import ARGUMENTS, Progress, llama, rows
from transformers import Trainer, TrainingArguments

data = rows(2 * ROWS * int(os.environ.get("WORLD_SIZE", 1)))
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=SAVE_STEPS,
    load_best_model_at_end=True,
    **ARGUMENTS,
)
trainer = Trainer(llama(), arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[Progress()])
say("training")
trainer.train()
# The best weights may be old ones, but the optimizer's moments show every step.
moments = {str(number): one["exp_avg"] for number, one in trainer.optimizer.state_dict()["state"].items()}
say_weights(trainer.model.state_dict(), moments)
