"""Join a job or a time window into one file, with each range whole again.

examples:
  profctl export --last 10m -o recent.json.gz
  profctl export job:4711 --rank 0 -o rank0.json
"""

import argparse
from pathlib import Path

from profd.cli import traces
from profd.cli.terminal import Progress
from profd.errors import Error, UsageError
from profd.trace.catalog import Catalog


def configure(parser: argparse.ArgumentParser) -> None:
    traces.add_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="compressed if it ends in .gz",
    )
    parser.add_argument("--format", choices=["chrome"], default="chrome")


def check_output(path: Path) -> None:
    """Before the work, which may be a whole job."""
    if str(path) == "-" or path.is_dir() or (path.exists() and not path.is_file()):
        raise UsageError(f"{path} is not a file; give one, such as trace.json.gz")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")


def write(catalog: Catalog, path: Path) -> None:
    from profd.analysis.export import export

    if not catalog.files:
        raise Error(catalog.explain_emptiness())
    export(catalog, path, Progress(len(catalog.files), "file").advance)


def run(arguments: argparse.Namespace) -> None:
    check_output(arguments.output)
    with traces.open_catalog(arguments, ignore=arguments.output) as catalog:
        write(catalog, arguments.output)
    print(arguments.output)
