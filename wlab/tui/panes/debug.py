"""The Debug pane: the graph, watchpoints and their hits, and the tensors of the node under the cursor."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab import arrays
from wlab.client.results import Hit, Node, Tensor, Watchpoint
from wlab.client.tensor_formatting import shapes, tensor_lines
from wlab.errors import NoServer, Refused, WlabError
from wlab.tui.panes.base import Pane
from wlab.tui.request import Request
from wlab.tui.session import Session
from wlab.tui.widgets.canvas import Canvas, Line, wrap
from wlab.tui.widgets.dialogs import Dialog, Menu, Prompt
from wlab.tui.widgets.grid import Column, Grid, Row

_NODES = (
    Column("here", "", 1),
    Column("name", "node", left=True),
    Column("type", "type", left=True, spare=1),
    Column("output", "output", spare=2),
    Column("inputs", "inputs", left=True, spare=3),
)
_WATCHES = (Column("what", "", left=True), Column("text", "", left=True))
_CONDITIONS = "nan, inf, nonfinite, zero, unchanged; or max, min, mean or absmax with > or < and a number."


class TensorView(Canvas):
    def __init__(self) -> None:
        super().__init__("Tensor", id="tensor")
        self.shown: Tensor | str = ""

    def draw(self, width: int, height: int) -> list[Line]:
        found = self.shown
        self.note = "" if isinstance(found, str) else f"{found.name} {found.kind}, step {found.step:,}"
        if isinstance(found, str):
            return [[(f" {line}", "dim")] for line in wrap(found, width - 1)]
        head, *rest = tensor_lines(found._asdict(), width + 3)
        lines: list[Line] = [[(line, "error bold" if found.nan or found.inf else "bold")] for line in wrap(head, width)]
        if found.min is not None:  # the line of statistics is wrapped, and the histogram and the values are not
            rest[:1] = wrap(rest[0], width)
        lines += [[(line, "")] for line in rest]
        return lines + [[(line, "dim")] for note in found.notes for line in wrap(note, width)]


class DebugPane(Pane):
    TITLE = "Debug"
    ABOUT = "» marks the node after which the step is suspended. p resumes, and n finishes the step."
    STEERING = ("node", "run_to", "watch", "unwatch")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "node", "Next node", tooltip="Run one node"),
        Binding("enter", "run_to", "Run to here", tooltip="Run until the node under the cursor has run"),
        Binding("enter", "read", "Read", tooltip="Read the whole hit"),
        Binding("w", "watch", "Watch", tooltip="Add a watchpoint"),
        Binding("x", "unwatch", "Unwatch", tooltip="Remove the watchpoint under the cursor"),
        Binding("o", "choose", "Tensor", tooltip="Choose among the node's outputs, parameters and gradients"),
        Binding("a", "ago", "A step ago", tooltip="Show the tensor of a step ago, or of now"),
        Binding("slash", "slice", "Slice", tooltip="Show a part of the tensor"),
    ]

    def __init__(self, session: Session, *, id: str) -> None:
        super().__init__(session, id=id)
        self.nodes: list[Node] = []
        self.entries: list[Watchpoint | Hit] = []
        self._chosen: tuple[str, bool, int] | None = None  # a tensor's name, whether to show its gradient, and a slot
        self._previous = False
        self._slice = ""
        self._followed: object = None  # the stop that the cursor was last taken to
        self.grid = Grid("Graph", _NODES, self._node_row, id="nodes")
        self.watches = Grid("Watchpoints and hits", _WATCHES, self._watch_row, id="watches")
        self.view = TensorView()
        self.grid.moved = self._moved

    def compose(self) -> ComposeResult:
        yield from (self.grid, self.view, self.watches)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        grid = {"run_to": self.grid, "unwatch": self.watches, "read": self.watches}.get(action)
        return (grid is None or self.screen.focused is grid) and super().check_action(action, parameters)

    def forget(self) -> None:
        self.nodes = []
        self.entries = []
        self._chosen = None
        self.grid.place(0, 0)
        self.watches.place(0, 0)

    def update(self, *, routine: bool) -> bool:
        client = self.session.client

        def read() -> tuple[list[Node] | Refused, list[Watchpoint | Hit]]:
            entries: list[Watchpoint | Hit] = [*client.watchpoints(), *reversed(client.hits())]
            try:
                return client.graph(), entries
            except Refused as refusal:  # a sharded model has watchpoints, and no graph
                return refusal, entries

        return self.session.connection.read("debug", read, partial(self._show, routine), self._failed, routine=routine)

    def _failed(self, error: WlabError) -> None:
        if not isinstance(error, NoServer):
            self.grid.empty = self.watches.empty = str(error)
            self.forget()

    def _stop(self) -> tuple[int, str | None] | None:
        """The step and the module at which the run is suspended, or has stopped at a fault."""
        status = self.session.status
        if status and status.suspension:
            return status.suspension.step, next((hit.module for hit in status.suspension.hits), status.suspension.node)
        return (status.fault.step, status.fault.module) if status and status.fault else None

    def _show(self, routine: bool, found: tuple[list[Node] | Refused, list[Watchpoint | Hit]]) -> None:
        graph, self.entries = found
        if isinstance(graph, Refused):
            self.nodes, self.grid.empty = [], str(graph)
        else:
            self.nodes = graph
        stop = self._stop()
        cursor = self.grid.cursor
        names = [node.name for node in self.nodes]
        state = self.session.status and self.session.status.state
        if (stop, state) != self._followed and stop and stop[1] in names:
            cursor = names.index(stop[1])
            self._chosen = None
        self._followed = (stop, state)
        self.watches.empty = "None yet. w adds a watchpoint."
        self.grid.place(cursor, len(names))
        self.watches.place(self.watches.cursor, len(self.entries))
        if not routine or state != "training":  # reading a tensor may cost a forward pass
            self._read_tensor()

    def _node_row(self, place: int) -> Row:
        node = self.nodes[place]
        stop = self._stop()
        fault = self.session.status and self.session.status.fault
        suspension = self.session.status and self.session.status.suspension
        sign = style = ""
        if suspension and suspension.node == node.name:
            sign, style = "»", "good"
        if stop and stop[1] == node.name and (fault or (suspension and suspension.hits)):
            sign, style = sign or "✗", "error"
        return Row((sign, node.name, node.type, shapes(node), ", ".join(node.inputs)), style)

    def _watch_row(self, place: int) -> Row:
        entry = self.entries[place]
        if isinstance(entry, Hit):
            return Row(("hit", entry.message), "warning")
        return Row((f"watch {entry.id}", f"{entry.condition}, on the {entry.target} of {entry.module}"))

    def _moved(self) -> None:
        self._chosen = None
        self._slice = ""
        self._read_tensor()

    def _read_tensor(self) -> None:
        if not self.nodes:
            return

        def show(found: Tensor | WlabError) -> None:
            self.view.shown = found if isinstance(found, Tensor) else str(found)
            self.view.redraw()

        name, gradient, slot = self._chosen or (self.nodes[self.grid.cursor].name, False, 0)
        read = partial(
            self.session.client.tensor, name, gradient=gradient, slot=slot, previous=self._previous, slice=self._slice
        )
        self.session.connection.read("tensor", read, show, show)

    def on_grid_chosen(self) -> None:
        self.app.simulate_key("enter")

    def action_node(self) -> None:
        self.session.steer(Request("Next node", None, self.session.client.step_node))

    def action_run_to(self) -> None:
        if self.nodes:
            name = self.nodes[self.grid.cursor].name
            self.session.steer(
                Request(f"Run to {name}", None, self.session.client.step_node, {"name": name}), slow=True
            )

    def action_read(self) -> None:
        if self.entries and isinstance(hit := self.entries[self.watches.cursor], Hit):
            self.app.push_screen(Dialog("Hit", hit.message))

    def action_watch(self) -> None:
        def ask(target: str, module: str | None) -> None:
            def add(condition: str) -> None:
                arguments = {"condition": condition, "module": module, "on": target}
                self.session.steer(Request("Watch", None, self.session.client.watch, arguments))

            self.app.push_screen(Prompt(f"Watch the {target} of {module or 'all'}", _CONDITIONS, str, add, "nonfinite"))

        modules = [None, self.nodes[self.grid.cursor].name] if self.nodes else [None]
        choices = [
            (f"The {target} of {module or 'every module'}", partial(ask, target, module))
            for module in modules
            for target in ("activations", "weights", "gradients")
        ]
        self.app.push_screen(Menu("Watch", choices))

    def action_unwatch(self) -> None:
        if self.entries and isinstance(point := self.entries[self.watches.cursor], Watchpoint):
            self.session.steer(Request("Remove the watchpoint", None, self.session.client.unwatch, {"ids": [point.id]}))

    def action_choose(self) -> None:
        if not self.nodes:
            return

        def show(name: str, gradient: bool, slot: int) -> None:
            self._chosen = (name, gradient, slot)
            self._slice = ""
            self._read_tensor()

        node = self.nodes[self.grid.cursor]
        choices = [(f"Output {i}", partial(show, node.name, False, i)) for i in range(len(node.outputs))]
        for name in node.parameters:
            choices.append((name, partial(show, name, False, 0)))
            choices.append((f"Gradient of {name}", partial(show, name, True, 0)))
        self.app.push_screen(Menu(f"Tensors of {node.name}", choices))

    def action_ago(self) -> None:
        self._previous = not self._previous
        self._read_tensor()

    def action_slice(self) -> None:
        def read(text: str) -> str:
            arrays.parse_slice(text)
            return text

        def show(text: str) -> None:
            self._slice = text
            self._read_tensor()

        self.app.push_screen(Prompt("Slice", "As in NumPy: 0,2:5. Leave it empty for all.", read, show, self._slice))
