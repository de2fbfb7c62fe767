"""The Data pane: the samples of either split, paged from the server."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from wlab import where
from wlab.client.formatting import duplicates_summary, suspects_summary
from wlab.client.results import Duplicates, Page, Reply, Sample, SampleRecord, Suspect, Suspects, Texts
from wlab.errors import NoServer, WlabError
from wlab.operations import OPERATIONS
from wlab.text import count
from wlab.tui.fixes import fixes_menu
from wlab.tui.operations import one_whole_number
from wlab.tui.panes.base import TablePane
from wlab.tui.panes.review import Review
from wlab.tui.request import Request
from wlab.tui.sample_pages import PAGE, Found, SamplePages, read_cursor_page
from wlab.tui.session import Session
from wlab.tui.widgets import sample_rows
from wlab.tui.widgets.dialogs import Prompt
from wlab.tui.widgets.grid import Grid, Row
from wlab.tui.widgets.sample_views import Caption, Matrix, Picture
from wlab.tui.widgets.text_views import SampleText, WorstTexts

_TEXTS = 20
MAX_MARKS = 100_000
_NEED_CLASSES = ("suspects", "review", "relabel", "matrix")
_ROOMY = 34  # from this height on, the confusion matrix is always shown


class DataPane(TablePane):
    TITLE = "Data"
    ABOUT = "Deny and allow apply to the marked samples. If none is marked, they apply to the one under the cursor."
    EXAMPLES = 'loss > 2 and label == cat, or denied, or relabelled, or source == "cats/*"'
    STEERING = ("deny", "relabel", "score")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("w", "suspects", "Wrong labels?", tooltip="List the labels that are likely wrong"),
        Binding("v", "review", "Review", tooltip="Decide on the likely wrong labels, one after another"),
        Binding("space", "mark", "Mark", tooltip="Mark or unmark the sample"),
        Binding("a", "mark_all", "All", tooltip="Mark every sample in the table"),
        Binding("d", "deny(True)", "Deny", tooltip="Stop training on them"),
        Binding("u", "deny(False)", "Allow", tooltip="Train on them again"),
        Binding("l", "relabel", "Relabel", tooltip="Correct the label of the sample under the cursor"),
        Binding("slash", "filter", "Filter", tooltip="Filter the samples"),
        Binding("s", "sort", "Sort", tooltip="Sort the table"),
        Binding("R", "arrange", "Re-sort", tooltip="Sort and filter again, by the latest values"),
        Binding("o", "origin", "Train/eval", tooltip="Switch between the training and the evaluation data"),
        Binding("b", "batch", "List the samples of a recent step, with their loss in it", show=False),
        Binding("D", "duplicates", "List the samples whose input is that of another", show=False),
        Binding("E", "score", "Score every training sample, without training", show=False),
        Binding("F", "fixes", "Export or import the denials and relabels", show=False),
        Binding("x", "texts", "Texts", tooltip="Show a language model's worst texts, and the table again"),
        Binding("m", "matrix", "Matrix", tooltip="Go to the confusion matrix, and back"),
        Binding("escape", "back", "Leave the matrix; drop the marks, then the filter", show=False),
    ]

    def __init__(self, session: Session, chosen_step: Callable[[], str], *, id: str) -> None:
        super().__init__(session, id=id)
        self._chosen_step = chosen_step
        self.step: int | None = None  # set while the table lists the samples of one step
        self.origin = "train"
        self._pages = SamplePages()
        self._total = 0
        self.suspects: dict[int, Suspect] | None = None  # set while the table lists the suspects
        self.listed: list[int] | None = None  # set while it lists those, or the duplicates
        self._listing = 0  # rises when the rows are listed anew, so that a late page of the old list is dropped
        self._relisting = False
        self.grid = Grid("Train", sample_rows.COLUMNS, self._row, id="samples")
        self.grid.moved = self._moved
        self.caption = Caption()
        self.picture = Picture(id="picture")
        self.sample_text, self.worst = SampleText(id="text"), WorstTexts()
        self.matrix = Matrix()
        self.review = Review(session, self._leave_review)

    def compose(self) -> ComposeResult:
        yield self.grid
        yield Vertical(self.caption, self.picture, self.sample_text, id="sample")
        yield self.matrix
        yield self.worst
        yield self.review

    @property
    def _has_texts(self) -> bool:
        return bool(self.session.status and self.session.status.tokens_seen)

    @property
    def _has_classes(self) -> bool:
        """Or may have: a script shows them in its first step, and an older server or a folder does not say."""
        status = self.session.status
        return status is None or status.classes != 0 or not status.step

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if self.has_class("review"):
            return False
        if action in _NEED_CLASSES and not self._has_classes:
            return False
        if action == "texts":
            return self._has_texts
        if self.has_class("texts") and action not in ("origin", "batch", "back"):
            return False
        return super().check_action(action, parameters)

    def action_texts(self) -> None:
        self.toggle_class("texts")
        self.screen.set_focus(self.worst if self.has_class("texts") else self.grid)
        self.update(routine=False)

    def _read_texts(self, *, routine: bool) -> bool:
        def show(found: Texts | None, problem: str = "") -> None:
            self.worst.texts, self.worst.problem = found, problem
            self.worst.note = self.origin if self.step is None else f"of step {self.step:,}"
            self.worst.redraw()

        if routine and self.worst.top:  # someone is reading
            return True
        call = partial(self.session.client.texts, self.origin, limit=_TEXTS, step=self.step)
        return self.session.connection.read("texts", call, show, lambda error: show(None, str(error)), routine=routine)

    def on_resize(self) -> None:
        roomy = self.size.height >= _ROOMY and not self._has_texts and self._has_classes
        if roomy != self.has_class("roomy"):
            self.set_class(roomy, "roomy")
            self._read_matrix(routine=False)

    @property
    def fields(self) -> Sequence[str]:
        status = self.session.status
        return [f for f in where.SAMPLE_FIELDS if f != "margin" or status is None or status.step is not None]

    @property
    def condition_fields(self) -> Sequence[str]:
        return [*self.fields, "relabelled", "source"] if "margin" in self.fields else self.fields

    @property
    def current(self) -> SampleRecord | None:
        return self._pages.at(self.grid.cursor)

    def _row(self, place: int) -> Row | None:
        if (record := self._pages.at(place)) is None:
            return None
        return sample_rows.row(record, len(self.grid.columns), marked=record.id in self.marks)

    # Reading

    def _query(self, **more: Any) -> Any:
        if self.listed is not None:
            return partial(self._listed_page, self.listed, **more)
        query = {"where": self.condition, "sort": self.order[0], "descending": self.order[1], **more}
        return partial(self.session.connection.reads.samples, self.origin, self.step, **query)

    def _listed_page(self, ids: list[int], limit: int, offset: int = 0, find: int | None = None) -> Found:
        page = Page(self.session.connection.reads.samples_by_id(self.origin, ids[offset : offset + limit]))
        page.total = page.matched = len(ids)
        return page, ids.index(find) if find in ids else None

    def update(self, *, routine: bool) -> bool:
        if self.has_class("review"):
            return True
        if self.has_class("texts"):
            return self._read_texts(routine=routine)
        self.on_resize()
        connection = self.session.connection
        asked = self._read_matrix(routine=routine)
        if not routine or not self.grid.count or self.step is not None:
            return self._list(self.current, routine=routine) and asked
        self._read_missing()
        ids = [record.id for place in self.grid.in_view if (record := self._pages.at(place))]
        call = partial(connection.reads.samples_by_id, self.origin, ids)
        show = partial(self._refresh, self._listing)
        return connection.read("values", call, show, self.session.read_failed, routine=True) and asked

    def _list(self, anchor: SampleRecord | None, *, routine: bool = False) -> bool:
        """List the rows anew. The cursor goes to where `anchor` is now, or else stays on its line."""
        call = partial(read_cursor_page, self._query(limit=PAGE, find=anchor and anchor.id), self.grid.cursor)
        asked = self.session.connection.read(
            "list", call, partial(self._show_list, anchor), self._list_failed, routine=routine
        )
        self._relisting |= asked
        return asked

    def _show_list(self, anchor: SampleRecord | None, listed: tuple[int, Page[SampleRecord]]) -> None:
        self._relisting = False
        if anchor and (now := self.current) and now.id != anchor.id:  # the cursor has moved meanwhile
            self._list(now)
            return
        place, page = listed
        grid = self.grid
        self._listing += 1
        self._pages.clear()
        self._pages.add(place // PAGE, page, place)
        self._total = page.total
        grid.top += place - grid.cursor
        grid.empty = "No sample matches. Esc shows all."
        grid.sorted_by = self.order if self.listed is None else None
        if page:
            grid.columns = sample_rows.columns_for(page)
        grid.place(place, page.matched)
        self.show_marks()
        self._moved()

    def _list_failed(self, error: WlabError) -> None:
        self._relisting = False
        if not isinstance(error, NoServer):
            self._pages.clear()
            self._total = 0
            self.grid.empty = str(error)
            self.grid.note = ""
            self.grid.place(0, 0)
            self._show_sample(None)
            if error.code == "no_sample_ids" and self._has_texts and self.display and not self.has_class("texts"):
                self.action_texts()

    def _read_missing(self) -> None:
        missing = self._pages.first_missing((self.grid.cursor, *self.grid.in_view))
        if missing is not None and self.grid.count and not self._relisting:
            show = partial(self._show_page, self._listing, missing)
            self.session.connection.read(
                "page", self._query(offset=missing * PAGE, limit=PAGE), show, self.session.read_failed
            )

    def _show_page(self, listing: int, number: int, result: Found) -> None:
        if listing == self._listing:
            page, _ = result
            self._pages.add(number, page, self.grid.cursor)
            self.grid.place(self.grid.cursor, max(page.matched, PAGE * number) if page else page.matched)
            self._moved()

    def _refresh(self, listing: int, records: list[SampleRecord]) -> None:
        if listing == self._listing:
            self._pages.refresh(records)
            self.grid.redraw()
            shown, now = self.caption.sample, self.current
            captioned = attrgetter("label", "prediction", "denied")
            if shown and now and captioned(shown.record) != captioned(now):
                self._moved()

    def _read_matrix(self, *, routine: bool) -> bool:
        if not (self.has_class("roomy") or self.has_class("matrix")):
            return True

        def failed(error: WlabError) -> None:
            if not isinstance(error, NoServer):
                self.matrix.confusion = self.matrix.confusion._replace(counts={})
                self.matrix.problem = str(error)
                self.matrix.redraw()

        connection = self.session.connection
        return connection.read(
            "matrix", partial(connection.reads.confusion, self.origin), self.matrix.show, failed, routine=routine
        )

    def _moved(self) -> None:
        self._read_missing()
        if record := self.current:
            connection = self.session.connection
            call = partial(self.session.client.sample, record.id, self.origin)
            connection.read("sample", call, self._show_sample, lambda error: self._show_sample(None, str(error)))
        else:
            self._show_sample(None)

    def _show_sample(self, sample: Sample | None, problem: str = "") -> None:
        self.caption.sample = sample
        self.caption.suspect = self.suspects.get(sample.record.id) if sample and self.suspects else None
        self.caption.redraw()
        self.sample_text.shown = sample.text if sample else None
        self.set_class(self.sample_text.shown is not None, "text")
        self.sample_text.redraw()
        if sample:
            self.picture.show_sample(sample)
        else:
            self.picture.show(problem)

    # Choosing

    def relist(self, listed: list[int] | None = None, heading: str = "") -> None:
        self.listed, self.suspects = listed, None
        self.step = self.step if listed is None and self.origin == "train" else None
        self.grid.heading = heading or self.origin.capitalize()
        if self.step is not None:
            self.grid.heading = f"Step {self.step:,}"
        self.grid.empty = "Loading..."
        self._pages.clear()
        self._listing += 1
        self.grid.place(0, 0)
        if self.has_class("texts"):
            self.worst.top = 0
            self._read_texts(routine=False)
        else:
            self._list(None)
            self._leave_matrix()

    def forget(self) -> None:
        self._pages.clear()
        self.marks = set()
        self.condition = None
        self.suspects = self.listed = self.step = None
        self.grid.heading = self.origin.capitalize()
        if self.has_class("review"):
            self.review.action_leave()
        self._listing += 1
        self.grid.place(0, 0)

    def action_arrange(self) -> None:
        self.update(routine=False)

    def on_grid_sort_asked(self, event: Grid.SortAsked) -> None:
        if event.key in self.fields:
            self.sort_by(event.key)

    def on_matrix_chosen(self, event: Matrix.Chosen) -> None:
        self.filter_by(f"label == {event.label} and prediction == {event.prediction}")

    def action_suspects(self) -> None:
        def show(found: Suspects) -> None:
            sentences = [suspects_summary(found)]
            if found and not self.session.readonly and self.origin == "train":
                sentences.append("v reviews them one by one, and a followed by d denies them all.")
            self.session.notices.show("hint", " ".join([*sentences, *found.notes]))
            if found:
                self._show_listed([suspect.id for suspect in found], "Suspects")
                self.suspects = {suspect.id: suspect for suspect in found}

        if "margin" in self.fields:
            self._read_suspects(show)
        else:  # a server with only ExperimentService
            self.order = ("loss", True)
            self.filter_by("label != prediction and not denied")

    def _read_suspects(self, show: Callable[[Suspects], object]) -> None:
        """They are dropped if the user has turned to the other split meanwhile, where their ids are other samples."""
        origin = self.origin
        call = partial(self.session.client.suspects, origin=origin)
        self.session.connection.read(
            "suspects", call, lambda found: origin == self.origin and show(found), self.session.read_failed
        )

    def _show_listed(self, ids: list[int], heading: str) -> None:
        self.condition, self.marks = None, set()
        self.relist(ids, heading)

    def action_review(self) -> None:
        def begin(suspects: Sequence[Suspect], place: int = 0) -> None:
            if not suspects:
                return self.session.notices.show("hint", "No label looks wrong.")
            self.session.notices.clear()
            self.add_class("review")
            self.review.begin(suspects, self.origin, place)

        if self.suspects:
            return begin(list(self.suspects.values()), self.grid.cursor)
        self._read_suspects(begin)

    def _leave_review(self) -> None:
        self.remove_class("review")
        if self.display:
            self._leave_matrix()
            self.update(routine=False)

    def action_duplicates(self) -> None:
        def show(found: Duplicates) -> None:
            self.session.notices.show("hint", " ".join([duplicates_summary(found), *found.notes]))
            if ids := [member.id for member in found if member.origin == self.origin]:
                self._show_listed(ids, "Duplicates")

        self.session.notices.show("pending", "Reading every sample")
        self.session.connection.send(self.session.client.duplicates, show, self.session.read_failed, slow=True)

    def action_score(self) -> None:
        request = Request("Score the training samples", None, self.session.client.evaluate, {"origin": "train"})
        self.session.steer(request, slow=True)

    def action_fixes(self) -> None:
        self.app.push_screen(fixes_menu(self.app, self.session))

    def action_batch(self) -> None:
        def show(step: int) -> None:
            self.step, self.origin, self.order, self.marks = step, "train", ("loss", True), set()
            self.relist()

        now = self.session.status.step if self.session.status else None
        hint = "Which step? The chart's cursor fills this in."
        self.app.push_screen(
            Prompt("Samples of a step", hint, one_whole_number, show, self._chosen_step() or str(now or ""))
        )

    def action_relabel(self) -> None:
        if self.origin != "train" or not (record := self.current):
            return self.session.notices.show("refused", "Put the cursor on a training sample first.")

        title = f"Relabel sample {record.id}"

        def apply(label: str) -> None:  # wlab's own guess is a number, even if a class has it as its name
            arguments = {"id": record.id, "label": guess if label == shown != "" else label}
            self.session.steer(Request(title, OPERATIONS["relabel"], self.session.client.relabel, arguments))

        likely = (self.suspects or {}).get(record.id)
        guess = likely.likely_label if likely else record.prediction
        shown = "" if guess is None else str(guess)
        hint = "Its class in this run, by number or name. Your files are not touched."
        self.app.push_screen(Prompt(title, hint, str, apply, shown))

    def action_origin(self) -> None:
        self.origin = "eval" if self.origin == "train" else "train"
        self.marks = set()
        self._read_matrix(routine=False)
        self.relist()

    def action_matrix(self) -> None:
        if self.matrix.has_focus:
            return self._leave_matrix()
        self.add_class("matrix")
        self.screen.set_focus(self.matrix)
        self._read_matrix(routine=False)

    def _leave_matrix(self) -> None:
        self.remove_class("matrix")
        self.screen.set_focus(self.grid)

    def action_back(self) -> None:
        if self.matrix.has_focus:
            self._leave_matrix()
        elif self.has_class("texts") and self.step is None:
            self.action_texts()
        elif (self.listed is not None or self.step is not None) and not self.marks:
            self.step = None
            self.relist()
        else:
            super().action_back()

    def show_marks(self) -> None:
        self.grid.note = self.summary(self.grid.count, self._total)
        self.grid.redraw()

    def action_mark(self) -> None:
        if self.grid.has_focus and (record := self.current):
            self.marks ^= {record.id}
            self.show_marks()
            self.grid.action_move(1)

    def action_mark_all(self) -> None:
        def mark(records: Sequence[SampleRecord]) -> None:
            listed = {record.id for record in records}
            self.marks = set() if listed == self.marks else listed
            self.show_marks()

        if self.grid.count > MAX_MARKS:
            self.session.notices.show(
                "refused", f"At most {MAX_MARKS:,} can be marked. Filter first, or use `wlab deny --where`."
            )
        elif (records := self._pages.whole_list(self.grid.count)) is not None:
            mark(records)  # the very rows that are listed
        else:
            listing = self._listing

            def fetched(result: Found) -> None:
                if listing == self._listing:
                    mark(result[0])

            self.session.connection.read("marks", self._query(limit=MAX_MARKS), fetched, self.session.read_failed)

    def action_deny(self, deny: bool) -> None:
        if self.session.connection.busy("marks"):
            return self.session.notices.show("refused", "The samples are still being marked. Press the key again.")
        if self.origin != "train":
            return self.session.notices.show("refused", "Only training samples can be denied. Press o to list them.")
        ids = sorted(self.marks)
        if not ids and self.grid.has_focus and self.current:
            ids = [self.current.id]
        if not ids:
            return self.session.notices.show("refused", "No sample is selected.")

        def applied(reply: Reply) -> None:
            self.marks = set()
            self.show_marks()

        samples = count(len(ids), "sample")
        if deny:
            request = Request(f"Deny {samples}", OPERATIONS["deny"], self.session.client.deny, {"ids": ids})
        else:
            request = Request(f"Allow {samples}", OPERATIONS["allow"], self.session.client.allow, {"ids": ids})
        self.session.steer(request, applied=applied)
