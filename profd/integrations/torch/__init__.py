"""The PyTorch integration. Its public name is `profd.torch`, and docs/pytorch.md is its manual.

install.py lists its features, and is the place to start reading.

- Modules: layers.py and backward.py record them, names.py names them, and native/ has their C.
- The training loop: steps.py, graphs.py, data_loader.py and synchronize.py.
- What interrupts it: compilation.py, evaluation.py and checkpoints.py.
- Calls of whole models: model_calls.py and model.py, which feed evaluation.py and inputs.py.
- Communication: communication.py, completion.py, communication_call.py and rank.py.
- GPU time: gpu_time.py, on top of gpu_tracks.py and gpu_events.py.
- Kernels: kernel_capture.py and kernel_records.py. They share profiler.py with operators.py.
- Polled by periodic.py: memory.py and operators.py.
- Shared by these: feature.py, compiler.py and devices.py.
"""

from profd import client

__path__ += client.built_folders(__name__)
