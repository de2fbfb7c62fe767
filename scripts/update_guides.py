"""Runs the examples in the manual, and writes their real output into the pages.

    python scripts/update_guides.py [--all] [PAGE ...]

A page is rewritten if an output differs in more than its numbers, or with --all in any case. tests/test_manual.py makes
the same comparison. Each page runs from top to bottom in an empty folder of its own, and these parts of it count:

    ```console            Each line that begins with `$ ` is run, and the lines after it are its output. A command
                          that must fail ends in a comment such as `# exit status 1`.
    ```python             If the first line is `# NAME.py`, the block is saved as that file.
    <!-- run: COMMAND --> The command is run, and neither it nor its output is shown.

A ```sh block is not run. A command is `wlab ...`, `python FILE` or `export NAME=VALUE`, and may end in `> FILE`. A file
of the package's examples can be named without its folder. A command that starts a server shows the start-up summary,
and the following commands go to that server. For `torchrun --nproc-per-node N -m wlab ...`, the ranks are forked with
the variables that torchrun would give them.
"""

import argparse
import io
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import socket
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import wlab

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "wlab" / "examples"
WIDTH = 120
TIMEOUT_SECONDS = 120
# What the pages show in place of this machine's folder and port.
SHOWN_FOLDER, SHOWN_ADDRESS = "/home/you", "127.0.0.1:50051"

_PART = re.compile(
    r"^```console\n(?P<console>.*?)^```$|^```python\n(?P<code># (?P<file>\S+\.py)\n.*?)^```$"
    r"|^<!-- run: (?P<hidden>[^\n]*) -->$",
    re.M | re.S,
)
_COMMAND = re.compile(r"^\$ (?P<line>.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.M)
_CLOCK = r"\d\d:\d\d:\d\d"
_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?"


class ExampleFailed(Exception):
    pass


@dataclass
class Command:
    line: str
    span: tuple[int, int] | None  # where its output stands in the page, unless the command is hidden
    output: str = ""


def pages() -> list[Path]:
    """The pages that have examples to run."""
    return [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if _commands(page.read_text())]


def masked(output: str) -> str:
    """An output without what depends on the machine, the torch version or the time."""
    output = re.sub(r"(?m)^health .*\n(?: +.*\n)*", "health\n", output)
    if re.search(r"(Shrank|Would shrink) the model", output):  # its choice and its notes follow the CPU's rounding
        output = re.sub(r"(?m)^ *(layer \d|The model has not been trained|Other work was competing).*\n?", "", output)
    output = re.sub(r"(?m)^ *\S*[│┤].*\n", "", output)  # the body of a chart
    output = re.sub(r"[▁▂▃▄▅▆▇█─]", " ", output)  # histograms, and the rules of tables
    output = re.sub(r"\b[A-Z][a-z]{2} +\d+ \d\d:\d\d\b", "#", output)  # dates
    output = re.sub(rf"{_NUMBER}(?:(?:, ?|-){_NUMBER})*", "#", output)  # numbers, and lists of ids of any length
    lines = [" ".join(line.split()) for line in output.splitlines()]
    # Rows that are now alike count once, and it does not matter where a long line was wrapped.
    return " ".join(line for line, previous in zip(lines, ["", *lines]) if line and line != previous)


class Page:
    """One run of a page's examples. Use `opened` to get one."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.text, self._folder = path.read_text(), folder
        self._commands = _commands(self.text)
        self._waiting = list(self._commands)
        self._servers: list[tuple[Command, BaseProcess, Path]] = []
        self._other_ranks: list[BaseProcess] = []
        for part in _PART.finditer(self.text):
            if part["file"]:
                (folder / part["file"]).write_text(part["code"])

    def run_until(self, start: str) -> None:
        """Run the commands before the next one that begins with `start`."""
        assert any(command.line.startswith(start) for command in self._waiting), f"No command begins with {start}"
        while not self._waiting[0].line.startswith(start):
            self._run(self._waiting.pop(0))

    def finish(self) -> None:
        while self._waiting:
            self._run(self._waiting.pop(0))
        for command, _, log in self._servers:  # only now is each summary sure to be complete
            command.output = re.split(rf"^{_CLOCK} ", log.read_text(), maxsplit=1, flags=re.M)[0]

    def differences(self) -> list[tuple[str, str, str]]:
        """Each command whose output in the page is out of date, with that output and the real one."""
        outputs = [(c.line, self.text[slice(*c.span)], self._shown(c.output)) for c in self._commands if c.span]
        return [(line, old, new) for line, old, new in outputs if masked(old) != masked(new)]

    def updated(self) -> str:
        text = self.text
        for command in reversed(self._commands):
            if command.span:
                text = text[: command.span[0]] + self._shown(command.output) + text[command.span[1] :]
        return text

    def close(self) -> None:
        for process in (*(process for _, process, _ in self._servers), *self._other_ranks):
            process.kill()
            process.join()

    def _run(self, command: Command) -> None:
        words, target = shlex.split(command.line, comments=True), None
        if words[-2:-1] == [">"]:
            words, target = words[:-2], Path(words[-1])
        for word in words:
            if word == Path(word).name and (EXAMPLES / word).is_file() and not Path(word).exists():
                shutil.copy(EXAMPLES / word, word)
                shutil.copy(EXAMPLES / "digits.csv.gz", ".")  # which some of them read
        match words:
            case ["export", setting]:
                name, value = setting.split("=", 1)
                os.environ[name], status = value, 0
            case ["wlab", "demo" | "serve" | "run", *_]:
                return self._start_server(command, words)
            case ["torchrun", "--nproc-per-node", count, "-m", *line]:
                return self._start_ranks(command, line, int(count))
            case ["wlab", "replay" | "check", *_]:  # they seed and train, which this process should be spared
                process, log = self._fork(words)
                status, command.output = _exit_status(process), _without_progress(log.read_bytes().decode())
            case ["wlab" | "python", *_]:
                status, command.output = call(words, target)
            case _:
                raise ExampleFailed(f"`{command.line}` cannot be run. Put it in a ```sh block.")
        if words[:2] == ["wlab", "stop"]:
            status = status or _exit_status(self._servers[-1][1])
        expected = re.search(r"# exit status (\d+)$", command.line)
        if status != (int(expected[1]) if expected else 0):
            raise ExampleFailed(f"`{command.line}` gave exit status {status}:\n{command.output}")

    def _fork(self, words: list[str]) -> tuple[BaseProcess, Path]:
        # Imports are most of a server's start-up time, so all servers are forked from one process that has done them.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_server_modules())
        descriptor, log = tempfile.mkstemp(".log", dir=self._folder)
        os.close(descriptor)
        process = context.Process(target=_child, args=(words, dict(os.environ), log))
        process.start()
        return process, Path(log)

    def _start_ranks(self, command: Command, words: list[str], count: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(count)}
        for rank in range(1, count):
            with mock.patch.dict(os.environ, common, RANK=str(rank)):
                self._other_ranks.append(self._fork(words)[0])
        with mock.patch.dict(os.environ, common, RANK="0"):
            self._start_server(command, words)
            address = os.environ["WLAB_SERVER"]
        os.environ["WLAB_SERVER"] = address

    def _start_server(self, command: Command, words: list[str]) -> None:
        device = [] if words[1] == "run" else ["--device", "cpu"]
        process, log = self._fork([*words[:2], "--port", "0", *device, *words[2:]])
        self._servers.append((command, process, log))
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while process.is_alive() and time.monotonic() < deadline:
            if found := re.search(r"(127\.0\.0\.1:\d+)\D", log.read_text()):
                os.environ["WLAB_SERVER"] = found[1]
                with wlab.connect() as run:
                    if run.status().state in ("paused", "fault"):
                        return
            time.sleep(0.02)
        raise ExampleFailed(f"`{command.line}` did not come to a pause or a fault:\n{log.read_text()}")

    def _shown(self, output: str) -> str:
        """The output as a user would see it on the default port, with nothing of this machine in it."""
        output = re.sub(r" --server 127\.0\.0\.1:\d+", "", output)
        output = re.sub(r"127\.0\.0\.1:\d+", SHOWN_ADDRESS, output).replace(str(self._folder), SHOWN_FOLDER)
        for place in (ROOT, Path(sys.prefix), Path(sys.base_prefix), self._folder.parent):
            if f"{place}/" in output:
                raise ExampleFailed(f"This output names a path of this machine:\n{output}")
        lines = [line.rstrip() for line in output.splitlines()]
        wrap = textwrap.TextWrapper(WIDTH, subsequent_indent="    ", break_on_hyphens=False).fill
        return "".join(f"{wrap(line)}\n" for line in lines)


@contextmanager
def opened(path: Path) -> Iterator[Page]:
    """Until the block ends, the working directory is the page's folder, and `wlab.connect()` finds its server."""
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, OMP_NUM_THREADS="1", COLUMNS="110"):
        for variable in ("WLAB_TOKEN", "FORCE_COLOR", "TTY_COMPATIBLE"):
            os.environ.pop(variable, None)
        # Until the page starts a server, a command must fail, and not steer a real run on the default port.
        os.environ["WLAB_SERVER"] = "127.0.0.1:0"
        page, before = Page(path, Path(name).resolve()), Path.cwd()
        os.chdir(name)
        try:
            yield page
        finally:
            page.close()
            os.chdir(before)


class _Terminal(io.TextIOWrapper):
    """On a terminal a progress line erases itself. Elsewhere, how many of them are printed depends on timing."""

    def isatty(self) -> bool:
        return True


def call(words: list[str], target: Path | None = None) -> tuple[int, str]:
    """Run a command in this process. Returns its exit status and its output; stdout goes to `target` if given."""
    screen = io.BytesIO()
    file = io.BytesIO() if target else screen
    out = io.TextIOWrapper(file, "utf-8", write_through=True)
    err = _Terminal(screen, "utf-8", write_through=True)
    with redirect_stdout(out), redirect_stderr(err), mock.patch("sys.stdin", io.StringIO()):
        status = _execute(words)
    if target:
        target.write_bytes(file.getvalue())
    return status, _without_progress(screen.getvalue().decode())


def _server_modules() -> list[str]:
    paths = [path.relative_to(ROOT).with_suffix("").parts for path in sorted((ROOT / "wlab").rglob("*.py"))]
    unwanted = {"__init__", "__main__", "examples", "tui", "lightning", "transformers"}
    return ["wlab", "torch._dynamo", *(".".join(path) for path in paths if unwanted.isdisjoint(path))]


def _child(words: list[str], environment: dict[str, str], log: str) -> None:
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if words[1] == "replay":
        sys.stderr = _Terminal(sys.stderr.buffer, "utf-8", write_through=True)
    sys.exit(_execute(words))


def _execute(words: list[str]) -> int:
    try:
        with mock.patch("sys.argv", words if words[0] == "wlab" else words[1:]):
            if words[0] == "wlab":
                runpy.run_module("wlab", run_name="__main__")
            else:
                runpy.run_path(words[1], run_name="__main__")
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _exit_status(process: BaseProcess) -> int:
    process.join(TIMEOUT_SECONDS)
    process.kill()
    process.join()
    return process.exitcode or 0


def _without_progress(output: str) -> str:
    return re.sub(r"\r\033\[K(?:\[[# ]+\][^\r]*)?", "", output)


def _commands(text: str) -> list[Command]:
    commands = []
    for part in _PART.finditer(text):
        if part["hidden"]:
            commands.append(Command(part["hidden"], None))
        elif part["console"]:
            found = _COMMAND.finditer(text, *part.span("console"))
            commands += [Command(command["line"], command.span("output")) for command in found]
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the real output of the manual's examples into its pages.")
    parser.add_argument("pages", nargs="*", type=Path, metavar="PAGE", help="default: every page with examples")
    parser.add_argument("--all", action="store_true", help="rewrite a page even if only its numbers differ")
    arguments = parser.parse_args()
    for path in [path.resolve() for path in arguments.pages] or pages():
        with opened(path) as page:
            page.finish()
        stale = arguments.all or page.differences()
        if stale:
            path.write_text(page.updated())
        print(f"{os.path.relpath(path)}: {'rewritten' if stale else 'current'}", flush=True)


if __name__ == "__main__":
    main()
