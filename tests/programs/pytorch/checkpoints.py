"""Saves checkpoints in every way. It imports safetensors first, which is what imports torch."""

from safetensors.torch import save_file  # isort: skip

import io
import pickle

import torch
import torch.distributed.checkpoint as distributed
from safetensors import serialize_file

state = {"weight": torch.ones(2)}
torch.save(state, "by-name.pt")
with open("by-file.pt", "wb") as file:
    torch.save(obj=state, f=file)
torch.save(state, io.BytesIO())
pickle.dumps(state)
save_file(state, "model.safetensors")
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
distributed.save(state, storage_writer=distributed.FileSystemWriter("now", thread_count=2))
distributed.async_save(state, checkpoint_id="later").result()
for function in torch.save, save_file, serialize_file, distributed.save, distributed.async_save:
    assert pickle.loads(pickle.dumps(function)) is function
