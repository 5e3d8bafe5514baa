"""Supervised fine-tuning of a LoRA adapter with TRL."""

from common import say, say_weights
from datasets import Dataset
from hf_common import ARGUMENTS, Progress, llama, sentences, tokenizer
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

trainer = SFTTrainer(
    llama(),
    SFTConfig("out", use_cpu=True, bf16=False, **ARGUMENTS),
    train_dataset=Dataset.from_dict({"text": sentences()}),
    processing_class=tokenizer(),
    peft_config=LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    callbacks=[Progress()],
)
say("training")
trainer.train()
trainer.save_model("final")
say_weights(trainer.model.state_dict())
