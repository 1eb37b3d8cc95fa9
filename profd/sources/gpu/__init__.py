"""GPU counters. Only the poller, a child process, touches NVML."""
