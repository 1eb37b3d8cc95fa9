"""The stack samplers: in eBPF, and by reading a process's memory from outside."""
