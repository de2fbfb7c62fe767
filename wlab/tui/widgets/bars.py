"""What is always in view: the run's state, the tabs, the latest notice, and the keys."""

from collections.abc import Sequence

from textual import events

from wlab.client.formatting import short_count, shrink_progress
from wlab.client.results import Fault, Status
from wlab.text import printable
from wlab.tui.notices import Notice
from wlab.tui.session import Session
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
    "ended": ("■ ended", "dim"),
    "killed": ("■ killed", "error"),
    "running": ("● running elsewhere", "good"),
}
_NOTICES = {
    "pending": ("… pending: ", "warning"),
    "applied": ("✓ ", "good"),
    "refused": ("✗ refused: ", "error"),
    "problem": ("✗ ", "error"),
    "hint": ("» ", "train"),
    "news": ("! ", "warning"),
    "welcome": ("» ", "train"),
}
_NOTICE_LINES = 3
# The key bar leaves these out on a narrow screen, if the pane has many keys of its own.
_OPTIONAL_ACTIONS = ("step", "evaluate", "checkpoint", "try")


def _bar(share: float, width: int = 8) -> str:
    filled = round(share * width)
    return "▰" * filled + "▱" * (width - filled)


class StatusBar(Canvas):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def draw(self, width: int, height: int) -> list[Line]:
        now = self.session.status
        if self.session.connection_error:
            state, style = "✗ disconnected", "error reverse"
        elif now is None:
            state, style = "… connecting", "dim"
        else:
            state, style = _STATES.get(now.state or "", ("● connected", "good"))
        facts = self._facts(now, wide=width >= 110) if now else []
        line: Line = [(" ", ""), (state, f"{style} bold"), *((f"  {fact}", "") for fact in facts)]
        name = printable(now.run if now else self.session.client.address)
        name_width = min(width_of([(name, "")]), max(6, width - width_of(line) - 1))
        return [[(fit(name, name_width) + " ", "bold"), *line]]

    def _facts(self, now: Status, *, wide: bool) -> list[str]:
        if now.step is None:  # a server with only ExperimentService
            facts = []
            if self.session.run_log.curves:
                facts.append(f"{self.session.run_log.steps()[1]:,.0f} samples seen")
            if now.steps_left is not None:
                facts.append(f"{now.steps_left:,} steps left")
        elif now.steps_left is None:
            facts = [f"step {now.step:,}"]
            if now.epoch is not None and (now.train_samples or not now.tokens_seen):
                facts.append(f"epoch {now.epoch:,}")
        else:
            total = now.step + now.steps_left
            share = now.step / total if total else 1.0
            facts = [f"step {now.step:,}/{total:,}", f"{_bar(share, 16 if wide else 5)} {int(100 * share)}%"]
        if now.tokens_seen:
            facts.append(f"{short_count(now.tokens_seen)} tokens")
        elif now.samples_per_second is not None and not self.session.connection_error and not now.fault:
            unit = " samples/s" if wide or now.steps_left is None else "/s"
            facts.append(f"{now.samples_per_second:,.0f}{unit}")
        if now.lr is not None:
            facts.append(f"lr {now.lr:.3g}")
        if wide and now.parameters is not None:
            facts += [f"batch {now.batch_size}", f"{now.parameters:,} parameters", f"branch {now.branch}"]
        return facts


class _Clickable(Canvas):
    """Keeps, for each line, where each clickable piece ends and the key that it stands for."""

    spans: list[list[tuple[int, str]]]

    def on_click(self, event: events.Click) -> None:
        if event.y >= len(self.spans):
            return
        for end, key in self.spans[event.y]:
            if event.x < end:
                return self.app.simulate_key(key)


class TabBar(_Clickable):
    def __init__(self, session: Session, titles: Sequence[str]) -> None:
        super().__init__()
        self.session = session
        self._titles = titles
        self._selected = 0

    def select(self, index: int) -> None:
        self._selected = index
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        line: Line = []
        self.spans = [[]]
        for index, title in enumerate(self._titles):
            key = str(index + 1)
            if index == self._selected:
                line.append((f"[{key} {title}]", "train bold reverse"))
            else:
                line.append((f" {key} {title} ", ""))
            if width >= 96:
                line.append((" ", ""))
            self.spans[0].append((width_of(line), key))
        right = self.session.client.address
        if self.session.readonly:
            right = f"read-only  {right}"
        if len(right) >= width - width_of(line):
            right = "read-only" if self.session.readonly else f":{right.rpartition(':')[2]}" * (":" in right)
        return [[*line, (fit(right, width - width_of(line), right=True), "dim")]]


class KeyBar(_Clickable):
    """The keys that apply where the focus is, on as many lines as they need."""

    pane_can_steer = False

    def draw(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = [[]]
        self.spans = [[]]
        shown = {b.binding.action: b.binding for b in reversed(self.screen.active_bindings.values()) if b.binding.show}
        cramped = width < 110 and len(shown) > 16 and self.pane_can_steer
        for binding in reversed(shown.values()):
            if cramped and binding.action in _OPTIONAL_ACTIONS:
                continue
            key = self.app.get_key_display(binding)
            piece = [(key, "eval bold"), (f" {binding.description}", ""), ("  ", "")]
            if width_of(lines[-1]) + width_of(piece[:2]) > width:
                lines.append([])
                self.spans.append([])
            lines[-1] += piece
            self.spans[-1].append((width_of(lines[-1]), binding.key))
        self.styles.height = len(lines)
        return [line[:-1] for line in lines]


class NoticeBar(Canvas):
    """Shows a lost connection, a fault or an armed trial for as long as it lasts, and under it the latest notice."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def notices(self) -> list[Notice]:
        session = self.session
        notices = []
        if session.connection_error:
            notices.append(Notice("problem", f"{session.connection_error} Reconnecting..."))
        elif session.status and (fault := session.status.fault):
            notices.append(Notice("problem", f"{fault.message}{self._keys_for(fault)}\n{fault.frames}".rstrip()))
        elif session.status and (suspension := session.status.suspension):
            notices.append(Notice("problem" if suspension.hits else "hint", suspension.message))
        if session.status and session.status.shrink and not session.connection_error:
            notices.append(Notice("hint", f"Shrinking: {shrink_progress(session.status.shrink)}."))
        if session.trial_steps is not None:
            notices.append(
                Notice("hint", f"Your next edit is tried for {session.trial_steps:,} steps. T cancels that.")
            )
        if session.notices.latest:
            notices.append(session.notices.latest)
        return notices

    def _keys_for(self, fault: Fault) -> str:
        if self.session.readonly:
            return ""
        if fault.samples:
            return " p resumes, K skips the batch, D denies the samples."
        return " p resumes, K skips the batch."

    def draw(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = []
        for kind, text in self.notices():
            sign, style = _NOTICES[kind]
            parts = wrap(sign + " ".join(text.split("\n")), width)
            if len(parts) > _NOTICE_LINES:
                more = " (v shows all)"
                parts[_NOTICE_LINES - 1 :] = [fit(" ".join(parts[_NOTICE_LINES - 1 :]), width - len(more)) + more]
            lines += [[(part, style)] for part in parts]
        self.styles.height = max(1, len(lines))
        return lines

    async def on_click(self) -> None:
        await self.run_action("app.view_notice")
