"""The list of layers, which for a large model is a tree that folds and can be searched."""

from collections.abc import Sequence

from wlab.client.results import Layer
from wlab.tui.layer_tree import LayerTree, Node
from wlab.tui.widgets import layer_rows
from wlab.tui.widgets.grid import Grid


class LayerList(Grid):
    def __init__(self, *, id: str) -> None:
        super().__init__("Layers", layer_rows.FLAT, lambda place: layer_rows.row(self.layer_tree, place), id=id)
        self.layer_tree = LayerTree()

    @property
    def node(self) -> Node | None:
        """The one under the cursor."""
        rows = self.layer_tree.rows
        return rows[min(self.cursor, len(rows) - 1)] if rows else None

    def show(self, layers: Sequence[Layer]) -> None:
        self.layer_tree.show(layers)
        self.columns = layer_rows.FLAT if self.layer_tree.is_flat else layer_rows.TREE
        self.place(self.cursor, len(self.layer_tree.rows))

    def forget(self) -> None:
        self.layer_tree = LayerTree()
        self.place(0, 0)

    def fold(self, *, opened: bool) -> None:
        """Open or fold the block under the cursor. With nothing to fold, the cursor goes to the block around it."""
        tree, row = self.layer_tree, self.cursor
        if (node := self.node) is None:
            return
        if node.children and tree.is_open(node) != opened and not tree.search:
            tree.fold(node, opened=opened)
        elif not opened:
            row = tree.parent_of(row)
        self.place(row, len(tree.rows))
        self.moved()

    def search(self, text: str) -> None:
        """The cursor goes to the first layer that is found. When the search ends, it stays on its layer."""
        tree, was_at = self.layer_tree, self.node
        if not text.strip() and was_at:
            above = self.cursor
            while above != (above := tree.parent_of(above)):
                tree.fold(tree.rows[above], opened=True)
        tree.find(text)
        found = (row for row, node in enumerate(tree.rows) if (node.layer if tree.search else node is was_at))
        self.note = f"/{tree.search}" if tree.search else ""
        self.empty = "No layer matches. Esc shows all."
        self.place(next(found, 0), len(tree.rows))
        self.moved()
