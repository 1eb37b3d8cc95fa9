"""The messages from the poller process to the daemon: one line of JSON for each poll."""

import msgspec

# Every GPU counter, by its name in traces, and its unit. docs/counters.md lists them too.
UNITS = {
    "utilization": "%",
    "memory_utilization": "%",
    "memory_used": "bytes",
    "memory_total": "bytes",
    "power": "W",
    "power_limit": "W",
    "energy": "J",
    "temperature": "C",
    "memory_temperature": "C",
    "sm_clock": "MHz",
    "memory_clock": "MHz",
    "throttle_reasons": "mask",
    "pcie_rx": "bytes/s",
    "pcie_tx": "bytes/s",
    "nvlink_rx": "bytes/s",
    "nvlink_tx": "bytes/s",
    "ecc_corrected": "errors",
    "ecc_uncorrected": "errors",
    "sm_activity": "%",
    "sm_occupancy": "%",
    "tensor_activity": "%",
    "dram_activity": "%",
}

# The bits of the counter throttle_reasons.
THROTTLE_REASONS = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
    0x100: "display clocks",
    0x200: "board limit",
    0x400: "reliability",
}


class Identity(msgspec.Struct):
    """Which GPU this is."""

    index: int
    uuid: str
    name: str
    driver: str | None = None  # its version


class Reading(msgspec.Struct, omit_defaults=True):
    """One poll of one GPU. What has not changed since the last is left out."""

    uuid: str
    at: int  # monotonic ns
    values: dict[str, float] = {}
    gaps: dict[str, str] = {}  # counter -> why it has no value
    processes: dict[int, int | None] | None = None  # pid -> bytes, if known
    has_local_pids: bool = True  # with `processes`; if false, they may be the host's pids
    xids: list[int] = []  # the driver's error events
    failure: str | None = None  # why the GPU will not be polled again


class Report(msgspec.Struct, omit_defaults=True):
    """One line from the poller. An empty one shows that it is still alive."""

    gpus: list[Identity] | None = None  # only in the first report
    readings: list[Reading] = []
    problem: str | None = None  # with `gpus`, why one is left out; else why the poller is ending
