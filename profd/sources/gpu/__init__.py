"""GPU counters, from NVML.

Only the poller, a child process, loads NVML: poller.py, device.py, probes.py and pids.py run there.
monitor.py is the daemon's side, and report.py defines the messages between the two.
device_files.py tells the service's installer which groups may open the driver's files.

To add a counter, give it a unit in report.UNITS and a probe in probes.probes_for.
"""
