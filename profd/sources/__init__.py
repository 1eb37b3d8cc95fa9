"""What the daemon measures by itself: the host, its GPUs, and the stacks of programs.

Each is a DataSource (data_source.py), which is all that the recorder knows of it.

host.py             the counters of the host, and through process/ those of each client
gpu/                GPU counters, from NVML
stack_samples.py    stack samples, from the sampler in stacks/

They share gauges.py, which holds counters' values, and the readers procfs.py and cgroups.py.
"""
