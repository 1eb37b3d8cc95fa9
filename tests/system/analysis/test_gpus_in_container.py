"""GPU readings for ranges, where the daemon is in a container and the driver has other pids."""

import sys

import profd
from tests.support.host import BIN, Daemon, until
from tests.support.nvml import ALL, holding_device
from tests.support.traces import Trace
from tests.support.users import IN_CONTAINER, require_root

GIB = 2**30
FOUR_GPUS = "count", ALL, 4


def start_daemon_in_container(host, driver):
    flags = "--user", "--gpu-period=50ms", "--config", host.root / "empty.toml"
    container = host.spawn(*IN_CONTAINER, BIN / "profd", *flags, env=driver.environment)
    until(lambda: "listening" in container.stderr.readline() or container.poll() is not None)
    daemon = Daemon(host, container, host.socket, None)
    until(lambda: (gpus := daemon.status()["gpus"]) and gpus[3]["counters"])
    return daemon


def test_the_hosts_pids_are_taken_for_neither_strangers_nor_clients(host, driver):
    require_root()
    driver.play(FOUR_GPUS)
    daemon = start_daemon_in_container(host, driver)
    enter = "nsenter", f"--pid=/proc/{daemon.process.pid}/ns/pid_for_children"
    command = sys.executable, host.copy_program("analysis/declares_gpus")
    programs = {
        name: host.spawn(*enter, *holding_device(*command, name, gpu))
        for gpu, name in enumerate(["translated", "alone", "beside another", "collides"])
    }
    programs["cpu"] = host.spawn(*enter, *command, "cpu")
    pids = {name: int(program.reached()) for name, program in programs.items()}
    gpu_by_listed_pid = {
        pids["translated"]: 0,  # The driver gives the pid in the container.
        70001: 1,  # It gives the pid on the host.
        70002: 2,  # It gives two such pids, of which only one can be the client's.
        70003: 2,
        pids["cpu"]: 3,  # The pid on the host equals that of another client in the container.
    }
    rules = [(f"process:{pid}", gpu, 19.5 * GIB) for pid, gpu in gpu_by_listed_pid.items()]
    driver.play(FOUR_GPUS, ("draw", ALL, 100), *rules)

    def has_read_the_processes():
        names = {event["name"] for event in Trace(*daemon.dump()).events}
        return "gpu0_memory" in names and names & {"gpu3_memory", f"process_memory {pids['cpu']}"}

    until(has_read_the_processes, pause=0.2)
    assert [bool(gpu["unconnected"]) for gpu in daemon.status()["gpus"]] == [False] * 4
    until(host.partial_files, "a file that has the GPUs' counters")
    for program in programs.values():
        program.go_on()
    for program in programs.values():
        program.finish()
    daemon.dump()
    rows = profd.load(host.output_dir).stats()
    assert {row["name"]: (row["gpu_utilization"], row["gpu_note"]) for row in rows} == {
        "translated": (87, None),
        "alone": (87, None),
        "beside another": (87, "shared"),
        "collides": (87, None),
        "cpu": (None, None),
    }
