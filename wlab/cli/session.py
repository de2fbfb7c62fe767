"""What every command shares: its connection, its output, and how it fails."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.errors import UsageError, WlabError
from wlab.text import code_of, printable

if TYPE_CHECKING:
    from wlab.client.api import Client
    from wlab.client.results import Reply

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Server = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: WLAB_SERVER, else 127.0.0.1:50051.")]
TlsCa = Annotated[str | None, typer.Option(metavar="FILE", help="Use TLS, and trust this certificate.")]
RunDir = Annotated[str | None, typer.Option(metavar="DIR", help="Read this run folder, and ask no server.")]
LayerOption = Annotated[
    str, typer.Option("--layer", "-l", metavar="L", help="An id or a dotted name; name:3 is the module named 3.")
]
NeuronsOption = Annotated[str | None, typer.Option("--neurons", "-n", metavar="IDS", help="Ids, as in 1,2,8-15.")]
Where = Annotated[str | None, typer.Option(metavar="EXPR", help="A condition on the table's columns.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def plain(value: Any) -> Any:
    """A result as JSON's own types. What is not finite becomes null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def print_json(value: Any) -> None:
    import json

    print(json.dumps(plain(value), allow_nan=False), flush=True)


def say(text: str, *, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text, lines=True).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Turn an error into one message and its exit status."""
    try:
        yield
    except WlabError as error:
        say(f"wlab: {error}", err=True)
        if as_json:
            print_json({"error": str(error), "code": error.code, "exit_status": error.exit_status})
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


class Session:
    def __init__(self, client: "Client", as_json: bool) -> None:
        self.client, self.json = client, as_json

    def show(self, value: Any, for_people: Callable[[], None]) -> None:
        print_json(value) if self.json else for_people()

    def tell(self, text: str) -> None:
        say(text, err=True)

    def reply(self, reply: "Reply", *, way_back: bool = True) -> None:
        self.show(reply, lambda: say(describe(reply, way_back=way_back)))

    def confirm(self, edit: Callable[..., "Reply"], *, dry_run: bool, ask: bool) -> None:
        """Apply an edit. On a terminal, if `ask`, first show what it would do.

        `edit` takes the safeguards, and `preview`: the reply that the user agreed to.
        """
        if dry_run or not (ask and sys.stdin.isatty() and sys.stderr.isatty()):
            return self.reply(edit(None, dry_run=dry_run))
        preview = edit(None, dry_run=True)
        if not preview.changed:
            return self.reply(preview._replace(dry_run=False))
        say(describe(preview), err=True)
        if not typer.confirm("Go ahead?", err=True):
            raise WlabError("Nothing was changed.", code="cancelled")
        return self.reply(edit(preview, layout_version=preview.layout_version))


def describe(reply: "Reply", *, way_back: bool = True) -> str:
    """With `way_back`, a reply that saved a checkpoint first also says how to return to it."""
    from wlab.client.formatting import reply_lines

    lines = reply_lines(reply)
    told = any(code_of(note) == "restore_to_go_back" for note in reply.notes)
    if way_back and reply.checkpoint and not told:
        undone = f"`wlab restore {reply.checkpoint}` brings back the state that you left."
        lines.append(undone if "steps_rewound" in reply.values else "`wlab undo` goes back to just before this.")
    return "\n  ".join(lines)


_parsing: list[list[Any]] = []  # while it has an item, a command notes its arguments there and does not run


def parsed(words: list[str]) -> tuple[Callable[..., None], dict[str, Any], dict[str, Any]]:
    """A command line's function, its own arguments, and those that all commands share."""
    from wlab.cli.main import build

    found: list[Any] = []
    _parsing.append(found)
    try:
        build(words[0])(words, prog_name="wlab try --")
    except SystemExit:
        if not found:  # it has shown its help, or what is wrong with the words
            raise
    finally:
        _parsing.pop()
    return found[0], found[1], found[2]


def client_command(function: Callable[..., None], **more: tuple[Any, Any]) -> Callable[..., None]:
    """Give a command --server, --tls-ca and --json, and pass it a Session as its first argument."""
    common = more | {"server": (Server, None), "tls_ca": (TlsCa, None), "as_json": (Json, False)}

    @wraps(function)
    def command(**arguments: Any) -> None:
        shared = {name: arguments.pop(name) for name in common}
        if _parsing:
            return _parsing[-1].extend((function, arguments, shared))
        with reporting(as_json := shared.pop("as_json")), _client(**shared) as client:
            function(Session(client, as_json), **arguments)

    parameters = list(inspect.signature(function).parameters.values())[1:] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in common.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def folder_command(function: Callable[..., None]) -> Callable[..., None]:
    """A client command that can read a run's folder in place of a server."""
    return client_command(function, run_dir=(RunDir, None))


def _client(server: str | None, tls_ca: str | None, run_dir: str | None = None) -> "Client":
    from wlab.client.api import Client, connect

    if run_dir is None:
        return connect(server, tls_ca=tls_ca)
    if server is not None:
        raise UsageError("Give --server or --run-dir, not both.", code="conflicting_options")
    from pathlib import Path

    from wlab.server.history_service import FolderChannel

    return Client(FolderChannel(Path(run_dir)))  # type: ignore[arg-type]
