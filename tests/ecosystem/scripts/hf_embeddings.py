"""A sentence-transformers model, trained on pairs."""

from common import ROWS, say, say_weights
from datasets import Dataset
from hf_common import ARGUMENTS, SIZES, Progress, sentences, tokenizer
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, set_seed

set_seed(0)
BertModel(BertConfig(**SIZES)).save_pretrained("base")
tokenizer().save_pretrained("base")

model, texts = SentenceTransformer("base", device="cpu"), sentences(2 * ROWS)
trainer = SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments("out", use_cpu=True, **ARGUMENTS),
    train_dataset=Dataset.from_dict({"anchor": texts[:ROWS], "positive": texts[ROWS:]}),
    loss=MultipleNegativesRankingLoss(model),
    callbacks=[Progress()],
)
say("training")
trainer.train()
say_weights(model.state_dict())
