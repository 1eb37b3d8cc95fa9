"""To save memory, a callback of the Trainer calls `gc.collect()` after every fourth step.

Each full collection walks all that was imported, and together they are most of the training.
"""

import gc

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class FreeMemory(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step % 4 == 0:
            gc.collect()


config = GPT2Config(vocab_size=300, n_embd=48, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
settings = TrainingArguments(
    "output",
    max_steps=200,
    per_device_train_batch_size=4,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
texts = [{"input_ids": row, "labels": row} for row in torch.randint(300, (800, 32))]
Trainer(GPT2LMHeadModel(config), settings, train_dataset=texts, callbacks=[FreeMemory()]).train()
