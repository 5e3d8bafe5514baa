"""Cross-validation: three trainers with the same arguments and the same output directory."""

from common import say, say_weights
from hf_common import ARGUMENTS, Progress, llama, rows
from transformers import Trainer, TrainingArguments

data, states, steps = rows(48), [], 0
say("training")
for fold in range(3):
    arguments = TrainingArguments("out", use_cpu=True, **ARGUMENTS)
    rest = [row for number, row in enumerate(data) if number % 3 != fold]
    trainer = Trainer(llama(), arguments, train_dataset=rest, callbacks=[Progress(steps)])
    trainer.train()
    steps += trainer.state.global_step
    states.append(trainer.model.state_dict())
say_weights(*states)
