"""Times a load's steps without profd, with it, and under torch.profiler. `make bench` uses it too.

The arguments are the load's name, the number of runs, and the rounds in each. In a run, a process
is forked for each way, and in a round each of those takes a few steps, in a random order. So a
change in the machine's speed reaches them all. PROFD_SOCKET must name a daemon.
"""

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import random
import statistics
import sys
import time
from functools import partial

import torch
from torch import nn

from . import hand_back, workloads

LAYER_PERIODS = {"auto": "auto", "all layers": "1"}
WAYS = "plain", *LAYER_PERIODS, "torch.profiler"
WARM_UP = 15  # steps; the first ten always have layers
MODULE_CALLS = 2000  # in a step of the load `calls`


def _on_gpu(size):
    model, batch = workloads.make_model(size), workloads.make_batch(size)
    return partial(workloads.train_step, model, workloads.make_optimizer(model), batch)


def _gpt2():
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=1000)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1000, (2, 128))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def _calls():
    return partial(nn.Sequential(*(nn.Identity() for _ in range(MODULE_CALLS))), None)


# Each load's function that returns its step, and the steps that a process takes in a round.
LOADS = {
    "gpu_bound": (partial(_on_gpu, workloads.LARGE), 5),
    "launch_bound": (partial(_on_gpu, workloads.DEEP), 10),
    "gpt2": (_gpt2, 4),
    "calls": (_calls, 10),
}


def _clock():
    return workloads.synchronized_time() if torch.cuda.is_initialized() else time.monotonic()


def _take_turns(load, way, pipe):
    if way in LAYER_PERIODS:
        os.environ["PROFD_LAYER_PERIOD"] = LAYER_PERIODS[way]
        importlib.import_module("profd.torch").instrument()
    make_step, steps = LOADS[load]
    step = make_step()
    for _ in range(WARM_UP):
        step()
    pipe.send(_clock())
    while pipe.recv():
        with torch.profiler.profile() if way == "torch.profiler" else contextlib.nullcontext():
            began = _clock()
            for _ in range(steps):
                step()
            seconds = _clock() - began
        pipe.send(seconds / steps)


def _run(load, rounds):
    """Returns the seconds of a plain step, and the share of that which each other way adds."""
    forking, pipes, processes = multiprocessing.get_context("fork"), {}, []
    for way in WAYS:
        pipes[way], theirs = forking.Pipe()
        processes.append(forking.Process(target=_take_turns, args=(load, way, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes[way].recv()
    times = {way: [] for way in WAYS}
    for _ in range(rounds):
        for way in random.sample(WAYS, len(WAYS)):
            pipes[way].send(True)
            times[way].append(pipes[way].recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    plain = times.pop("plain")
    # Sums, since a median would leave out the few steps that have layers.
    return statistics.median(plain), {way: sum(own) / sum(plain) - 1 for way, own in times.items()}


def main(load, runs, rounds):
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # each optimizer would import it
    if load == "gpt2":
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")
    gc.freeze()  # or each child's first full collection would copy all the parent's pages
    steps, added = zip(*(_run(load, rounds) for _ in range(runs)), strict=True)
    percents = {way: [100 * each[way] for each in added] for way in WAYS[1:]}
    hand_back(
        step_ms=1000 * statistics.median(steps),
        added={way: statistics.fmean(each) for way, each in percents.items()},
        errors={way: statistics.stdev(each) / math.sqrt(runs) for way, each in percents.items()},
    )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
