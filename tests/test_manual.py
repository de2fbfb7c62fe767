"""The manual: its guides run as written, its links lead somewhere, and its public names are the package's."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
from harness import wait_for
from typer.testing import CliRunner

import wlab
from wlab.cli.main import build

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
# What each guide promises, as patterns in the output of its commands.
PROMISED = {
    "attach": [r"Added 8 neurons", "Stopped"],
    "dead-neurons": [r"Reinitialised 6 neurons"],
    "nan": [r"It comes from sample 77", "Took 20 steps"],
    "shrink": [r"Removed 3 neurons", r"neurons 48 -> 36", "small.safetensors"],
    "ssh": [r"model.safetensors", r"checkpoint 1 \(start\)"],
    "wrong-labels": [r"363 +7 +6", r"Denied \d\d samples", r'"denied": true'],
}


@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda path: path.stem)
def test_a_guide_runs_as_written(guide, spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, said = guide.read_text(), ""
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.S):
        (tmp_path / name).write_text(code)
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines():
        program, *words = shlex.split(line)
        if program == "export":
            monkeypatch.setenv(*words[0].split("="))
        elif program == "wlab" and words[0] in ("demo", "serve", "run"):
            server = spawn(*words)
            monkeypatch.setenv("WLAB_SERVER", server.address)
            wait_for(lambda: server.status().state in ("paused", "fault"))  # noqa: B023
        elif program == "wlab":
            result = CliRunner().invoke(
                build(words[0]), words + ["--help"] * (words[0] == "tui"), catch_exceptions=False
            )
            assert result.exit_code == 0, (line, result.output)
            said += result.output
            assert words[0] != "stop" or server.end() == 0
        else:
            assert program == "ssh"
    assert [pattern for pattern in PROMISED[guide.stem] if not re.search(pattern, said)] == [], said


def test_the_command_reference_is_current():
    script = runpy.run_path(ROOT / "scripts" / "generate_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "Run `make reference`."


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], anchor


def test_every_public_name_is_in_the_manual():
    from wlab import optim
    from wlab.integrations.attachment import Attachment

    manual = "".join(page.read_text() for page in PAGES if page.name != "commands.md")
    methods = [name for kind in (wlab.Client, Attachment) for name, _ in inspect.getmembers(kind) if name[0] != "_"]
    names = [*wlab.__all__, *optim.__all__, *methods]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []
