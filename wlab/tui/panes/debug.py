"""The Debug pane: the graph, watchpoints and their hits, and the tensors of the node under the cursor."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab import arrays
from wlab.client.results import Hit, Node, Tensor, Watchpoint
from wlab.client.tensor_formatting import shapes, tensor_lines
from wlab.errors import NoServer, WlabError
from wlab.tui.panes.base import Pane
from wlab.tui.widgets.canvas import Canvas, Line, wrap
from wlab.tui.widgets.dialogs import Dialog, Menu, Prompt
from wlab.tui.widgets.grid import Column, Grid, Row

_NODES = (
    *(Column("here", "", 1), Column("name", "node", left=True), Column("type", "type", left=True, spare=1)),
    *(Column("output", "output", spare=2), Column("inputs", "inputs", left=True, spare=3)),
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
        lines += [[(part, "")] for line in rest for part in (wrap(line, width) if line.startswith("min") else [line])]
        return lines + [[(line, "dim")] for note in found.notes for line in wrap(note, width)]


class DebugPane(Pane):
    TITLE = "Debug"
    ABOUT = "» marks the node after which the step is suspended. p goes on, and n finishes the step."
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

    def __init__(self, *, id: str) -> None:
        super().__init__(id=id)
        self.nodes: list[Node] = []
        self.entries: list[Watchpoint | Hit] = []
        self._chosen: tuple[str, bool, int] | None = None  # a name, whether its gradient, and a slot
        self._previous, self._slice = False, ""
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
        self.nodes, self.entries, self._chosen = [], [], None
        self.grid.place(0, 0)
        self.watches.place(0, 0)

    def update(self, *, routine: bool) -> bool:
        connection, client = self.board.connection, self.board.connection.client

        def read() -> tuple[list[Node], list[Watchpoint | Hit]]:
            return client.graph(), [*client.watchpoints(), *reversed(client.hits())]

        return connection.read("debug", read, partial(self._show, routine), self._failed, routine=routine)

    def _failed(self, error: WlabError) -> None:
        if not isinstance(error, NoServer):
            self.grid.empty = self.watches.empty = str(error)
            self.forget()

    def _stop(self) -> tuple[int, str | None] | None:
        """The step and the module at which the run stands, suspended or at a fault."""
        status = self.board.status
        if status and status.suspension:
            return status.suspension.step, next((hit.module for hit in status.suspension.hits), status.suspension.node)
        return (status.fault.step, status.fault.module) if status and status.fault else None

    def _show(self, routine: bool, found: tuple[list[Node], list[Watchpoint | Hit]]) -> None:
        (self.nodes, self.entries), stop, cursor = found, self._stop(), self.grid.cursor
        names = [node.name for node in self.nodes]
        state = self.board.status and self.board.status.state
        if (stop, state) != self._followed and stop and stop[1] in names:
            cursor, self._chosen = names.index(stop[1]), None
        self._followed, self.watches.empty = (stop, state), "None yet. w adds a watchpoint."
        self.grid.place(cursor, len(names))
        self.watches.place(self.watches.cursor, len(self.entries))
        if not routine or not self.board.status or self.board.status.state != "training":  # it may cost a forward pass
            self._read_tensor()

    def _node_row(self, place: int) -> Row:
        node, stop, status = self.nodes[place], self._stop(), self.board.status
        here = bool(status and status.suspension and status.suspension.node == node.name)
        bad = bool(
            status
            and stop
            and stop[1] == node.name
            and (status.fault or (status.suspension and status.suspension.hits))
        )
        cells = ("»" if here else "✗" * bad, node.name, node.type, shapes(node), ", ".join(node.inputs))
        return Row(cells, "error" if bad else "good" * here)

    def _watch_row(self, place: int) -> Row:
        entry = self.entries[place]
        if isinstance(entry, Hit):
            return Row(("hit", entry.message), "warning")
        return Row((f"watch {entry.id}", f"{entry.condition}, on the {entry.target} of {entry.module}"))

    def _moved(self) -> None:
        self._chosen, self._slice = None, ""
        self._read_tensor()

    def _read_tensor(self) -> None:
        if not self.nodes:
            return

        def show(found: Tensor | WlabError) -> None:
            self.view.shown = found if isinstance(found, Tensor) else str(found)
            self.view.redraw()

        connection, (name, gradient, slot) = (
            self.board.connection,
            self._chosen or (self.nodes[self.grid.cursor].name, False, 0),
        )
        options = {"gradient": gradient, "slot": slot, "previous": self._previous, "slice": self._slice}
        connection.read("tensor", partial(connection.client.tensor, name, **options), show, show)  # type: ignore[arg-type]

    def on_grid_chosen(self) -> None:
        self.app.simulate_key("enter")

    def action_node(self) -> None:
        self.board.steer("Next node", self.board.connection.client.step_node)

    def action_run_to(self) -> None:
        if self.nodes:
            name = self.nodes[self.grid.cursor].name
            self.board.steer(f"Run to {name}", partial(self.board.connection.client.step_node, name), slow=True)

    def action_read(self) -> None:
        if self.entries and isinstance(hit := self.entries[self.watches.cursor], Hit):
            self.app.push_screen(Dialog("Hit", hit.message))

    def action_watch(self) -> None:
        def ask(target: str, module: str | None) -> None:
            def add(condition: str) -> None:
                self.board.steer("Watch", partial(self.board.connection.client.watch, condition, module, on=target))

            self.app.push_screen(Prompt(f"Watch the {target} of {module or 'all'}", _CONDITIONS, str, add, "nonfinite"))

        modules = [None, *(node.name for node in self.nodes[self.grid.cursor :][:1])]
        choices = [
            (f"The {target} of {module or 'every module'}", partial(ask, target, module))
            for module in modules
            for target in ("activations", "weights", "gradients")
        ]
        self.app.push_screen(Menu("Watch", choices))

    def action_unwatch(self) -> None:
        if self.entries and isinstance(point := self.entries[self.watches.cursor], Watchpoint):
            self.board.steer("Remove the watchpoint", partial(self.board.connection.client.unwatch, [point.id]))

    def action_choose(self) -> None:
        def show(*chosen: object) -> None:
            self._chosen, self._slice = chosen, ""  # type: ignore[assignment]
            self._read_tensor()

        for node in self.nodes[self.grid.cursor :][:1]:
            choices = [(f"Output {i}", partial(show, node.name, False, i)) for i in range(len(node.outputs))]
            for name in node.parameters:
                choices += [
                    (name, partial(show, name, False, 0)),
                    (f"Gradient of {name}", partial(show, name, True, 0)),
                ]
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
