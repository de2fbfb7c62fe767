"""The edits that were made after a round which --max-drop takes back."""

from wlab.engine.control.editing import Editing
from wlab.engine.edits.changes import Change
from wlab.engine.edits.requests import Edit, Shrink
from wlab.engine.history.recovery import edits_since
from wlab.engine.history.run_history import RunHistory
from wlab.errors import Refused
from wlab.storage import queries
from wlab.text import Note, count

_FOR_ANY_SIZE = ("samples", "relabel", "fixes", "settings", "optimizer", "recipe")  # kinds that name no neuron


class LaterEdits:
    def __init__(self, history: RunHistory) -> None:
        """Call this before the undo."""
        self._history = history
        database, path = history.database, history.metrics_log.lineage.path
        last_round = queries.last_shrink_entry(database, path)[0].id
        rows = queries.edits_on(queries.journal(database, "WHERE id > ? ORDER BY id", last_round), path)
        changes = {edit.id: edit.change for edit in edits_since(database, last_round, path)}
        self._edits = [(row, changes[row.id]) for row in rows if row.kind in (*_FOR_ANY_SIZE, "weights")]

    def make_again(self, editing: Editing, checkpoint: int | None) -> list[str]:
        """Returns notes. `checkpoint` has the state that the undo has left."""
        lost = [
            f"edit {row.id} ({row.message.rstrip('.')})"
            for row, change in self._edits
            if row.kind not in _FOR_ANY_SIZE or not _applied(editing, change)
        ]
        notes: list[str] = []
        if kept := len(self._edits) - len(lost):
            notes.append(Note(f"It keeps {count(kept, 'edit')} that came after that step.", "edits_made_again"))
        if lost:
            text = (
                f"Taking back the shrink's last round has also taken back {', '.join(lost)}. "
                f"Checkpoint {checkpoint} has the state from before that."
            )
            self._history.log("warning", text)
            notes.append(Note(text, "edits_taken_back"))
        return notes


def _applied(editing: Editing, change: Change) -> bool:
    try:
        editing.edit(Edit(Shrink()), change)
    except Refused:
        return False
    return True
