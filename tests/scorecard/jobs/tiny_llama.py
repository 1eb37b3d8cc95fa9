"""The model, data and settings of the jobs that use Hugging Face's Trainer."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments


def llama(vocabulary=1000):
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    return LlamaForCausalLM(config)


def rows(count, length=64):
    return [{"input_ids": row, "labels": row} for row in torch.randint(0, 1000, (count, length))]


def arguments(**settings):
    return TrainingArguments("output", report_to=[], use_cpu=True, disable_tqdm=True, **settings)
