"""From step 300, a callback of the Trainer sorts every weight: steps take over twice as long."""

import torch
from tiny_llama import arguments, llama, rows
from transformers import Trainer, TrainerCallback


def weight_quantiles(model):
    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    return torch.quantile(weights, torch.tensor([0.01, 0.5, 0.99]))


class WatchWeights(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step >= 300:
            weight_quantiles(model)


settings = arguments(max_steps=430, per_device_train_batch_size=6, save_strategy="no")
Trainer(llama(), settings, train_dataset=rows(2600), callbacks=[WatchWeights()]).train()
