"""What a GPU did, kernel by kernel, from a capture or from torch.profiler's own trace.

Few traces have kernels, and those are short, so they are read whole and not through summaries.
docs/kernels.md defines the figures.

    loading    finds the traces with kernels, and makes a Profile of each capture
    profile    one process's kernels, each tied to the range that launched it
    timeline   one GPU in a profile: when it was busy, and why it was idle
"""
