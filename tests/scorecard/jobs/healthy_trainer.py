"""Nothing is planted. The Trainer takes 40 steps, and evaluates and saves after every tenth."""

from tiny_llama import arguments, llama, rows
from transformers import Trainer

settings = arguments(
    max_steps=40,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=4,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
)
Trainer(llama(), settings, train_dataset=rows(1024), eval_dataset=rows(128)).train()
