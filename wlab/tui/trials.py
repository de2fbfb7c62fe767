"""`T` in the dashboard: the next edit is tried, and not applied."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from wlab.client.formatting import trial_notes, trial_rows
from wlab.client.results import Trial
from wlab.errors import WlabError
from wlab.tui.operations import one_whole_number
from wlab.tui.widgets.dialogs import Confirm, Prompt

if TYPE_CHECKING:
    from wlab.tui.app import Dashboard

_EDITS = "freeze unfreeze lr zero reinit override prune grow sort deny allow relabel set".split()


class Trials:
    def __init__(self, board: "Dashboard") -> None:
        self._board = board
        self.steps: int | None = None  # set while the next edit is to be tried

    def ask(self) -> None:
        if self.steps is not None:
            return self._arm(None)
        hint = "Your next edit is tried: the run takes this many steps without it and with it, and goes back."
        self._board.push_screen(Prompt("Try an edit", hint, one_whole_number, self._arm, "100"))

    def _arm(self, steps: int | None) -> None:
        self.steps = steps
        self._board.notice.clear()

    def takes(self, title: str, call: Callable[..., Any], apply: Callable[[], object]) -> bool:
        """Start a trial of this request, if one is wanted and it is an edit. `apply` makes it for real."""
        if self.steps is None or not isinstance(call, partial) or call.func.__name__ not in _EDITS:
            return False
        board, steps, self.steps = self._board, self.steps, None

        def progress(done: int, total: int) -> None:
            text = f"Trying {title}: {done:,} of {total:,} steps. p ends it."
            board.connection.deliver(lambda: board.notice.say("pending", text))

        def finished(trial: Trial) -> None:
            board.pending -= 1
            board.notice.clear()
            rows = [("", "without", "with it", "change"), *trial_rows(trial)]
            table = [f"{name:<22.22}{old:>15}{new:>15}{change:>12}" for name, old, new, change in rows]
            body = [trial.message, "", *table, "", *trial_notes(trial), "Apply the edit now?"]
            board.push_screen(Confirm(title, "\n".join(body), apply))

        def failed(error: WlabError) -> None:
            board.pending -= 1
            board.notice.say("refused", str(error))

        def edit(client: Any) -> None:
            getattr(client, call.func.__name__)(*call.args, **call.keywords)

        board.pending += 1
        board.notice.say("pending", f"Trying {title}")
        board.connection.send(
            partial(board.connection.client.try_edit, edit, steps, progress=progress), finished, failed, slow=True
        )
        return True
