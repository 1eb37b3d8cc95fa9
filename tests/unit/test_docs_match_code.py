"""The docs' command lines and tables match the code."""

import typing

import pytest

from profd import protocol
from profd.cli.main import COMMANDS, parse
from profd.diagnosis.advice import CHECKS
from profd.events import Loss
from profd.sources.gpu.report import UNITS
from profd.summaries.tables import SCHEMA
from tests.support.docs import command_lines, page


def test_every_command_has_an_example():
    assert {name for name, *_ in command_lines()} == COMMANDS.keys()


def test_every_example_command_line_parses():
    lines = command_lines()
    assert lines
    for name, *words in lines:
        parse(name, words)


def test_the_example_bytes_of_a_message_frame_are_right():
    assert protocol.frame(protocol.Step()).hex(" ") in " ".join(page("docs/frames.md").split())


def test_every_message_type_and_field_is_documented():
    text = page("docs/frames.md")
    messages = typing.get_args(protocol.Inbound)
    assert messages
    for message in messages:
        names = [message.__struct_config__.tag, *message.__struct_fields__]
        private_fields = {"path", "code"}
        assert [
            name for name in names if f"`{name}`" not in text and name not in private_fields
        ] == []


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("docs/commands.md", [f"`{command}" for command in COMMANDS]),
        ("docs/advice.md", [f"| `{check}` |" for check in CHECKS]),
        ("docs/counters.md", [f"`{counter}`" for counter in UNITS]),
        ("docs/guarantees.md", [cause.value[1:] for cause in Loss]),  # the first letter may differ
    ],
    ids=["commands", "advice checks", "counters", "causes of loss"],
)
def test_reference_page_is_complete(name, entries):
    assert entries
    assert [entry for entry in entries if entry not in page(name)] == []


@pytest.mark.parametrize("table", SCHEMA)
def test_every_column_of_a_summary_is_documented(table):
    text = page("docs/summaries.md")
    row = next(line for line in text.splitlines() if line.startswith(f"| `{table}` |"))
    shared = text.partition("## Format 2")[2].partition("| Table |")[0]
    assert [column for column in SCHEMA[table] if f"`{column}`" not in row + shared] == []
