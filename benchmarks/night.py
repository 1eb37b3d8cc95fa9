"""The analysis of a night of 8 ranks with layers, and of a tenth of one, in a folder of 1 GB.

Recording it would take the night, so its batches are generated. The daemon's own code then builds,
writes and compacts their summaries, and writes the traces that retention would have kept.
"""

import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise

from benchmarks.generated_job import HOST, STEP_NS, GeneratedJob
from benchmarks.report import show
from benchmarks.usage import cost_of
from profd.events import Kind
from profd.summaries import writer
from profd.summaries.building.builder import SummaryBuilder
from profd.summaries.file import Covered
from profd.summaries.jobs import Compact, Store
from profd.trace import database, folder
from profd.trace.encoder import Encoder
from profd.trace.format import Header, Manifest, Presence
from profd.trace.writer import TraceWriter
from tests.support.host import BIN

HOURS = 12
MAX_TOTAL_SIZE = 10**9
STEPS_A_FILE = 80  # about 128 MB of text
STEPS_A_CHUNK = 4
FILES_AN_HOUR = 3600 * 10**9 // STEP_NS // STEPS_A_FILE
TRACES_WRITTEN = 56  # the last ones, which are more than fit
UNCOMPACTED = 45  # the last ones, as half way through an hour


def _write_file(job, number, has_trace, base, owner_folder, connection):
    """Returns the path of its summary."""
    first = number * STEPS_A_FILE
    header = Header.new(base, HOST, "boot", opened_ns=job.start_of(first), has_exits=True)
    draft = owner_folder / folder.partial_name("profile", header.profd.id)
    trace, encoder, builder = TraceWriter(draft, header, True), Encoder(0), SummaryBuilder()
    size = STEPS_A_CHUNK if has_trace else STEPS_A_FILE
    for step in range(first, first + STEPS_A_FILE, size):
        batches, manifest = job.batches(step, size), Manifest()
        if has_trace:
            trace.append(
                [p for batch in batches for p in encoder.encode(batch, manifest)], manifest
            )
        for batch in batches:
            builder.add(batch)
            if not has_trace:
                ranges = int((batch.rows["kind"] == Kind.RANGE).sum())
                span = int(batch.rows["start"].min()), int(batch.ends().max())
                trace.manifest.processes[batch.process.pid] = batch.process
                trace.manifest.note(batch.process.pid, Presence(*span, ranges))
    path, ended = folder.final_path(trace), (base + trace.manifest.span()[1]) / 1e9
    if has_trace:
        trace.finish(path)
        os.utime(path, (ended, ended))
    else:
        trace.discard()
    summary = builder.finish(Covered(path.name, header, trace.manifest))
    store = Store(summary, path.with_name(folder.summary_name(path.name)), ended)
    return writer.do(store, connection, owner_folder.parent).written


def _write_hour(job, files, base, owner_folder, numbers):
    connection = database.connect(None, max_threads=1)
    paths = [
        _write_file(job, n, n >= files - TRACES_WRITTEN, base, owner_folder, connection)
        for n in numbers
    ]
    if numbers[-1] < files - 1:
        writer.do(Compact(paths), connection, owner_folder.parent)


def generate(root, hours):
    """Returns the daemon's folder, and the step that is slow. The job ends now."""
    files = round(hours * FILES_AN_HOUR)
    slow_step = (files - 10) * STEPS_A_FILE + 30
    job = GeneratedJob(slow_step)
    base = time.time_ns() - job.start_of(files * STEPS_A_FILE)
    owner_folder = root / f"{HOST}-daemon" / "uid-0"
    owner_folder.mkdir(parents=True)
    ends = [files, *range(files - UNCOMPACTED, 0, -FILES_AN_HOUR), 0]
    each_hour = [range(first, end) for end, first in pairwise(ends)]
    with ProcessPoolExecutor() as pool:
        write_hour = partial(_write_hour, job, files, base, owner_folder)
        list(pool.map(write_hour, each_hour))

    stored = sorted(folder.stored_files([owner_folder.parent]))
    traces = [each for each in stored if not folder.is_summary(each.path.name)]
    summaries = [each for each in stored if folder.is_summary(each.path.name)]
    for expired in folder.expired(traces, summaries, MAX_TOTAL_SIZE, 86400, keep=()):
        expired.path.unlink()
    return owner_folder, slow_step


def _show_sizes(owner_folder):
    traces = [path.stat().st_size for path in owner_folder.glob("*.json.gz")]
    per_hour = max(path.stat().st_size for path in owner_folder.glob(f"*{folder.COMPACTED}"))
    summaries = list(owner_folder.glob(f"*{folder.SUMMARY}"))
    show(
        f"The {len(traces)} traces that are kept reach back",
        len(traces) / FILES_AN_HOUR * 60,
        "min",
    )
    show(
        f"The {len(summaries)} summaries take", sum(p.stat().st_size for p in summaries) / 1e6, "MB"
    )
    show("  a compacted hour", per_hour / 1e6, "MB")
    own = [path.stat().st_size for path in summaries if not path.name.endswith(folder.COMPACTED)]
    room = MAX_TOTAL_SIZE - max(traces) - FILES_AN_HOUR * max(own)
    show("  so, beside the current hour's, 1 GB can answer for", room / per_hour, "h", at_least=24)


def measure(host):
    for hours in HOURS / 10, HOURS:
        owner_folder, slow_step = generate(host.root / f"{hours}h", hours)

        def run(title, *words, limits=(None, None), folder=owner_folder):
            cost = cost_of(host, BIN / "profctl", *words, folder)
            show(f"{title}, CPU", cost.cpu_seconds, "s", at_most=limits[0])
            show("  peak memory", cost.megabytes, "MB", at_most=limits[1])
            return cost.output

        rows = json.loads(run(f"stats on {hours:g} h", "stats", "--format=json"))
        print(f"    of {sum(row['count'] for row in rows):,} ranges")
        findings = run(f"advise on {hours:g} h", "advise", "--format=json", limits=(10, 1000))
        found = [(each["check"], each["evidence"]["step"]) for each in json.loads(findings)]
        assert found == [("slow_step", slow_step)]
        assert json.loads(findings)[0]["evidence"]["range"] == "wait for data"
        run(f"report on {hours:g} h", "report", "-o", host.root / "report.html", limits=(10, 1000))
        show("  its size", (host.root / "report.html").stat().st_size / 1e6, "MB", at_most=5)
    run("advise --last 30m, which cuts a trace", "advise", "--last", "30m", limits=(10, 1000))
    _show_sizes(owner_folder)
