"""The Model pane: layers, their neurons, and the operations on them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab import where
from wlab.client.dashboard_reads import NeuronTable
from wlab.client.results import Layer, Reply
from wlab.errors import WlabError
from wlab.operations import OPERATIONS, Operation
from wlab.text import count
from wlab.tui.layer_tree import Node
from wlab.tui.operations import MENU, MenuEntry, Selection, shrink_arguments
from wlab.tui.panes.base import TablePane
from wlab.tui.request import Request, weight_request
from wlab.tui.session import Session
from wlab.tui.widgets import neuron_rows
from wlab.tui.widgets.dialogs import Menu, Prompt
from wlab.tui.widgets.grid import Grid, Row
from wlab.tui.widgets.layer_list import LayerList
from wlab.tui.widgets.neuron_views import HeatMap, WeightsView

_SHRINK_HINT = "As for `wlab shrink`: --flops or --params, and --steps, --max-drop, --keep, --round or --uniform."
_TRIAL_LAYOUT = -1  # the layout version of the model while an edit is being tried
_STALE = -1  # stands for the layout version of marks that cannot be followed through a change of layout


class ModelPane(TablePane):
    TITLE = "Model"
    ABOUT = (
        "An operation applies to the marked neurons; with none, to the one under the cursor, or to the whole layer "
        "or block while the list of layers has the focus."
    )
    EXAMPLES = "dead, or trigger_rate < 0.05 and not frozen"
    STEERING = ("operate", "operations", "shrink")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "mark", "Mark", tooltip="Mark or unmark the neuron"),
        Binding("a", "mark_all", "All", tooltip="Mark every neuron in the table"),
        Binding("d", "mark_dead", "Mark dead", tooltip="Mark the layer's dead neurons"),
        Binding("r", "operate('reinit')", "Revive", tooltip="Reinitialise, which revives dead neurons"),
        Binding("f", "operate('freeze')", "Freeze"),
        Binding("u", "operate('unfreeze')", "Unfreeze"),
        Binding("x", "operate('prune')", "Prune"),
        Binding("X", "shrink", "Shrink", tooltip="Shrink the whole model to a share of its size"),
        Binding("g", "operate('grow')", "Grow"),
        Binding("l", "operate('rate')", "Set a learning rate factor", show=False),
        Binding("z", "operate('zero')", "Zero", show=False),
        Binding("o", "operations", "More", tooltip="Choose among all the operations"),
        Binding("slash", "filter", "Filter", tooltip="Filter the neurons, or in a tree of layers search it"),
        Binding("right", "fold(True)", "Open the block", show=False),
        Binding("left", "fold(False)", "Fold the block, or go to the block around it", show=False),
        Binding("s", "sort", "Sort", tooltip="Sort the table, and shade the heat map by that column"),
        Binding("R", "arrange", "Sort and filter again, by the latest values", show=False),
        Binding("w", "weights", "Histogram", tooltip="Show the weights as a histogram, or as a picture"),
        Binding("enter", "enter", "Go to the layer's neurons", show=False),
        Binding("escape", "back", "Drop the marks, then the filter; then back to the layers", show=False),
    ]

    def __init__(self, session: Session, *, id: str) -> None:
        super().__init__(session, id=id)
        self.listed: list[Layer] = []
        self.table: NeuronTable | None = None  # of the layer under the cursor; None while it is loading
        self.neuron = self._shown_layer = 0
        self._ids = np.arange(0)  # the table's rows. They keep their order while the values refresh
        self._marks_version: int | None = None
        self._own_layout = False  # whether this dashboard caused the next change of layout
        self.layer_grid = LayerList(id="layers")
        self.grid = Grid("Neurons", neuron_rows.COLUMNS, self._neuron_row, id="neurons")
        self.heat = HeatMap(self._picked)
        self.weights = WeightsView()
        self.layer_grid.moved = self._layer_moved
        self.grid.moved = self._neuron_moved

    def compose(self) -> ComposeResult:
        yield from (self.layer_grid, self.heat, self.grid, self.weights)

    @property
    def node(self) -> Node | None:
        return self.layer_grid.node

    @property
    def current(self) -> Layer | None:
        """The layer whose neurons are listed. For a block, that is its first."""
        node = self.node
        return next((x for x in (node.layer, *node.inside) if x and x.id >= 0), None) if node else None

    @property
    def fields(self) -> Sequence[str]:
        return list(self.table.columns) if self.table else where.NEURON_FIELDS

    # Reading

    def update(self, *, routine: bool) -> bool:
        connection = self.session.connection
        read = partial(self.session.client.layers, all=True)
        asked = connection.read("layers", read, self._show_layers, self.session.read_failed, routine=routine)
        return self._read_neurons(routine=routine) and asked

    def _show_layers(self, layers: list[Layer]) -> None:
        first = not self.listed
        self.listed = [layer for layer in layers if layer.id >= 0]
        if not self.listed:
            self.layer_grid.empty = self.grid.empty = "The model has no layers that wlab knows."
        self.layer_grid.show(layers)
        if first and self.listed:
            self._shown_layer = self.current.id if self.current else -1
            self.on_resize()
            self.grid.empty = "Loading..."
            self._read_neurons(routine=False)

    def on_resize(self) -> None:
        """The upper panels get what the layers and the widest heat map need, up to two fifths, or more for a tree."""
        widest = max((layer.neurons or 0 for layer in self.listed), default=0)
        needed = 2 + max(len(self.listed), -(-2 * widest // max(1, self.size.width // 3)), 4)
        share = 0.4 if self.layer_grid.layer_tree.is_flat else 0.6
        self.styles.grid_rows = f"{max(3, min(needed, round(share * self.size.height)))} 1fr"

    def _read_neurons(self, *, routine: bool) -> bool:
        connection = self.session.connection
        if (layer := self.current) is None or not connection.reopens_streams:
            self.grid.empty = "There are no neurons here." if layer is None else "Only a live run lists its neurons."
            self.grid.heading, self.grid.note = "Neurons", ""
            self.grid.place(0, 0)
            return True
        show = partial(self._show_neurons, layer.id, routine)
        return connection.read(
            "neurons", lambda: connection.reads.neurons(layer.id), show, self.session.read_failed, routine=routine
        )

    def _show_neurons(self, layer: int, routine: bool, table: NeuronTable) -> None:
        if self.current is None or layer != self.current.id:
            return
        if table.layout_version == _TRIAL_LAYOUT and self.table is not None:
            return  # the marks and the cursor stay with the run's own model
        old, self.table = self.table, table
        size = len(table.columns["id"])
        moved = old is not None and (old.layout_version != table.layout_version or len(old.columns["id"]) != size)
        if old and moved:
            self._follow(old, table)
        if moved or not routine:
            self._own_layout = False
        self.neuron = min(self.neuron, size - 1)
        self._lay_out(anew=old is None or moved or not routine or not len(self._ids))

    def _follow(self, old: NeuronTable, new: NeuronTable) -> None:
        """Keep the cursor and marks on their neurons after a change of layout. An edit of old marks is refused."""
        places = {key: i for i, key in enumerate(new.keys or ())}
        now = {i: places[key] for i, key in enumerate(old.keys or ()) if key in places}
        lost = self.neuron not in now
        self.neuron = now.get(self.neuron, self.neuron)
        if new.keys is None:
            self._marks_version = _STALE
        elif self.marks:
            self.marks = {now[i] for i in self.marks if i in now} or self.marks
        latest = self.session.notices.latest
        if (lost or self.marks) and not self._own_layout and not (latest and latest.kind in ("pending", "refused")):
            problem = (
                "Your marks are out of date: Esc drops them." if self.marks else "The cursor is on another neuron now."
            )
            self.session.notices.show("hint", f"The model's layout was changed. {problem}")

    def _lay_out(self, *, anew: bool, to_top: bool = False) -> None:
        if self.table is None:
            return
        columns = self.table.columns
        if anew:
            self._ids = where.select(columns, self.condition, *self.order)
            places = np.flatnonzero(self._ids == self.neuron)
            if to_top:
                row = 0
            elif len(places):
                row = int(places[0])
            else:
                row = min(self.grid.cursor, len(self._ids) - 1)
            self.grid.count = len(self._ids)
            self.grid.cursor = max(0, row)
            if len(self._ids):
                self.neuron = int(self._ids[row])
        self.grid.empty = "No neuron matches. Esc shows all."
        self.grid.sorted_by = self.order
        self.heat.columns = columns
        self.heat.statistic = "trigger_rate" if self.order[0] in ("id", *where.FLAGS) else self.order[0]
        self._show_cursor()

    def relist(self) -> None:
        self._lay_out(anew=True, to_top=True)
        self.screen.set_focus(self.grid)

    def action_arrange(self) -> None:
        self.update(routine=False)

    def _show_cursor(self) -> None:
        self.show_marks()
        if layer := self.current:

            def failed(error: WlabError) -> None:
                self.weights.show(None, str(error))

            read = partial(self.session.client.weights, layer.id, [self.neuron])
            self.session.connection.read("weights", read, self.weights.show, failed)

    def show_marks(self) -> None:
        if self.table and self.current:
            self.grid.heading = f"Neurons of {self.current.name or self.current.id}"
            self.grid.note = self.summary(len(self._ids), len(self.table.columns["id"]))
        self.heat.cursor = self.neuron
        self.heat.marks = self.marks
        self.grid.redraw()
        self.heat.redraw()

    def _neuron_row(self, place: int) -> Row | None:
        if self.table is None:
            return None
        neuron = int(self._ids[place])
        return neuron_rows.row(self.table, neuron, marked=neuron in self.marks)

    # Moving and marking

    def _neuron_moved(self) -> None:
        if self.table and len(self._ids):
            self.neuron = int(self._ids[self.grid.cursor])
            self._show_cursor()

    def _layer_moved(self) -> None:
        if (layer := self.current.id if self.current else -1) != self._shown_layer:
            self._shown_layer = layer
            self.table = None
            self.marks = set()
            self.neuron = self.grid.cursor = 0
            self._read_neurons(routine=False)

    def forget(self) -> None:
        self.listed = []
        self.table = None
        self.marks = set()
        self.condition = None
        self.neuron = self._shown_layer = 0
        self.layer_grid.forget()
        self.grid.place(0, 0)

    def on_grid_chosen(self) -> None:
        self.action_enter()

    def on_grid_sort_asked(self, event: Grid.SortAsked) -> None:
        if event.grid is self.grid and event.key in self.fields:
            self.sort_by(event.key)

    def _picked(self, neuron: int) -> None:
        self.neuron = neuron
        if neuron not in self._ids:
            self.condition = None
            self._lay_out(anew=True)
        else:
            self.grid.cursor = int(np.flatnonzero(self._ids == neuron)[0])
            self._show_cursor()

    def action_enter(self) -> None:
        if self.layer_grid.has_focus and self.node and self.node.layer is None:
            self.action_fold(not self.layer_grid.layer_tree.is_open(self.node))
        else:
            self.screen.set_focus(self.grid)

    def action_fold(self, opened: bool) -> None:
        if self.layer_grid.has_focus:
            self.layer_grid.fold(opened=opened)

    def action_filter(self) -> None:
        if self.layer_grid.layer_tree.is_flat or not self.layer_grid.has_focus:
            return super().action_filter()
        hint = "Part of a layer's name or type, in which * stands for anything. Leave it empty to show all."
        self.app.push_screen(
            Prompt("Search the layers", hint, str, self.layer_grid.search, self.layer_grid.layer_tree.search)
        )
        return None

    def action_back(self) -> None:
        if self.layer_grid.has_focus and self.layer_grid.layer_tree.search:
            self.layer_grid.search("")
            return
        if not self.marks and not self.condition:
            self.screen.set_focus(self.layer_grid)
        super().action_back()

    def action_weights(self) -> None:
        self.weights.histogram = not self.weights.histogram
        self.weights.redraw()

    def _mark(self, marks: set[int]) -> None:
        assert self.table
        self.marks = marks
        self._marks_version = self.table.layout_version
        self.show_marks()

    def _current_marks(self) -> set[int]:
        return self.marks if self.table and self._marks_version == self.table.layout_version else set()

    def action_mark(self) -> None:
        if self.layer_grid.has_focus:
            self.screen.set_focus(self.grid)
        elif self.table and len(self._ids):
            self._mark(self._current_marks() ^ {self.neuron})
            if self.grid.has_focus:
                self.grid.action_move(1)

    def action_mark_all(self) -> None:
        if self.table:
            listed = set(self._ids.tolist())
            self._mark(set() if listed == self._current_marks() else listed)

    def action_mark_dead(self) -> None:
        if self.table is None or self.current is None:
            return
        if "dead" not in self.table.columns:
            return self.session.notices.show(
                "hint", "This server does not report dead neurons. Filter by trigger_rate."
            )
        self._mark(set(np.flatnonzero(self.table.columns["dead"]).tolist()))
        advice = " r revives them, and x prunes them." if self.marks and not self.session.readonly else ""
        self.session.notices.show(
            "hint", f"Marked {count(len(self.marks), 'dead neuron')} in layer {self.current.id}.{advice}"
        )

    # Operating

    def _block(self) -> Selection | None:
        """What the cursor is on, if that is a block or a norm, and the list of layers has the focus."""
        node = self.node
        if self.layer_grid.has_focus and not self.marks and node and (node.layer is None or node.layer.id < 0):
            return Selection(f"name:{node.path}", None, None)
        return None

    def selection(self) -> Selection | None:
        if block := self._block():
            return block
        if self.table is None or self.current is None:
            return None
        if self.marks:
            return Selection(self.current.id, sorted(self.marks), self._marks_version)
        if self.layer_grid.has_focus or len(self._ids):
            return Selection(
                self.current.id, None if self.layer_grid.has_focus else [self.neuron], self.table.layout_version
            )
        return None

    def more_commands(self) -> list[tuple[str, Callable[[], object]]]:
        if self.session.readonly:
            return []
        selection = self.selection()
        return [(entry.label, partial(self._begin, entry, selection)) for entry in MENU.values()]

    def action_operations(self) -> None:
        self.app.push_screen(Menu(f"Operations on {self.selection() or 'nothing'}", self.more_commands()))

    def action_shrink(self) -> None:
        def send(arguments: dict[str, Any]) -> None:
            request = Request("Shrink the model", OPERATIONS["shrink"], client.shrink, arguments)
            self.session.steer(request, preview=True, slow=True)

        client, status = self.session.client, self.session.status
        if status and status.shrink:
            self.session.steer(Request("End the shrink", OPERATIONS["end_shrink"], client.cancel_shrink), preview=True)
        else:
            self.app.push_screen(
                Prompt("Shrink the model", _SHRINK_HINT, shrink_arguments, send, "--flops 50% --steps 200")
            )

    def action_operate(self, name: str) -> None:
        self._begin(MENU[name], self.selection())

    def _begin(self, entry: MenuEntry, selection: Selection | None) -> None:
        notices = self.session.notices
        if not entry.uses_selection and self.current and self.table and not self._block():
            selection = Selection(self.current.id, None, self.table.layout_version)
        if selection is None:
            notices.show("refused", "No neuron is selected." if self.table else "The layer is still loading.")
        elif selection.layout_version == _STALE:  # this server cannot check a layout version itself
            self._drop_marks()
            notices.show("refused", "The layer's layout has changed since these neurons were marked. Mark them again.")
        else:
            self._ask(entry, selection, {})

    def _ask(self, entry: MenuEntry, selection: Selection, answers: dict[str, Any]) -> None:
        """Ask the entry's next question. Once all are answered, send the request."""
        title = f"{entry.title}: {selection}"
        if len(answers) < len(entry.questions):
            question = entry.questions[len(answers)]

            def answered(value: Any) -> None:
                self._ask(entry, selection, answers | {question.argument: value})

            self.app.push_screen(Prompt(title, question.text, question.parse, answered))
            return

        def refused() -> None:
            if self.table and selection.layout_version != self.table.layout_version:
                self._drop_marks()

        request = weight_request(
            self.session.client,
            title,
            entry.operation,
            layer=selection.layer,
            neurons=selection.neurons,
            layout_version=selection.layout_version,
            **answers,
        )
        applied = partial(self._applied, entry.operation, selection)
        self.session.steer(request, preview=entry.needs_preview, applied=applied, refused=refused)

    def _drop_marks(self) -> None:
        self.marks = set()
        self.show_marks()

    def _applied(self, operation: Operation, selection: Selection, reply: Reply) -> None:
        if not self.current or self.current.id != selection.layer:
            return
        if operation.changes_shapes and reply.changed:
            self._own_layout = self.table is not None and self.table.layout_version == selection.layout_version
            self._drop_marks()
        elif selection.neurons == sorted(self.marks):  # keep marks that were made while the edit was pending
            self._drop_marks()
