"""Join a job or a time window into one file, with each range whole again.

examples:
  profctl export --last 10m -o recent.json.gz
  profctl export job:4711 --rank 0 -o rank0.json
  profctl export job:4711 --format speedscope -o flame.json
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
    parser.add_argument(
        "--format",
        choices=["chrome", "speedscope", "folded"],
        default="chrome",
        help="chrome, the default, is the timeline; the others are flame graphs of the samples",
    )
    parser.add_argument("--source", action="store_true", help="keep the program's source in it")


def check_output(path: Path) -> None:
    """Before the work, which may be a whole job."""
    if str(path) == "-" or path.is_dir() or (path.exists() and not path.is_file()):
        raise UsageError(f"{path} is not a file; give one, such as trace.json.gz")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")


def write(catalog: Catalog, path: Path, format: str = "chrome", with_source: bool = False) -> None:
    from profd.analysis import export, flame_graph, saving

    if not catalog.files:
        raise Error(catalog.explain_emptiness())
    on_file = Progress(len(catalog.files), "file").advance
    if format == "chrome":
        export.export(catalog, path, with_source, on_file)
    else:
        encode = flame_graph.folded if format == "folded" else flame_graph.speedscope
        saving.save(encode(flame_graph.add_up(catalog, on_file)), path)


def run(arguments: argparse.Namespace) -> None:
    if arguments.source and arguments.format != "chrome":
        raise UsageError(
            f"the {arguments.format} format has no place for source; leave out --source"
        )
    check_output(arguments.output)
    with traces.open_catalog(arguments, ignore=arguments.output) as catalog:
        write(catalog, arguments.output, arguments.format, arguments.source)
    print(arguments.output)
