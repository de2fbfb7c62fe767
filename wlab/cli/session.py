"""What every command shares: its connection, its output, and how it fails."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from wlab.errors import UsageError, WlabError
from wlab.text import printable

if TYPE_CHECKING:
    from wlab.client.api import Client
    from wlab.client.results import Reply

_INTERRUPTED = 130  # the exit status after Ctrl-C

OwnerOnly = Annotated[
    bool,
    typer.Option("--owner-only", help="Refuse every other user of this machine (Linux). Or set WLAB_OWNER_ONLY=1."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Or a live run's name. Default: WLAB_SERVER, else 127.0.0.1:50051."),
]
TlsCa = Annotated[str | None, typer.Option(metavar="FILE", help="Use TLS, and trust this certificate.")]
RunDir = Annotated[str | None, typer.Option(metavar="DIR", help="Read this run folder instead of asking a server.")]
LayerOption = Annotated[
    str, typer.Option("--layer", "-l", metavar="L", help="An id or a dotted name; name:3 is the module named 3.")
]
NeuronsOption = Annotated[str | None, typer.Option("--neurons", "-n", metavar="IDS", help="Ids, as in 1,2,8-15.")]
Where = Annotated[str | None, typer.Option(metavar="EXPR", help="A condition on the table's columns.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


def plain(value: Any) -> Any:
    """Convert a result to JSON's own types. NaN and infinity become null."""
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


def print_error_json(error: WlabError) -> None:
    print_json({"error": str(error), "code": error.code, "exit_status": error.exit_status})


def say(text: str, *, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text, lines=True).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def print_interruption_json(message: str) -> None:
    """For a command that Ctrl-C has kept from its result."""
    print_json({"error": message, "code": "interrupted", "exit_status": _INTERRUPTED})


def has_terminal() -> bool:
    """Whether there is a user who can be asked."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def require_consent(preview: "Reply") -> None:
    """Show a dry run, and ask whether to go ahead."""
    say(describe(preview), err=True)
    if not typer.confirm("Go ahead?", err=True):
        raise WlabError("Nothing was changed.", code="cancelled")


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Turn an error into one message and its exit status."""
    try:
        yield
    except WlabError as error:
        say(f"wlab: {error}", err=True)
        if as_json:
            print_error_json(error)
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None


class Session:
    def __init__(self, client: "Client", as_json: bool) -> None:
        self.client = client
        self.json = as_json

    def show(self, value: Any, print_text: Callable[[], None]) -> None:
        if self.json:
            print_json(value)
        else:
            print_text()

    def tell(self, text: str) -> None:
        say(text, err=True)

    def reply(self, reply: "Reply", *, undo_hint: bool = True) -> None:
        self.show(reply, lambda: say(describe(reply, undo_hint=undo_hint)))

    def confirm(self, edit: Callable[..., "Reply"], *, dry_run: bool, ask: bool) -> None:
        """Apply an edit. If `ask` is set and there is a terminal, show its dry run and ask first.

        `edit` is called with the dry run that the user agreed to, or None, and with the safeguards as keywords.
        """
        if dry_run or not (ask and has_terminal()):
            return self.reply(edit(None, dry_run=dry_run))
        preview = edit(None, dry_run=True)
        if not preview.changed:
            return self.reply(preview._replace(dry_run=False))
        require_consent(preview)
        return self.reply(edit(preview, layout_version=preview.layout_version))


def describe(reply: "Reply", *, undo_hint: bool = True) -> str:
    """With `undo_hint`, a reply that saved a checkpoint first also says how to return to it."""
    from wlab.client.formatting import reply_lines

    lines = reply_lines(reply)
    if undo_hint and reply.checkpoint:
        if "steps_rewound" in reply.values:
            lines.append(f"`wlab restore {reply.checkpoint}` brings back the state that you left.")
        else:
            lines.append("`wlab undo` goes back to just before this edit.")
    return "\n  ".join(lines)


class Invocation(NamedTuple):
    """A client command whose command line has been parsed."""

    call: Callable[[Session], None]
    as_json: bool
    server: str | None
    tls_ca: str | None
    run_dir: str | None = None


def execute(invocation: Invocation) -> None:
    with reporting(invocation.as_json), _client(invocation.server, invocation.tls_ca, invocation.run_dir) as client:
        invocation.call(Session(client, invocation.as_json))


def keyword_parameter(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def set_parameters(function: Callable[..., None], parameters: list[inspect.Parameter]) -> None:
    """Give a function the signature from which Typer is to build its options."""
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def client_command(function: Callable[..., None], *more_options: inspect.Parameter) -> Callable[..., None]:
    """Give a command --server, --tls-ca and --json, and pass it a Session as its first argument.

    If the app is called with `obj=handler`, the handler gets the Invocation and the command does not run.
    """
    shared_options = [
        *more_options,
        keyword_parameter("server", Server, None),
        keyword_parameter("tls_ca", TlsCa, None),
        keyword_parameter("as_json", Json, False),
    ]

    @wraps(function)
    def command(context: typer.Context, **arguments: Any) -> None:
        shared = {option.name: arguments.pop(option.name) for option in shared_options}
        handler = context.obj or execute
        handler(Invocation(partial(function, **arguments), **shared))

    own_parameters = list(inspect.signature(function).parameters.values())[1:]
    set_parameters(command, [*own_parameters, *shared_options, keyword_parameter("context", typer.Context)])
    return command


def folder_command(function: Callable[..., None]) -> Callable[..., None]:
    """Like `client_command`, and with --run-dir to read a run folder instead of a server."""
    return client_command(function, keyword_parameter("run_dir", RunDir, None))


def _client(server: str | None, tls_ca: str | None, run_dir: str | None = None) -> "Client":
    from wlab.client.api import connect

    if run_dir is None:
        return connect(server, tls_ca=tls_ca)
    if server is not None:
        raise UsageError("Give --server or --run-dir, not both.", code="conflicting_options")
    from wlab.run_folders.opening import open_run

    return open_run(run_dir)
