"""The help text of profctl's commands."""

import pytest

from profd.analysis.tables import TABLES
from profd.cli import sql
from profd.cli.main import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example(command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["profctl", command, "--help"])
    with pytest.raises(SystemExit) as raised:
        main()
    assert raised.value.code == 0
    assert f"\n  profctl {command}" in capsys.readouterr().out


def test_the_help_of_sql_names_every_table():
    listed = sql.__doc__.partition("tables: ")[2].splitlines()[0]
    assert sorted(listed.split(", ")) == sorted(TABLES)
