"""Samples the stacks of clients, without pausing or signalling them.

There are two backends. With eBPF, the kernel walks a thread's stack as it runs. With polling, the
daemon reads the process's memory from outside. Threads that wait use no CPU and so never trigger
eBPF: they are polled under either backend.

    sampler.py      the sampler's thread, and the interface for the rest of the daemon
    program.py      what the sampler needs to know about a client
    target.py       the sampling of one client, with either backend
    ledger.py       weighs one thread's samples, so that they add up to its wall time
    schedule.py     how often each client is sampled, within a CPU budget

    sampler.bpf.c   the eBPF program, whose constants and records are mirrored in bpf_layout.py
    ebpf.py         attaches it to clients, and decodes its records
    kernel.py       libbpf and perf events; ring_buffer.py reads the records

    inspector.py    reads a process from outside, for polling and for `profctl stacks`
    walker.py       walks Python's stacks, through memory.py and remote.c
    threads.py      thread states from /proc

    interpreter.py  CPython's offsets and line tables, for both backends
    native.py       names native functions, through elf.py
"""

from profd import client

__path__ += client.built_folders(__name__)
