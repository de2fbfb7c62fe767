"""The prompt of `wlab debug`."""

import inspect
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from wlab import arrays
from wlab.cli.session import print_json, say
from wlab.client.files import save_array
from wlab.client.tensor_formatting import tensor_lines
from wlab.errors import Refused, UsageError, WlabError
from wlab.protocol import debug_graph_pb2 as graph_pb
from wlab.protocol import debug_grpc_pb2 as pb
from wlab.server.event_listener.server import EventListenerServer, Trainer
from wlab.server.port import Access, Port
from wlab.text import count, suggest

_ALIASES = {
    "s": "step",
    "n": "next",
    "until": "next",
    "c": "continue",
    "r": "continue",
    "run": "continue",
    "p": "print",
    "w": "watch",
    "d": "delete",
    "i": "info",
    "bt": "where",
    "h": "help",
    "?": "help",
    "q": "quit",
    "exit": "kill",
}
Answer = tuple[str, dict[str, Any]]  # the text, and the document for --json


def run_prompt(access: Access, *, as_json: bool) -> int:
    """Read and run commands until the input ends. Return how many of those that came from a pipe failed."""
    port = Port(access)
    terminal = sys.stdin.isatty()
    failures = 0
    commands = Commands(EventListenerServer(port.server))
    port.server.start()
    try:
        if as_json:
            print_json({"kind": "listening", "address": port.address})
        say(
            f"Listening on {port.address}. Start a trainer, as in `wlab serve model.py --debugger {port.address}`.",
            err=True,
        )
        for line in _lines(terminal):
            name, *words = line.split()
            name = _ALIASES.get(name.lower(), name.lower())
            if name == "quit":
                break
            try:
                text, document = commands.run(name, words, patient=terminal)
                if as_json:
                    print_json({"kind": name} | document)
                else:
                    say(text)
            except WlabError as error:
                if not terminal:
                    failures += 1
                say(f"wlab: {error}", err=True)
                if as_json:
                    print_json({"kind": "error", "error": str(error), "code": error.code})
            except KeyboardInterrupt:
                if not terminal:
                    raise
                say("Stopped waiting for the trainer.", err=True)
            if name == "kill":
                break
    finally:
        port.server.stop(0.5).wait()
    return failures


def _lines(terminal: bool) -> Iterator[str]:
    """On a terminal an empty line repeats the last command, as in gdb."""
    if not terminal:
        for raw in sys.stdin.buffer:
            if line := raw.decode("utf-8-sig", "replace").partition("#")[0].strip():
                yield line
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() a history)
    last = ""
    while True:
        try:
            if last := input("(wlab) ").strip() or last:
                yield last
        except KeyboardInterrupt:
            say("")
        except EOFError:
            return


@contextmanager
def _pausable() -> Iterator[list[bool]]:
    """The first Ctrl-C only appends to the yielded list, so that the current step can finish."""
    asked: list[bool] = []

    def interrupted(*_: object) -> None:
        asked.append(True)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    old = signal.signal(signal.SIGINT, interrupted)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, old)


def _number(word: str) -> int:
    if not (word.isascii() and word.isdigit() and 0 < len(word) < 10):
        raise UsageError(f"{word[:40]!r} is not a whole number below a billion.", code="invalid_value")
    return int(word)


class Commands:
    """Each `do_` method is a command, and its docstring is its help."""

    def __init__(self, listener: EventListenerServer) -> None:
        self._listener = listener
        self._last_id = 0
        self._methods = {name[3:]: getattr(self, name) for name in vars(Commands) if name.startswith("do_")}

    def run(self, name: str, words: list[str], *, patient: bool) -> Answer:
        if name not in self._methods:
            raise UsageError(
                f"There is no command {name[:40]!r}. {suggest(name, [*self._methods, 'quit'])}", code="no_such_command"
            )
        method = self._methods[name]
        try:
            inspect.signature(method).bind(*words)
        except TypeError:
            raise UsageError(f"Usage: {method.__doc__.partition(':')[0]}", code="invalid_value") from None
        if name not in ("help", "info", "delete"):
            if self._listener.trainer.stop is None and patient:
                say("Waiting for a trainer. Ctrl-C stops waiting.", err=True)
            self._listener.stopped(patient=patient)
        answer: Answer = method(*words)
        return answer

    def _describe_stop(self, trainer: Trainer) -> Answer:
        stop = trainer.stop or pb.Metadata()
        hits = [
            {
                "id": hit.id,
                "condition": _condition(hit.watch_condition),
                "node": hit.tensor.node_name,
                "slot": hit.tensor.slot,
            }
            for hit in trainer.hits
        ]
        lines = [f"Watchpoint {h['id']} ({h['condition']}) hit at {h['node']}, slot {h['slot'] or 0}." for h in hits]
        if trainer.reason:
            lines.append(trainer.reason)
        after_node = f", after {stop.cur_node}" if stop.cur_node else ""
        lines.append(f"Stopped at step {stop.cur_step:,}{after_node}.")
        return "\n".join(lines), {
            "step": stop.cur_step,
            "node": stop.cur_node or None,
            "hits": hits,
            "reason": trainer.reason or None,
        }

    def _graph(self) -> graph_pb.GraphProto:
        return self._listener.stopped().graph or graph_pb.GraphProto()

    def _find(self, word: str) -> tuple[str, bool]:
        """Resolve a name, id, scope or dotted name. Return the full name, and whether it is a parameter's."""
        graph = self._graph()
        for names in (lambda n: (n.full_name,), lambda n: (n.scope, _dotted(n.scope)), lambda n: (n.name,)):
            found = [node.full_name for node in graph.node if word in names(node)]
            if len(found) > 1:
                raise Refused(f"{word} could be {found[0]} or {found[1]}. Give the full name.", code="ambiguous_name")
            if found:
                return found[0], False
        for parameter in (p.name for p in graph.parameters if p.name == word.rpartition("/")[2]):
            users = (node.scope for node in graph.node if any(source.name == parameter for source in node.input))
            return f"{next(users, 'Default')}/{parameter}", True
        known = [*(_dotted(node.scope) for node in graph.node), *(p.name for p in graph.parameters)]
        raise Refused(
            f"There is no node or parameter {word[:200]!r}. {suggest(word, known)} See `graph`.", code="no_such_module"
        )

    def _steps(self, number: int | None) -> Answer:
        """Ask for one step at a time, since trainers other than wlab ignore `run_steps`."""
        trainer = self._listener.stopped()
        done = 0
        with _pausable() as paused:
            while done != number and not paused:
                trainer = self._listener.run(run_level="step", run_steps=1)
                done += 1
                if trainer.hits or trainer.reason:
                    break
        return self._describe_stop(trainer)

    def do_step(self, steps: str = "1") -> Answer:
        """step [N]: take N steps, or stop at a hit"""
        return self._steps(_number(steps))

    def do_continue(self) -> Answer:
        """continue: run until a hit, or Ctrl-C"""
        return self._steps(None)

    def do_next(self, node: str = "") -> Answer:
        """next [NODE]: stop after the next node, or after that one"""
        name, parameter = self._find(node) if node else ("", False)
        if parameter:
            raise Refused(f"{node} is a parameter, and does not run. Name a node.", code="no_such_module")
        return self._describe_stop(self._listener.run(run_level="node", node_name=name))

    def do_where(self) -> Answer:
        """where: the step, the node and the hits of this stop"""
        return self._describe_stop(self._listener.stopped())

    def do_watch(self, condition: str, *names: str) -> Answer:
        """watch nan|inf [NAME ...]: watch nodes, parameters or scopes; with no name, all"""
        if condition.lower() not in pb.WatchCondition.Condition.keys():  # noqa: SIM118
            raise UsageError(
                f"The protocol knows the conditions nan and inf, and not {condition[:40]!r}.", code="invalid_condition"
            )
        nodes = []
        for name in names or ["*"]:
            prefixes = (node.scope[: len(s)] for node in self._graph().node for s in _as_scopes(name, node.scope))
            scope = "*" if name == "*" else next((f"{prefix}/" for prefix in prefixes), None)
            nodes.append({"node_name": scope or self._find(name)[0], "node_type": "scope" if scope else "leaf"})
        self._last_id += 1
        watchpoint = pb.SetCMD(id=self._last_id, watch_nodes=nodes, watch_condition={"condition": condition.lower()})
        self._listener.watchpoints[self._last_id] = watchpoint
        return _watchpoint(watchpoint), {"id": self._last_id}

    def do_delete(self, number: str) -> Answer:
        """delete ID: remove a watchpoint"""
        if self._listener.watchpoints.pop(_number(number), None) is None:
            raise Refused(f"There is no watchpoint {number}. See `info`.", code="no_such_watchpoint")
        return f"Deleted watchpoint {number}.", {"id": int(number)}

    def do_info(self, *_: str) -> Answer:
        """info: list the watchpoints"""
        found = self._listener.watchpoints.values()
        listed = [
            {"id": w.id, "condition": _condition(w.watch_condition), "nodes": [n.node_name for n in w.watch_nodes]}
            for w in found
        ]
        return "\n".join(map(_watchpoint, found)) or "No watchpoints.", {"watchpoints": listed}

    def do_graph(self) -> Answer:
        """graph: list the nodes, and what feeds each"""
        graph = self._graph()
        here = (self._listener.trainer.stop or pb.Metadata()).cur_node
        nodes = [
            {"id": n.name, "name": n.full_name, "type": n.op_type, "inputs": [i.name for i in n.input]}
            for n in graph.node
        ]
        lines = [
            f"{'>' if n.full_name == here else ' '}{n.name:>4}  {n.full_name}  <- {', '.join(i.name for i in n.input)}"
            for n in graph.node
        ]
        return "\n".join([*lines, f"{count(len(nodes), 'node')}."]), {
            "nodes": nodes,
            "parameters": [p.name for p in graph.parameters],
        }

    def _view(self, word: str, when: str) -> tuple[str, Any]:
        if when not in ("", "prev"):
            raise UsageError(
                f"Only `prev` may follow the name, not {when[:40]!r}. Write a slice without spaces.",
                code="invalid_value",
            )
        word, _, part = word.removesuffix("]").partition("[")
        word, _, slot = word.partition(":")
        name, parameter = self._find(word)
        arrays.parse_slice(part)  # refuse a malformed slice before the tensor is fetched
        request = graph_pb.TensorProto(node_name=name, slot=str(_number(slot or "0")), iter=when, truncate=parameter)
        return name, arrays.sliced(self._listener.view(request), part)

    def do_print(self, word: str, when: str = "") -> Answer:
        """print NAME [prev]: a node's output or a parameter; NAME:1 is its second output, and NAME[0,:3] a slice"""
        name, array = self._view(word, when)
        found = arrays.summary(array)
        return "\n  ".join([name, *tensor_lines(found)]), {"name": name} | found

    def do_save(self, word: str, file: str, when: str = "") -> Answer:
        """save NAME FILE [prev]: write it as a .npy file"""
        save_array(Path(file), self._view(word, when)[1])
        return f"Wrote {file}.", {"path": file}

    def do_kill(self) -> Answer:
        """kill: end the trainer, and quit"""
        self._listener.send(exit=True)
        return "Told the trainer to exit.", {}

    def do_help(self, *_: str) -> Answer:
        """help: this list"""
        entries = [*(method.__doc__ for method in self._methods.values()), "quit: leave; a wlab trainer stays paused"]
        return "\n".join("{:<28}{}".format(*entry.split(": ", 1)) for entry in entries), {"commands": entries}


def _dotted(scope: str) -> str:
    return scope.removeprefix("Default/").replace("/", ".")


def _as_scopes(name: str, scope: str) -> list[str]:
    """Return the spellings of a name that match this scope, or a scope that contains it."""
    readings = (name.rstrip("/"), f"Default/{name.replace('.', '/')}")
    return [reading for reading in readings if f"{scope}/".startswith(f"{reading}/")]


def _condition(condition: pb.WatchCondition) -> str:
    return {0: "nan", 1: "inf"}.get(condition.condition, f"condition {condition.condition}")


def _watchpoint(command: pb.SetCMD) -> str:
    names = " ".join(node.node_name for node in command.watch_nodes)
    return f"Watchpoint {command.id}: {_condition(command.watch_condition)} in {names}"
