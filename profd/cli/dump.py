"""Finish the current files, with all that was recorded so far, and print their paths.

example:
  profctl dump -o now.json.gz
"""

import argparse
import shutil
from pathlib import Path

from profd import control, protocol
from profd.errors import Error


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="also save a copy, and print its path instead",
    )


def _save(daemon: control.Daemon, paths: list[str], output: Path) -> None:
    """Copies the one file as it is, or exports the files if they need joining or converting."""
    from profd.analysis import inputs
    from profd.cli import export
    from profd.summaries.catalog import SummaryCatalog
    from profd.trace.catalog import Selection

    if len(paths) > 1 or paths[0].endswith(".gz") != (output.suffix == ".gz"):
        catalog = SummaryCatalog(inputs.through(daemon, paths, required=True), Selection())
        export.write(catalog, output, with_source=True)
        return
    temporary = output.with_name(f".{output.name}.copy")
    try:
        with daemon.open_trace(paths[0]) as trace, temporary.open("wb") as copy:
            shutil.copyfileobj(trace, copy)
        temporary.replace(output)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise Error(f"cannot write {output}: {error.strerror}; the trace is {paths[0]}") from None


def run(arguments: argparse.Namespace) -> None:
    if arguments.output:
        from profd.cli.export import check_output

        check_output(arguments.output)
    with control.Daemon() as daemon:
        paths = daemon.ask(protocol.Dump())["paths"]
        if not paths:
            raise Error("nothing to dump: the daemon is not recording; `profctl start` starts it")
        if arguments.output:
            _save(daemon, paths, arguments.output)
    print(*([arguments.output] if arguments.output else paths), sep="\n")
