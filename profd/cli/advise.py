"""Say why a job was slow, hung or died: each finding with its figures, its place and a remedy.

examples:
  profctl advise --last 12h
  profctl advise job:4711 --format json
  profctl advise job:4711 --fail-on hang,crash
"""

import argparse
import sys
import textwrap

from profd.cli import output, traces
from profd.cli.terminal import note, width_of
from profd.diagnosis.advice import CHECKS, advise, describe_limits
from profd.diagnosis.job import QUERY, Finding
from profd.errors import Error
from profd.text import count, printable


def _checks(text: str) -> list[str]:
    names = [each.strip() for each in text.split(",")]
    if unknown := [each for each in names if each not in (*CHECKS, "any")]:
        raise argparse.ArgumentTypeError(
            f"there is no check {unknown[0]!r}; choose from any, {', '.join(sorted(CHECKS))}"
        )
    return list(CHECKS) if "any" in names else names


def configure(parser: argparse.ArgumentParser) -> None:
    traces.add_arguments(parser)
    parser.add_argument(
        "--fail-on",
        type=_checks,
        action="extend",
        default=[],
        metavar="CHECK[,CHECK…]",
        help="exit with 1 on a finding of these checks, or of `any`",
    )
    output.add_format(parser)
    traces.add_cluster(parser)


def lines(findings: list[Finding], width: int | None) -> list[str]:
    """Formats findings for a terminal of this width."""

    def wrapped(label: str, text: str) -> list[str]:
        """Wraps text, but keeps a command at its end on one line, so that it can be copied."""
        words, has_command, command = printable(text).partition(": profctl ")
        prose = textwrap.wrap(
            f"{words}:" if has_command else words,
            min(width or 100, 100),
            initial_indent=f"  {label}",
            subsequent_indent=" " * (2 + len(label)),
            break_long_words=False,
            break_on_hyphens=False,
        )
        if has_command:
            prose.append(f"  {' ' * len(label)}profctl {command}")
        return prose

    found = []
    for finding in findings:
        job = finding.evidence["job"]
        found += ["", printable(finding.check + (f", in job {job}" if job else ""))]
        found += wrapped("", finding.message)
        found += wrapped("Where: ", finding.where) + wrapped("Try:   ", finding.suggestion)
    return found[1:]


def run(arguments: argparse.Namespace) -> None:
    with traces.open_engine(arguments) as engine:
        summary = engine.summarize(QUERY)
        findings, limits = advise(engine, summary), describe_limits(engine, summary)
        programs = [pid for pid, each in engine.catalog.processes.items() if each.is_program]
    ranges = sum(timing.count for scopes in summary.scopes.values() for timing in scopes.values())
    if arguments.format != "table":
        output.print_rows(arguments.format, [finding.as_row() for finding in findings])
    elif findings:
        print(*lines(findings, width_of(sys.stdout)), sep="\n")
    else:
        seen = f"{count(ranges, 'range')} of {count(len(programs), 'process', 'processes')}"
        note(f"nothing looks wrong in {seen}")
        note(limits)
    if failed := [each.check for each in findings if each.checks & set(arguments.fail_on)]:
        sys.stdout.flush()
        raise Error(f"found {', '.join(dict.fromkeys(failed))}")
