"""The reply to `status`. It never waits for the recorder, so it works while the disk hangs.

A `viewer` is the owner who asks, and sees only their own clients, losses and traces. An
administrator is None, and sees everyone's.
"""

import contextlib
import math
import os
import time
from pathlib import Path
from typing import Any

from profd import evidence
from profd.daemon.ingest.client import Client
from profd.daemon.peers import Owner
from profd.daemon.server.context import Context
from profd.events import Batch, Loss
from profd.sources.gpu.monitor import Gpu
from profd.text import count
from profd.trace.folder import StoredFile, span_of, start_of
from profd.trace.format import VERSION

_STALL_SECONDS = 10.0  # a call to the recorder that takes longer is reported as a stuck disk
_MAX_OPEN_RANGES = 20_000  # in one reply; the oldest of each client are kept
_MIN_OPEN_RANGES = 4  # shown for each client, however many clients there are
_ACTIVITY_COUNTERS = evidence.CPU, evidence.RSS  # those that `profctl top` shows


def status(context: Context, viewer: Owner | None, with_activity: bool) -> dict[str, Any]:
    config = context.settings.config
    clients = [
        client
        for client in context.registry.clients
        if viewer in (None, client.owner) and client.ended_at is None
    ]
    lost = context.recorder.total_losses(viewer)
    storage = context.recorder.storage
    return {
        "recording": context.recorder.recording,
        "version": VERSION,
        "takes_command_exit": True,  # an older daemon would count that request as a loss
        "pid": os.getpid(),
        "socket": str(config.socket),
        "admin": viewer is None,
        "admin_group": config.admin_group,
        "clients": _describe_clients(context, clients, with_activity),
        "gpus": [
            gpu.describe() | {"unconnected": _unconnected_processes(context, gpu, viewer)}
            for gpu in context.gpus.gpus.values()
            if gpu.is_present
        ],
        "watching": config.watch and config.continuous_dump,
        "findings": context.findings.describe(viewer),
        "problems": [*context.problems.values(), *_watcher_problems(context, viewer)],
        "gpu_problem": context.gpus.problem,
        "sampler": context.sampler.describe(),
        "lost": dict(lost),
        "loss_advice": {cause: Loss[cause].value for cause in lost},
        "traces": {
            "folder": str(storage.path),
            **_describe_files(storage.traces_of(viewer)),
            "free_bytes": storage.free_bytes,
            "room_to_grow": max(config.max_total_size - storage.total_size, 0),
            "problem": _disk_problem(context),
            "is_stalled": _seconds_waiting_for_disk(context) > _STALL_SECONDS,
        },
        "summaries": {
            **_describe_files(storage.summaries_of(viewer)),
            "pending": storage.summarizer.pending(viewer and viewer.folder),
            "problem": storage.summarizer.problem,
        },
    }


def _watcher_problems(context: Context, viewer: Owner | None) -> list[str]:
    """Returns the watcher's failures, but only to an administrator: they may quote any finding."""
    problems = context.findings.problem, context.findings.hook_problem
    return [] if viewer else list(filter(None, problems))


def _describe_files(files: list[StoredFile]) -> dict[str, Any]:
    oldest = min((file.path.name for file in files), key=start_of, default=None)
    return {
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "oldest": oldest and span_of(oldest)[0],
    }


def status_line(context: Context) -> str:
    """Returns the one line that `systemctl status` shows."""
    gpus = context.gpus
    lost = context.recorder.total_losses(None).total()
    parts = [
        "recording" if context.recorder.recording else "not recording",
        count(len(context.registry.clients), "client"),
        gpus.problem or count(sum(gpu.is_present for gpu in gpus.gpus.values()), "GPU"),
        f"{lost:,} lost" if lost else None,
        _disk_problem(context) or context.recorder.storage.summarizer.problem,
        *context.problems.values(),
    ]
    return "; ".join(filter(None, parts))


def _describe_clients(
    context: Context, clients: list[Client], with_activity: bool
) -> list[dict[str, Any]]:
    """Clients with few open ranges go first, and leave the rest of their share to the others."""
    open_ranges = {client: client.open_ranges() for client in clients}
    room = _MAX_OPEN_RANGES
    described = {}
    for done, client in enumerate(sorted(clients, key=lambda each: len(open_ranges[each]))):
        share = max(room // (len(clients) - done), _MIN_OPEN_RANGES)
        room -= min(len(open_ranges[client]), share)
        described[client] = _describe_client(client, open_ranges[client], share)
        described[client]["sampler"] = context.sampler.describe_program(client.program)
        if with_activity:
            described[client]["activity"] = context.activity.describe(client)
            values = client.gauges.values().items()
            described[client]["counters"] = {
                label.name: value for label, value in values if label.name in _ACTIVITY_COUNTERS
            }
    return [described[client] for client in clients]


def _describe_client(client: Client, open_ranges: Batch, max_ranges: int) -> dict[str, Any]:
    process = client.process
    oldest = open_ranges.rows[open_ranges.rows["start"].argsort(kind="stable")[:max_ranges]]
    now = time.monotonic_ns()
    ranges = [
        {"name": open_ranges.labels[label].name, "age_s": max(now - start, 0) / 1e9, "tid": tid}
        for label, start, tid in oldest[["label", "start", "tid"]].tolist()
    ]
    return {
        **{key: getattr(process, key) for key in ("pid", "name", "command", "job", "rank", "gpus")},
        "uid": client.owner.uid,
        "open_count": len(open_ranges),
        "open_ranges": ranges,
        "lost": {cause.name: number for cause, number in client.program.lost.copy().items()},
        "warnings": client.program.settings.warnings + client.warnings,
    }


def _unconnected_processes(
    context: Context, gpu: Gpu, viewer: Owner | None
) -> list[dict[str, Any]]:
    """Returns the processes that use a GPU but are no clients of the daemon."""
    if not gpu.has_local_pids:
        return []
    processes = []
    for pid, memory in gpu.processes.items():
        name = owner = None
        with contextlib.suppress(OSError):
            owner = Owner(Path(f"/proc/{pid}").stat().st_uid)
            name = Path(f"/proc/{pid}/comm").read_bytes().decode(errors="replace").strip()
        if not context.registry.of_pid(pid) and viewer in (None, owner):
            processes.append({"pid": pid, "name": name, "memory": memory})
    return processes


def _seconds_waiting_for_disk(context: Context) -> float:
    times = context.runner.busy_since, context.recorder.storage.disk_sync.busy_since
    return time.monotonic() - min(filter(None, times), default=math.inf)


def _disk_problem(context: Context) -> str | None:
    recorder = context.recorder
    waited = _seconds_waiting_for_disk(context)
    if waited > _STALL_SECONDS:
        return f"the recorder has been waiting for {recorder.storage.path} for {waited:.0f} s"
    failures = (pipeline.output.failure for pipeline in recorder.pipelines.values())
    return next(filter(None, failures), None)
