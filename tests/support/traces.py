"""Reads traces without profd's own code: as strict JSON, and with the real Perfetto."""

import gzip
import json
import zlib
from collections import namedtuple
from pathlib import Path

from tests.support import perfetto

_PROBLEMS = "select name, value from stats where value > 0 and severity != 'info'"
_SLICES = """
select slice.name, ts, dur, depth, track_id, category,
    (select name from slice parent where parent.id = slice.parent_id) as parent,
    extract_arg(arg_set_id, 'args.id') as id, extract_arg(arg_set_id, 'args.n') as n
from slice where extract_arg(arg_set_id, 'args.id') is not null order by ts, depth
"""
_FLOWS = """
select (select iif(name = 'flow', (select name from slice p where p.id = s.parent_id), name)
        from slice s where id = slice_out) as source,
    (select iif(name = 'flow', (select name from slice p where p.id = s.parent_id), name)
        from slice s where id = slice_in) as target
from flow
"""


def holds(partial_file, text):
    """Whether an unfinished gzip trace contains `text`. False in the middle of a write."""
    try:
        return text in gzip.decompress(partial_file.read_bytes())
    except (OSError, EOFError, zlib.error):
        return False


def _reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


def _reject_repeated_keys(pairs):
    members = dict(pairs)
    assert len(members) == len(pairs), f"a key is repeated in {pairs}"
    return members


Frame = namedtuple("Frame", "function file line source")


class Sample(namedtuple("Sample", "pid at frames args")):
    """One stack sample, taken at the time `at`. Its frames are outermost first."""

    @property
    def python(self):
        """The Python frames alone."""
        return [frame for frame in self.frames if frame.line is not None]

    @property
    def functions(self):
        """The functions' names without their scopes, which Python 3.10 does not give."""
        return [frame.function.rpartition(".")[2] for frame in self.frames]


class Trace:
    """The events of one or more trace files. `document` is the last file's whole JSON."""

    def __init__(self, *paths):
        assert paths, "there is no trace"
        self.paths = paths
        self.events = []
        for path in paths:
            data = Path(path).read_bytes()
            text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode()
            self.document = json.loads(
                text, parse_constant=_reject_constant, object_pairs_hook=_reject_repeated_keys
            )
            self.events += self.document["traceEvents"]

    def _of(self, phases, name):
        chosen = (e for e in self.events if e["ph"] in phases and name in (None, e["name"]))
        return sorted(chosen, key=lambda event: event["ts"])

    def fragments(self, name=None):
        """The parts of ranges, by start. A range has one in each file that it spans."""
        return [event for event in self._of("Xb", name) if "id" in event.get("args", ())]

    def ranges(self, name=None):
        """The last fragment of each range that has ended, by start."""
        return [each for each in self.fragments(name) if "continues" not in each["args"]]

    def names(self):
        return [event["name"] for event in self.ranges()]

    def one(self, name):
        """The range of this name, of which there must be exactly one."""
        (event,) = self.ranges(name)
        return event

    def code(self):
        """The stacks by id, as lists of (function, file, line, source text). One file only."""
        strings, sources, frames, stacks = [], {}, [], {}
        for args in (event["args"] for event in self.events if event["name"] == "profd_code"):
            strings += args.get("strings", [])
            sources |= args.get("sources", {})
            for function, file, line, source in args.get("frames", []):
                frames.append(Frame(strings[function], strings[file], line, sources.get(source)))
            stacks |= {key: [frames[n] for n in stack] for key, stack in args["stacks"].items()}
        return stacks

    def samples(self, state=None, pid=None):
        found = []
        for trace in map(Trace, self.paths) if len(self.paths) > 1 else [self]:
            stacks = trace.code()
            for event in trace._of("X", None):
                args = event.get("args", {})
                if "weight" in args and "id" not in args:
                    at = event["ts"] + event["dur"]
                    found.append(Sample(event["pid"], at, stacks[args["stack_id"]], args))
        return [s for s in found if state in (None, s.args["state"]) and pid in (None, s.pid)]

    def call_sites(self):
        """The frame in which each name was first used."""
        sites = (event["args"] for event in self.events if event["name"] == "profd_call_site")
        return {site["name"]: self.code()[site["stack_id"]][0] for site in sites}

    def marks(self, name=None):
        return self._of("i", name)

    def counter(self, name, pid=None):
        """A counter's values, in order of time."""
        events = (event for event in self._of("C", name) if pid in (None, event["pid"]))
        return [value for event in events for value in event["args"].values()]

    def processes(self):
        return {e["pid"]: e["args"] for e in self.events if e["name"] == "process_name"}

    def manifest(self):
        """The processes by pid, as the last file's end line describes them."""
        processes = self.document["traceEvents"][-1]["args"]["processes"]
        return {int(pid): process for pid, process in processes.items()}

    def threads(self):
        """The threads' names by tid, without the tracks that hold their samples."""
        return {
            e["tid"]: e["args"]["name"]
            for e in self.events
            if e["name"] == "thread_name" and e["tid"] // 10**7 != 100
        }

    def lost(self):
        """The number of lost events for each cause."""
        totals = {}
        for args in (mark["args"] for mark in self.marks() if mark["cat"] == "loss"):
            totals[args["cause"]] = totals.get(args["cause"], 0) + args["count"]
        return totals

    def query(self, *queries):
        """Perfetto's answers, after checking that it reports no problem."""
        (path,) = self.paths
        problems, *answers = perfetto.query(path, _PROBLEMS, *queries)
        assert problems == []
        return answers

    def slices(self):
        """Ranges and marks as Perfetto sees them, after checking that it kept each one's times."""
        (slices,) = self.query(_SLICES)
        written = self.fragments() + [mark for mark in self.marks() if "id" in mark["args"]]
        expected = [
            (round(e["ts"] * 1000), round(e.get("dur", 0) * 1000), e["args"]["id"]) for e in written
        ]
        assert sorted((s["ts"], s["dur"], s["id"]) for s in slices) == sorted(expected)
        return slices

    def outline(self):
        """The name and the depth of each range and mark, as Perfetto sees them."""
        return [(each["name"], each["depth"]) for each in self.slices()]

    def flows(self):
        """The names of the source and the target of each flow, as Perfetto sees them."""
        (flows,) = self.query(_FLOWS)
        return sorted((flow["source"], flow["target"]) for flow in flows)
