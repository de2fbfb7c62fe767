"""What is always in view: the run's state, the tabs, the latest notice, and the keys."""

from typing import NamedTuple

from textual import events

from wlab.client.results import Status
from wlab.text import printable
from wlab.tui.widgets.canvas import Canvas, Line, fit, width_of, wrap

_STATES = {
    "training": ("▶ training", "good"),
    "paused": ("‖ paused", "warning"),
    "evaluating": ("◆ evaluating", "train"),
    "recovering": ("↻ recovering", "train"),
    "trying": ("⇄ trying an edit", "train"),
    "suspended": ("‖ suspended", "warning reverse"),
    "fault": ("✗ stopped by a fault", "error reverse"),
    "stopped": ("■ stopped", "error"),
}
_NOTICES = {
    "pending": ("… pending: ", "warning"),
    "applied": ("✓ ", "good"),
    "refused": ("✗ refused: ", "error"),
    "problem": ("✗ ", "error"),
    "hint": ("» ", "train"),
}
_NOTICE_LINES = 3
_LESSER = ("step", "evaluate", "checkpoint", "try")  # left off a narrow screen where a pane has many keys of its own


def _bar(share: float, width: int = 8) -> str:
    return "▰" * round(share * width) + "▱" * (width - round(share * width))


class StatusBar(Canvas):
    def draw(self, width: int, height: int) -> list[Line]:
        board, now = self.board, self.board.status
        state = _STATES.get(now.state or "", ("● connected", "good")) if now else ("… connecting", "dim")
        if board.trouble:
            state = "✗ disconnected", "error reverse"
        facts = self._facts(now, wide=width >= 110) if now else []
        line: Line = [(" ", ""), (state[0], f"{state[1]} bold"), *((f"  {fact}", "") for fact in facts)]
        name = printable(now.run if now else board.connection.client.address)
        return [[(fit(name, min(width_of([(name, "")]), max(6, width - width_of(line) - 1))) + " ", "bold"), *line]]

    def _facts(self, now: Status, *, wide: bool) -> list[str]:
        if now.step is None:  # a server with only ExperimentService
            facts = [f"{self.board.record.steps()[1]:,.0f} samples seen"] * bool(self.board.record.curves)
            facts += [] if now.steps_left is None else [f"{now.steps_left:,} steps left"]
        elif now.steps_left is None:
            facts = [f"step {now.step:,}", f"epoch {now.epoch:,}"]
        else:
            total = now.step + now.steps_left
            share = now.step / total if total else 1.0
            facts = [f"step {now.step:,}/{total:,}", f"{_bar(share, 16 if wide else 5)} {int(100 * share)}%"]
        if now.samples_per_second is not None and not self.board.trouble and not now.fault:
            facts.append(f"{now.samples_per_second:,.0f}{' samples' * (wide or now.steps_left is None)}/s")
        facts += [] if now.lr is None else [f"lr {now.lr:.3g}"]
        if wide and now.parameters is not None:
            facts += [f"batch {now.batch_size}", f"{now.parameters:,} parameters", f"branch {now.branch}"]
        return facts


class _Clickable(Canvas):
    """Keeps, for each line, where each clickable piece ends and the key that it stands for."""

    spans: list[list[tuple[int, str]]]

    def on_click(self, event: events.Click) -> None:
        for end, key in self.spans[event.y] if event.y < len(self.spans) else ():
            if event.x < end:
                return self.app.simulate_key(key)


class TabBar(_Clickable):
    def draw(self, width: int, height: int) -> list[Line]:
        line: Line = []
        self.spans = [[]]
        for number, pane in enumerate(self.board.panes, 1):
            here = pane is self.board.pane
            line.append(
                (f"[{number} {pane.TITLE}]", "train bold reverse") if here else (f" {number} {pane.TITLE} ", "")
            )
            line.append((" " * (width >= 96), ""))
            self.spans[0].append((width_of(line), str(number)))
        right = "read-only  " * self.board.readonly + self.board.connection.client.address
        right = right if len(right) <= width - width_of(line) or not self.board.readonly else "read-only"
        return [[*line, (fit(right, width - width_of(line), right=True), "dim")]]


class KeyBar(_Clickable):
    """The keys that apply where the focus is, on as many lines as they need."""

    def draw(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = [[]]
        self.spans = [[]]
        shown = {b.binding.action: b.binding for b in reversed(self.screen.active_bindings.values()) if b.binding.show}
        cramped = width < 110 and len(shown) > 16 and self.board.pane.STEERING
        for binding in (b for b in reversed(shown.values()) if not (cramped and b.action in _LESSER)):
            key = self.app.get_key_display(binding)
            piece = [(key, "eval bold"), (f" {binding.description}", ""), ("  ", "")]
            if width_of(lines[-1]) + width_of(piece[:2]) > width:
                lines.append([])
                self.spans.append([])
            lines[-1] += piece
            self.spans[-1].append((width_of(lines[-1]), binding.key))
        self.styles.height = len(lines)
        return [line[:-1] for line in lines]


class Notice(NamedTuple):
    kind: str
    text: str


class NoticeBar(Canvas):
    """A lost connection or a fault, for as long as it lasts; under it, what became of the last request."""

    latest: Notice | None = None

    def say(self, kind: str, text: str) -> None:
        self.latest = Notice(kind, text)
        self.redraw()

    def clear(self) -> None:
        self.latest = None
        self.redraw()

    def notices(self) -> list[Notice]:
        board, standing = self.board, []
        if board.trouble:
            standing = [Notice("problem", f"{board.trouble} Reconnecting...")]
        elif board.status and (fault := board.status.fault):
            remedy = (
                ""
                if board.readonly
                else " p tries again, K skips the batch" + (", D denies it for good." if fault.samples else ".")
            )
            standing = [Notice("problem", f"{fault.message}{remedy}\n{fault.frames}".rstrip())]
        elif board.status and (suspension := board.status.suspension):
            standing = [Notice("problem" if suspension.hits else "hint", suspension.message)]
        if board.trials.steps is not None:
            standing.append(
                Notice("hint", f"Your next edit is tried for {board.trials.steps:,} steps. T calls that off.")
            )
        return standing + ([self.latest] if self.latest else [])

    def draw(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = []
        for kind, text in self.notices():
            sign, ink = _NOTICES[kind]
            parts = wrap(sign + " ".join(text.split("\n")), width)
            if len(parts) > _NOTICE_LINES:
                more = " (v shows all)"
                parts[_NOTICE_LINES - 1 :] = [fit(" ".join(parts[_NOTICE_LINES - 1 :]), width - len(more)) + more]
            lines += [[(part, ink)] for part in parts]
        self.styles.height = max(1, len(lines))
        return lines

    def on_click(self) -> None:
        self.board.action_view_notice()
