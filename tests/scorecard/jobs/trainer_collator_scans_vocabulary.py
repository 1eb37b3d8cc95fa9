"""The Trainer waits for its collator, which has no workers, for most of each step.

For every token, `is_word_start` searches a list of 12,000 pieces where a set was meant.
"""

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

CONTINUATIONS = [f"##{number}" for number in range(12_000)]


def is_word_start(piece):
    return piece not in CONTINUATIONS


def mask_words(examples):
    labels = torch.tensor([example["input_ids"] for example in examples])
    starts = torch.tensor([[is_word_start(f"w{t:05}") for t in row] for row in labels.tolist()])
    masked = starts & (torch.rand(labels.shape) < 0.15)
    return {"input_ids": labels.masked_fill(masked, 1), "labels": labels.masked_fill(~masked, -100)}


config = BertConfig(
    vocab_size=200, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
)
settings = TrainingArguments(
    "output",
    max_steps=60,
    per_device_train_batch_size=16,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
corpus = [{"input_ids": row} for row in torch.randint(2, 200, (1280, 48)).tolist()]
Trainer(BertForMaskedLM(config), settings, train_dataset=corpus, data_collator=mask_words).train()
