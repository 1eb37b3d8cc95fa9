"""A small transformer's training steps, for as long as stdin asks for them.

For each line, `plain` or `profiler`, it prints the seconds that one step took.
"""

import contextlib
import sys
import time

import torch
import transformers

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=1000)
model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1000, (2, 128))
optimizer = torch.optim.AdamW(model.parameters())

for line in sys.stdin:
    with torch.profiler.profile() if "profiler" in line else contextlib.nullcontext():
        began = time.perf_counter()
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        seconds = time.perf_counter() - began
    print(seconds, flush=True)
