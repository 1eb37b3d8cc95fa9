"""The Trainer saves a large frozen model after every second small step: most of the job."""

import time

import torch
from tiny_llama import arguments, llama, rows
from transformers import Trainer, TrainerCallback


class Stopwatch(TrainerCallback):
    """Measures the right answer."""

    saving_s = 0

    def on_step_end(self, *_, **__):
        self.step_end = time.monotonic()

    def on_save(self, *_, **__):
        self.saving_s += time.monotonic() - self.step_end


model = llama()
model.register_buffer("retrieval_index", torch.ones(40_000_000))
settings = arguments(max_steps=200, per_device_train_batch_size=2, save_steps=2, save_total_limit=1)
Trainer(model, settings, train_dataset=rows(400), callbacks=[stopwatch := Stopwatch()]).train()
print("measured saving_s", stopwatch.saving_s)
