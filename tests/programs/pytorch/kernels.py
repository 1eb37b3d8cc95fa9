"""Trains on simulated GPUs until the file `stop` appears. The first argument picks how."""

import json
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import profd
from simulated_gpu import rank, run_named_function, work, world_size
from steering import wait


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, x, milliseconds):
        context.milliseconds = milliseconds
        work(milliseconds)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        work(2 * context.milliseconds)
        return gradient, None


class Block(nn.Module):
    def __init__(self, milliseconds):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.milliseconds = milliseconds

    def forward(self, x):
        x = self.linear(x).relu()
        return Work.apply(x, self.milliseconds) if self.milliseconds else x


class Trainer:
    """Each block takes the GPU its milliseconds going forward, and twice that going backward."""

    def __init__(self, x, milliseconds=(4, 5, 6, 7, 8, 9)):
        self.x = x
        self.model = nn.Sequential(*map(Block, milliseconds))
        if world_size > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, after_backward=None):
        self.optimizer.zero_grad()
        loss = self.model(self.x).sum()
        loss.backward()
        if after_backward:
            after_backward(loss)
        self.optimizer.step()

    def run(self, between=None, after_backward=None):
        for _ in range(5):
            self.step(after_backward)
        print("waiting", flush=True)  # for the test, but it goes on at once
        flags = dist.new_group(backend="gloo") if world_size > 1 else None
        while True:
            is_over = torch.tensor(int(Path("stop").exists()), device="cpu")
            if flags:
                dist.all_reduce(is_over, group=flags)
            if is_over:
                return
            self.step(after_backward)
            if between:
                between()


def is_being_captured():
    return torch._C._autograd._profiler_enabled()


def healthy(x):
    Trainer(x).run()


def counted(x):
    """Holds still before and after ten steps, so that the test can read the simulator's truth."""
    trainer = Trainer(x)
    for _ in range(2):
        for _ in range(10):
            trainer.step()
        torch.cuda.synchronize()
        wait()
    trainer.run()


def launch_bound(x):
    Trainer(x, [0] * 60).run()


def expensive_layer(x):
    Trainer(x, [1, 1, 30, 1, 1, 1]).run()


def reads_its_loss(x):
    def log(loss):
        loss.item()  # THE WAIT
        time.sleep(0.06)

    Trainer(x).run(after_backward=log)


def starved(x):
    class Slow(IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.25)
                yield 0

    batches = iter(DataLoader(Slow(), None, generator=torch.Generator("cuda")))
    Trainer(x).run(lambda: next(batches))


def replayed(x):
    trainer = Trainer(x)
    trainer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        trainer.step()
    trainer.step = lambda _: (graph.replay(), torch.cuda.synchronize())
    trainer.run()


def captures_a_graph_meanwhile(x):
    """Takes steps of its own within a graph's capture, just as the kernels' capture is to end."""

    def capture():
        if is_being_captured() and not Path("replayed").exists():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(5):
                    profd.step()
                    work(1)
            graph.replay()
            Path("replayed").touch()
        profd.step()

    Trainer(x).run(capture)


def own_profile(trainer):
    with torch.profiler.profile() as profile:
        trainer.step()
    spins = [each for each in profile.events() if "spin_kernel" in each.name]
    Path("own.json").write_text(json.dumps(len(spins)))
    profile.export_chrome_trace("torch.json")


def profiles_once(x):
    trainer = Trainer(x)
    trainer.step()
    torch.cuda.synchronize()
    own_profile(trainer)


def profiles_meanwhile(x):
    trainer = Trainer(x, [1] * 6)  # a full queue then drains within the 2 s that profd waits
    trainer.run(lambda: is_being_captured() and own_profile(trainer))


def profiles_on_another_thread(x):
    def profile():
        with torch.profiler.profile() as own:
            work(1)
        Path("own.json").write_text(str(sum("spin_kernel" in e.name for e in own.events())))

    def meanwhile():
        if is_being_captured() and not Path("own.json").exists():
            torch.cuda.synchronize()
            (thread := threading.Thread(target=profile)).start()
            thread.join()

    Trainer(x).run(meanwhile)


def profiles_all_along(x):
    with torch.profiler.profile():
        Trainer(x).run()


def ends_meanwhile(x):
    Trainer(x).run(lambda: is_being_captured() and Path("stop").touch())


def says_when_captured(x):
    def say():
        if is_being_captured():
            Path("capturing").touch()
        elif Path("capturing").exists():
            Path("released").touch()

    Trainer(x).run(say)


def updates_in_backward(x):
    trainer = Trainer(x)
    update, trainer.optimizer.step = trainer.optimizer.step, lambda: None
    trainer.model[0].linear.weight.register_post_accumulate_grad_hook(lambda _: update())
    trainer.run()


def profiler_breaks(x):
    torch._C._autograd._enable_profiler = lambda *_: 1 / 0
    Trainer(x).run()


if __name__ == "__main__":
    run_named_function(globals())
    print("done", rank)
