"""Show the daemon, its clients and their open ranges, the GPUs, and what was lost.

example:
  profctl status --json | jq .lost
"""

import argparse
import json
from collections import defaultdict
from typing import Any

from profd import control, protocol
from profd.cli.terminal import print_table
from profd.text import count, finding_line, local_time, printable
from profd.units import about_duration, about_size

GPU_HEADING = ["GPU", "NAME", "BUSY", "MEMORY", "POWER", "TEMP", "NOT CONNECTED"]
_MAX_RANGES_SHOWN = 4  # for each client
_MAX_FINDINGS_SHOWN = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def _open_ranges(client: dict[str, Any]) -> str | None:
    shown = [
        f"{r['name']} ({about_duration(r['age_s'])})"
        for r in client["open_ranges"][:_MAX_RANGES_SHOWN]
    ]
    if (more := client["open_count"] - len(shown)) > 0:
        shown.append(f"and {more:,} more")
    return ", ".join(shown) or None


def gpu_row(gpu: dict[str, Any]) -> list[object]:
    """Returns the cells under GPU_HEADING, for one GPU of the daemon's reply."""

    def shown(counter: str, unit: str) -> str | None:
        value = gpu["counters"].get(counter)
        return None if value is None else f"{value:.0f}{unit}" if unit else about_size(value)

    others = ", ".join(f"{each['name'] or '?'} ({each['pid']})" for each in gpu["unconnected"])
    readings = [
        shown("utilization", "%"),
        shown("memory_used", ""),
        shown("power", " W"),
        shown("temperature", " C"),
    ]
    return [gpu["index"], gpu["name"], *readings, others or None]


def describe_sampler(sampler: dict[str, Any]) -> str:
    """Describes a `sampler` object of the daemon's reply: the daemon's, or a client's."""
    text = sampler["backend"]
    if text != "off" and "rate" in sampler:
        text += f" at {sampler['rate']:g} Hz"
    if torn := sampler.get("torn"):
        text += f", {count(torn, 'stack')} torn"
    return f"{text}: {sampler['reason']}" if sampler["reason"] else text


def sampling_problems(status: dict[str, Any]) -> list[str]:
    """Describes the clients that are not fully sampled, with one line for each reason."""
    alike: defaultdict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for client in status["clients"]:
        if (sampler := client.get("sampler")) and (sampler["reason"] or sampler["torn"]):
            alike[sampler["backend"], sampler["reason"]].append(client)
    texts = []
    for first, *others in alike.values():
        torn = sum(client["sampler"]["torn"] for client in (first, *others))
        who = f"pid {first['pid']}" + (f" and {len(others):,} more" if others else "")
        texts.append(f"{who}: {describe_sampler(first['sampler'] | {'torn': torn})}")
    return texts


def finding_lines(status: dict[str, Any]) -> list[str]:
    """Returns a line for each finding, the active ones first. An older daemon sends none."""
    return [
        f"{local_time(int(each['reported_at']))} {finding_line(each)}"
        for each in status.get("findings", [])[:_MAX_FINDINGS_SHOWN]
    ]


def _no_findings(status: dict[str, Any]) -> list[str]:
    if "watching" not in status:
        return []
    return ["none" if status["watching"] else "none; the watcher needs watch and continuous_dump"]


def _describe_files(files: dict[str, Any]) -> str:
    text = "none finished yet" if "folder" in files else "none"
    if files["files"]:
        text = f"{count(files['files'], 'file')}, {about_size(files['bytes'])}, "
        text += f"back to {local_time(files['oldest'])}"
    return text + (f"; {files['pending']:,} to be made" if files.get("pending") else "")


def _summary_lines(status: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the title and text of each line above the tables."""
    traces, sampler = status["traces"], status["sampler"]
    summaries = status.get("summaries")  # an older daemon has none
    state = "recording" if status["recording"] else "not recording; `profctl start` starts it"
    losses = [
        f"{n:,} to {cause}: {status['loss_advice'][cause]}" for cause, n in status["lost"].items()
    ]
    failures = [f"GPU {gpu['index']}: {gpu['failure']}" for gpu in status["gpus"] if gpu["failure"]]
    problems = [traces["problem"], summaries and summaries["problem"], *status["problems"]]
    warnings = [f"pid {c['pid']}: {text}" for c in status["clients"] for text in c["warnings"]]
    return [
        ("State", state),
        ("Daemon", f"profd {status['version']}, pid {status['pid']}, at {status['socket']}"),
        ("Traces", f"{traces['folder']}: {_describe_files(traces)}"),
        *([("Summary", _describe_files(summaries))] if summaries else []),
        ("GPUs", status["gpu_problem"] or str(len(status["gpus"]))),
        ("Sampler", describe_sampler(sampler)),
        *(("Sampler", text) for text in sampling_problems(status)),
        ("Clients", str(len(status["clients"]))),
        *(("Finding", text) for text in finding_lines(status) or _no_findings(status)),
        *(("Lost", loss) for loss in losses or ["nothing"]),
        *(("Problem", text) for text in filter(None, [*problems, *failures, *warnings])),
    ]


def run(arguments: argparse.Namespace) -> None:
    with control.Daemon() as daemon:
        status = daemon.ask(protocol.Status(), control.QUICK_TIMEOUT)
    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    for title, text in _summary_lines(status):
        print(f"{title:<9}{printable(text)}")
    if status["gpus"]:
        print()
        print_table(GPU_HEADING, map(gpu_row, status["gpus"]))
    if status["clients"]:
        print()
        rows = (
            [c["pid"], c["name"], c["job"], c["rank"], _open_ranges(c)] for c in status["clients"]
        )
        print_table(["PID", "NAME", "JOB", "RANK", "OPEN RANGES, OLDEST FIRST"], rows)
