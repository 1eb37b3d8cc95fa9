"""Trains while `profctl start --kernels` captures some steps, and then profiles as many itself."""

import statistics
import subprocess
import sys

import torch

from . import hand_back, workloads

STEPS = 3
TIMED_STEPS = 100
PROFCTL = [sys.executable, "-m", "profd.cli.main"]


def launch_bound_step_s():
    """The median time of a small model's step, which shows what a launch costs."""
    model, batch = workloads.make_model(workloads.SMALL), workloads.make_batch(workloads.SMALL)
    optimizer, times = workloads.make_optimizer(model), []
    for _ in range(TIMED_STEPS):
        began = workloads.synchronized_time()
        workloads.train_step(model, optimizer, batch)
        times.append(workloads.synchronized_time() - began)
    return statistics.median(times)


def own_profile(step):
    """Returns how many kernels and copies torch.profiler finds in those steps, and their time."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEPS):
            step()
    on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return {"count": len(on_gpu), "ms": sum(e.time_range.elapsed_us() for e in on_gpu) / 1000}


def main():
    before_s = launch_bound_step_s()
    model, batch = workloads.make_model(workloads.LARGE), workloads.make_batch(workloads.LARGE)
    optimizer = workloads.make_optimizer(model)

    def step():
        workloads.train_step(model, optimizer, batch)

    for _ in range(3):
        step()
    words = [*PROFCTL, "start", "--steps", str(STEPS), "--kernels"]
    command = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    while command.poll() is None:
        step()
    paths, message = command.communicate()
    own = own_profile(step)
    hand_back(
        paths=paths.split(),
        message=message.splitlines(),
        own=own,
        slowdown=launch_bound_step_s() / before_s,
    )


if __name__ == "__main__":
    main()
