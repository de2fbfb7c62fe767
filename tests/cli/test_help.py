"""`wlab --help`, the lists of subcommands, and what the entry point loads."""

import re
import subprocess
import sys

import pytest
from harness import command
from typer.main import get_command
from typer.testing import CliRunner

from wlab.cli.commands import COMMANDS
from wlab.cli.main import build

EIGHTY_COLUMNS = {"COLUMNS": "80"}


def imported_by(*words):
    """The modules that a process has loaded when this command line has ended."""
    script = """if True:
        import atexit, sys
        from wlab.cli.main import main
        atexit.register(lambda: print("\\n", *sys.modules))
        main()
    """
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    return set(result.stdout.splitlines()[-1].split())


@pytest.fixture(scope="module")
def shown():
    result = command("--help", env=EIGHTY_COLUMNS)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_begins_with_an_unchanged_script_and_the_first_commands(shown):
    assert "wlab run train.py" in "\n".join(shown.splitlines()[:5])
    first_group = shown.split("Start here:\n")[1].split("\n\n")[0]
    assert {line.split()[0] for line in first_group.splitlines()} >= {"run", "serve", "demo", "tui", "status", "doctor"}


def test_each_command_is_under_its_heading_with_its_whole_summary_on_one_line(shown):
    assert max(map(len, shown.splitlines())) <= 80
    expected = [
        (heading, [[name, listed.summary] for name, listed in group.items()]) for heading, group in COMMANDS.items()
    ]
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", shown, re.M)
    groups = [(heading, [line.split(maxsplit=1) for line in lines.splitlines()]) for heading, lines in sections]
    assert [group for group in groups if group[0] != "Options"] == expected


def test_no_command_is_in_two_groups():
    names = [name for group in COMMANDS.values() for name in group]
    assert sorted(names) == sorted(get_command(build()).commands)


def test_no_summary_of_a_subcommand_is_cut_off():
    groups = [name for name, found in get_command(build()).commands.items() if hasattr(found, "commands")]
    assert groups
    for name in groups:
        text = CliRunner().invoke(build(name), [name, "--help"], prog_name="wlab", terminal_width=78).stdout
        assert all(re.fullmatch(r"  \w+ .*[^.]\.", line) for line in text.split("Commands:\n")[1].splitlines()), text


def test_no_command_at_all_shows_the_same_help(shown):
    result = command(env=EIGHTY_COLUMNS)
    assert (result.returncode, result.stderr.strip()) == (2, shown.strip())


def test_a_mistyped_command_gets_a_suggestion():
    result = command("freze")
    assert result.returncode == 2 and "'freeze'" in result.stderr


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_it_imports_no_command_and_nothing_heavy(option):
    modules = imported_by(option)
    assert "wlab.cli.main" in modules
    assert not modules & {"torch", "grpc", "numpy", "textual", "rich"}
    assert not modules & {f"wlab.cli.{listed.module}" for group in COMMANDS.values() for listed in group.values()}


def test_a_client_command_runs_with_the_collector_on_and_its_imports_frozen():
    script = """if True:
        import atexit, gc
        from wlab.cli.main import main
        atexit.register(lambda: print(gc.isenabled(), gc.get_freeze_count() > 0))
        main()
    """
    line = [sys.executable, "-c", script, "status", "--server", "127.0.0.1:no-port"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (2, ["True", "True"]), result.stderr
