"""torch.compile compiles the model 30 times, because its input's first dimension changes."""

import torch
from tiny import model, train_step

torch._dynamo.config.recompile_limit = 64
compiled = torch.compile(model, backend="aot_eager", dynamic=False)
for step in range(30):
    train_step(torch.randn(256 + step, 256), compiled)
