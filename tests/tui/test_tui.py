"""The dashboard, driven by key presses against a real server."""

import asyncio
import gc
import os
import re
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
import torch
from harness import ATTENTION, CNN, MLP, WLAB, OnlyExperimentService, command
from sampling import one_in
from textual import events
from textual.screen import ModalScreen

import wlab
from wlab.client.curves import read_curves
from wlab.operations import WEIGHT_OPERATIONS
from wlab.server.port import Access
from wlab.tui.app import Dashboard
from wlab.tui.operations import MENU
from wlab.tui.panes.run import SETTINGS
from wlab.tui.widgets.dialogs import Confirm

DEAD = "model[8].bias.data[[2, 5]] = -50"


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot
        self.charts, self.model, self.data, self.run, *_ = app.panes

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def words(self):
        return " ".join(self.screen.replace("│", " ").split())

    @property
    def notice(self):
        """The kind of the latest notice."""
        latest = self.app.session.notices.latest
        return latest and latest.kind

    @property
    def state(self):
        """The run's state and step, as the dashboard knows them."""
        status = self.app.session.status
        return status.state, status.step

    @property
    def confirming(self):
        return isinstance(self.app.screen, Confirm)

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not (condition in self.words if isinstance(condition, str) else condition()):
            assert time.monotonic() < deadline, f"{condition}\n{self.screen}"
            await asyncio.sleep(0.02)

    async def settle(self):
        for _ in range(2):
            await self.pilot.pause()
            await self.until(
                lambda: (
                    not self.app.session.connection.busy()
                    and not self.app.session.pending
                    and not self.app.typeahead.busy
                )
            )

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.settle()

    async def burst(self, *keys):
        """All at once, as over a slow link."""
        for key in keys:
            self.app.post_message(
                events.Key(key, {"space": " ", "slash": "/"}.get(key, key if len(key) == 1 else None))
            )
        await self.settle()

    async def answer(self, text):
        await self.burst("ctrl+e", "ctrl+u", *text)
        await self.press("enter")

    async def choose(self, label):
        labels = [text for text, _ in self.app.screen.choices]
        await self.burst(*["down"] * next(i for i, text in enumerate(labels) if text == label))
        await self.press("enter")


@pytest.fixture
def use(monkeypatch):
    """Runs an async function with a dashboard on the server at an address."""
    # After each key, Textual would wait for the process to be idle, with the server in it. `User.settle` knows better.
    for module in ("textual.app", "textual.pilot"):
        monkeypatch.setattr(f"{module}.wait_for_idle", lambda *_: asyncio.sleep(0.005))

    def start(address, size=(80, 24), **options):
        async def drive(script):
            app = Dashboard(wlab.connect(address), seconds=0.15, **options)
            async with app.run_test(size=size) as pilot:
                user = User(app, pilot)
                await user.until(lambda: app.session.status)
                await user.settle()
                await script(user)

        return lambda script: asyncio.run(drive(script))

    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)  # drawing makes many short-lived objects
    yield start
    gc.set_threshold(*thresholds)


def test_charts_show_the_whole_history_and_read_values(serve, use):
    run = serve(MLP, eval_every=20, steps=200)
    run.step(50)
    run.checkpoint()
    run.step(25)
    run.freeze(0, [1])
    run.step(25)
    loss = run.metrics()["train-loss"]

    @use(run.address)
    async def _(user):
        charts = user.charts.charts
        await user.until(f"loss ⠒ train {loss[100]:.4g} ● eval {run.metrics()['eval-loss'][100]:.4g}")
        assert all(word in user.words for word in ("run ‖ paused", "step 100/200", "50%", "lr 0.001", "q Quit"))
        await user.until(lambda: "".join(c for c in user.screen.split("└")[1].split("\n")[0] if c in "▲◆") == "▲▲◆")
        await user.press("left", "left", "left")
        assert f"train {loss[charts.cursor]:.4g}" in user.words
        await user.pilot.click(charts, (9 + 53, 3))
        await user.until(f"step 75 ◆ step 75: {run.history().edits[0].message}"[:60].rstrip())
        await user.press("plus", "plus")
        assert (charts.view().end - charts.view().start, charts.view().start < 75 < charts.view().end) == (25, True)
        start = charts.view().start
        await user.press("left_square_bracket")
        assert charts.view().start == start - 25 / 4
        drawn = user.screen
        await user.press("s", "s", "s", "l")
        assert (charts.logarithmic, charts.view().smoothing, user.screen != drawn) == ({"loss"}, 0.1, True)
        await user.press("up")
        assert "model-params" in user.words
        await user.press("slash")
        await user.answer("acc")
        assert "loss" not in user.words
        await user.press("escape", "escape")
        assert (charts.length, list(charts.groups())[:3]) == (None, ["loss", "acc", "grad-norm"])


def test_the_menu_applies_operations(serve, use):
    run = serve(CNN)
    run.step(20)

    @use(run.address)
    async def _(user):
        async def operate(name, *answers):
            before = run.bits()
            await user.press("o")
            await user.choose(MENU[name].label)
            for text in answers:
                await user.answer(text)
            assert user.confirming == MENU[name].needs_preview
            if user.confirming:
                assert run.bits() == before
                await user.press("enter")
            assert user.notice == "applied"
            return run.neurons(2)

        await user.press("2", "down", "down", "enter", "down", "space", "space")
        assert [n.id for n in await operate("freeze") if n.frozen] == [1, 2]
        await user.press("up")
        assert [n.id for n in await operate("unfreeze") if n.frozen] == [1]
        assert (await operate("rate", "0.25"))[2].lr == 0.25
        assert (await operate("freeze_bias"))[2].frozen_bias
        assert (await operate("freeze_incoming"))[2].frozen_weights
        assert (await operate("freeze_incoming:incoming", "1"))[2].frozen_inputs == 4
        assert (await operate("unfreeze:incoming", "1"))[2].frozen_inputs == 0
        await operate("rate:incoming", "0", "3")
        assert run.read(lambda state: state.network.rates[2].link_factor[2, :5].tolist()) == [3, 3, 3, 3, 1]
        await operate("override_weights", ",".join(["2"] * 20))
        await operate("override_biases", "-1.5")
        await operate("zero:incoming", "4")
        assert run.weights(2, [2])[-2:] == ([[2] * 16 + [0] * 4], [-1.5])
        assert (await operate("zero"))[2].weight_norm == 0
        neuron = (await operate("reinit"))[2]
        assert (neuron.age, neuron.weight_norm > 0) == (0, True)
        assert len(await operate("grow", "3")) == 15

        # The cursor follows its neuron, the only one with a learning rate factor of 0.25.
        assert (await operate("sort", "lr"))[user.model.neuron].lr == 0.25
        await user.press("home", "space", "end", "up")
        assert (await operate("prune"))[user.model.neuron].lr == 0.25
        assert [layer.neurons for layer in run.layers()] == [6, 5, 14, 3]


def test_heads_are_frozen_and_pruned_after_a_preview(serve, use):
    run = serve(ATTENTION)

    @use(run.address, size=(100, 50))
    async def _(user):
        await user.press("2", "down")
        for name, heads in (("freeze:heads", "1-2"), ("unfreeze:heads", "1"), ("prune:heads", "0")):
            await user.press("o")
            await user.choose(MENU[name].label)
            await user.answer(heads)
        for values in ("attention.in_proj_weight 36x12 -> 24x8", "FLOPs", "(embed)", "12 -> 8", "0-3"):
            assert values in user.words
        await user.press("enter")
        assert (run.layers()[1].heads, run.layers()[1].frozen_heads) == (2, [1])


def test_finding_and_reviving_dead_neurons(serve, use):
    run = serve(CNN, DEAD)
    run.step(70)
    dead = [n.id for n in run.neurons(2, where="dead")]

    @use(run.address, size=(160, 48))
    async def _(user):
        await user.press("2")
        await user.pilot.click(user.model.layer_grid, (10, 4))
        await user.until(lambda: user.model.grid.count == 12)
        assert f"{len(dead) / 12:.0%}" in user.model.layer_grid.text
        assert "".join(user.model.heat.text.split("\n")[1:-1]).count("xxx") == len(set(dead) - {0})
        await user.press("slash")
        await user.answer("daed")
        assert "'dead'" in user.words
        await user.answer("dead")
        assert (user.model.grid.count, user.model.neuron) == (len(dead), dead[0])
        picture = user.model.weights.text
        await user.press("w")
        assert f" {dead[0]}," in user.model.weights.note
        assert user.model.weights.text != picture
        await user.press("a", "r", "escape")
        assert run.layers()[2].dead == len(dead)
        await user.press("escape", "d", "r", "y")
        assert [n.id for n in run.neurons(2, where="age == 0")] == dead
        assert user.model.grid.count == 0

        await user.press("escape", "escape", "f")  # with the list of layers in focus, the whole layer
        assert run.layers()[2].frozen == 12
        await user.press("down", "g")
        await user.answer("1")
        assert (user.notice, run.layers()[3].neurons) == ("refused", 3)


def test_the_cursor_stays_while_the_data_refreshes(serve, use):
    run = serve(CNN, lr=0.05)
    run.step(5)

    @use(run.address)
    async def _(user):
        await user.press("2", "down", "down", "s")
        await user.choose("weight_difference")
        await user.press("down", "down", "3", "s")
        await user.choose("loss")
        await user.press("down", "down")
        neuron, sample = user.model.neuron, user.data.current
        assert sample == run.samples(sort="loss", descending=True)[2]
        run.step(60)
        await user.until(lambda: user.data.current == run.sample(sample.id).record)
        await user.press("R")
        assert run.samples(sort="loss", descending=True)[user.data.grid.cursor].id == sample.id
        await user.press("2")
        assert run.neurons(2, sort="weight_difference", descending=True)[user.model.grid.cursor].id == neuron


@pytest.mark.parametrize("chosen", ["marked", "previewed"])
def test_an_edit_chosen_before_another_change_of_shape_is_refused(serve, use, chosen):
    run = serve(MLP)

    @use(run.address)
    async def _(user):
        await user.press("2", "enter", "down", "space" if chosen == "marked" else "z")
        run.prune(0, [0])
        before = run.bits()
        await user.until(lambda: user.model.grid.count == 9)
        await user.press("f" if chosen == "marked" else "enter")
        assert user.notice == "refused"
        assert (run.bits(), run.layers()[0].frozen, user.model.marks) == (before, 0, set())


def test_shrinking_shows_its_plan_and_its_progress(serve, use):
    run = serve(CNN)
    run.step(3)
    parameters = run.status().parameters

    @use(run.address)
    async def _(user):
        await user.press("2", "X")
        await user.answer("--params 150%")
        assert "above 0% and below 100%" in user.words
        await user.answer("--params 50% --steps 100000")
        assert user.confirming and "neurons 12 ->" in user.words and run.status().parameters == parameters
        await user.pilot.press("enter")
        await user.until(lambda: re.search(r"Shrinking: .* step [1-9]", user.words))
        await user.pilot.press("X")
        await user.until(lambda: user.confirming)
        await user.press("enter")
        assert run.until("paused").shrink is None and run.status().parameters < parameters


def test_an_edit_is_pending_until_the_step_ends(serve, use):
    gate = """
        import threading
        gate = threading.Event()
        gate.set()
        model.register_forward_hook(lambda *_: gate.wait(60) and None)
    """
    run = serve(MLP, gate)

    @use(run.address)
    async def _(user):
        await user.press("2", "enter")
        run.module.gate.clear()
        run.resume()
        await user.pilot.press("f")
        await user.until(lambda: user.notice == "pending")
        run.module.gate.set()
        await user.until(lambda: user.notice == "applied")
        assert [edit.step for edit in run.history().edits] == [1]
        assert run.neurons(0)[0].frozen


def test_data(serve, use):
    run = serve(
        MLP, "train_data = TensorDataset(X.repeat(30, 1, 1, 1), Y.repeat(30))\nclass_names = ['ant', 'bee', 'cat']"
    )
    run.step(200)
    run.evaluate()

    @use(run.address)
    async def _(user):
        await user.press("3", "end")
        record = run.sample(2999)
        assert (user.data.current, len(user.data._pages)) == (record.record, 2)
        assert f"label {record.record.label} {record.label_name}" in user.words
        assert "▄▄▄▄" in user.screen
        await user.press("d", "home", "space", "space", "d")
        assert [r.id for r in run.samples(where="denied")] == [0, 1, 2999]
        await user.press("slash")
        await user.answer("denied")
        await user.press("down", "u")
        assert ([r.id for r in run.samples(where="denied")], user.data.grid.count) == ([0, 2999], 2)

        await user.press("m", "down")
        listed = run.samples(where="label == 1 and prediction == 0")
        assert re.fullmatch(rf"{len(listed):,} .*1 bee.*0 ant", user.data.matrix.text.splitlines()[-1])
        await user.press("enter")
        assert user.data.grid.count == len(listed)
        await user.press("slash")
        await user.answer("label == 2")
        await user.press("a", "d")
        assert run.samples(where="label == 2 and not denied").matched == 0

        await user.press("escape", "o", "d")
        assert (user.data.grid.count, user.notice) == (20, "refused")
        await user.pilot.click(user.data.grid, (user.screen.split("\n")[3].index("loss"), 1))
        await user.settle()
        assert user.data.current == run.samples("eval", sort="loss", descending=True)[0]


def test_run(serve, use):
    run = serve(MLP)

    @use(run.address)
    async def _(user):
        await user.press("4", "n", "c", "N")
        await user.answer("9")
        await user.press("e")
        assert (run.status().step, list(run.metrics()["eval-loss"])) == (10, [10])
        for text in ("0.02", "0.05", "2", "8", "500", "7", "0", "mine"):
            await user.press("enter")
            await user.answer(text)
            await user.press("down")
        now = run.status()
        assert (now.lr, now.batch_size, now.steps_left, now.eval_every, now.checkpoint_every) == (0.002, 8, 500, 7, 0)
        await user.press("home", "enter")
        await user.answer("-1")
        assert (user.notice, run.status().lr) == ("refused", 0.002)

        await user.press("tab", "enter")
        assert (user.confirming, run.status().step) == (True, 10)
        await user.press("enter")
        assert (run.status().step, run.status().branch) == (1, 2)
        await user.until(lambda: user.app.session.run_log.steps() == (0, 1))
        await user.press("tab", "slash")
        await user.answer(run.history().edits[-1].message[:30])
        await user.until(lambda: user.run.event_log.count == 1)
        await user.press("enter")
        assert isinstance(user.app.screen, ModalScreen)
        await user.press("escape", "p")
        await user.until(lambda: run.status().step > 1)
        await user.press("p")
        assert run.until("paused").run == "mine"
        await user.press(*["tab"] * 7)
        assert user.app.pane is user.charts
        await user.pilot.press("q")

    assert run.step(1).changed


@pytest.mark.parametrize("key", "KD")
def test_a_fault_is_shown_and_can_be_got_past(serve, use, key):
    run = serve(MLP, "X[20] = float('nan')\ntrain_data = DataLoader(train_data, 16)", paused=False, steps=4)

    @use(run.address)
    async def _(user):
        await user.until(lambda: user.state[0] == "fault")
        assert run.status().fault.samples == [20]
        standing = user.app.query_one("NoticeBar")
        assert run.status().fault.message[:40] in standing.text
        await user.press(key)
        await user.until(lambda: user.state == ("paused", 4))
        assert "problem" not in [notice.kind for notice in standing.notices()]
        assert run.status().denied == (1 if key == "D" else 0)


@pytest.mark.parametrize("save", [True, False], ids=["stop", "crash"])
def test_it_reconnects_with_no_gap_or_duplicate(serve, use, save):
    run = serve(MLP, checkpoint_every=10)
    run.step(25)

    @use(run.address)
    async def _(user):
        await user.until(lambda: user.app.session.run_log.steps()[1] == 25)
        await asyncio.to_thread(run.close, save)
        await user.until(lambda: user.app.session.connection_error)
        assert run.address in user.app.query_one("NoticeBar").text
        again = await asyncio.to_thread(serve, checkpoint_every=10, access=Access(port=int(run.address.split(":")[1])))
        again.step(40 - again.status().step)
        await user.until(lambda: user.state == ("paused", 40))
        await user.until(lambda: user.app.session.run_log.steps()[1] == 40)
        first, _, low, *_ = user.app.session.run_log.curves["train-loss"].table.tolist()
        assert (first, low) == (list(range(1, 41)), list(again.metrics()["train-loss"].values()))
        await user.until(lambda: list(user.app.session.run_log.events) == list(again.events()))


def test_keys_in_a_burst_act_as_if_typed_slowly(serve, use):
    run = serve(MLP)

    @use(run.address)
    async def _(user):
        await user.press("2")
        await user.burst("enter", "down", "down", "down", "f", "down", "space", "space", "space")
        assert ([n.id for n in run.neurons(0, where="frozen")], user.model.marks) == ([3], {4, 5, 6})
        await user.burst("space", "escape", "escape", "down", "u")
        assert run.layers()[0].frozen == 1
        await user.burst("enter", "x", "x")
        await user.press("escape")
        assert len(user.app.screen_stack) == 1
        await user.press("3")
        await user.burst("slash", *"denied", "enter", "s")
        assert (user.data.condition, run.status().denied, len(user.app.screen_stack)) == ("denied", 0, 2)


def test_the_cursor_follows_its_neuron_through_anothers_edits(serve, use):
    run = serve(MLP)
    run.lr(0, [3], factor=0.5)

    @use(run.address)
    async def _(user):
        await user.press("2", "enter", "down", "down", "down")
        for edit, place in (
            (lambda: run.prune(0, [0]), 2),
            (lambda: run.sort(0, "lr"), 8),
            (lambda: run.restore(1), 3),
        ):
            edit()
            await user.until(lambda: user.model.neuron == user.model.grid.cursor == place)  # noqa: B023


def test_another_run_on_the_same_port_gets_none_of_the_edits(serve, use):
    run = serve(MLP)

    @use(run.address)
    async def _(user):
        await user.press("3", "space", "2", "enter", "space", "x")
        await asyncio.to_thread(run.close)
        await user.until(lambda: user.app.session.connection_error)
        other = await asyncio.to_thread(serve, CNN, folder="b", access=Access(port=int(run.address.split(":")[1])))
        await user.until(lambda: user.app.session.status.run_id == other.status().run_id)
        await user.press("y")
        assert (other.layers()[0].neurons, user.model.marks, user.data.marks) == (6, set(), set())
        await user.until("Conv2d")


def test_readonly_changes_nothing(serve, use):
    run = serve(CNN)
    run.step(2)
    before = run.bits(), run.status(), list(run.events())

    @use(run.address, readonly=True)
    async def _(user):
        for pane in "234":
            await user.press(pane, *"pnNecfuxgzrlRKd", "enter", "tab", "enter", "r", "escape")
            assert len(user.app.screen_stack) == 1
        await user.press("2")
        keys = {active.binding.key for active in user.app.screen.active_bindings.values()}
        assert not keys & set("pfx")
        palette = {command.title for command in user.app.get_system_commands(user.app.screen)}
        assert not palette & {entry.label for entry in MENU.values()}

    assert (run.bits(), run.status(), list(run.events())) == before


def test_help_palette_mouse_and_themes(serve, use):
    run = serve(MLP)

    @use(run.address, size=(160, 48))
    async def _(user):
        await user.pilot.click("TabBar", (13, 0))
        await user.settle()
        await user.press("question_mark")
        text = user.app.screen.body.plain
        assert text.startswith("Model")
        assert all(
            (b.tooltip or b.description) in text for owner in (user.app, *user.app.panes) for b in owner.BINDINGS
        )
        await user.press("escape", "colon")
        await user.pilot.press(*MENU["freeze_bias"].label)
        await user.until(lambda: user.words.count(MENU["freeze_bias"].label) > 1)  # as typed, and as a match
        await user.press("enter")
        await user.until(lambda: all(n.frozen_bias for n in run.neurons(0)))
        await user.settle()
        await user.pilot.click("KeyBar", (user.app.query_one("KeyBar").text.index("Freeze"), 0))
        await user.until(lambda: run.layers()[0].frozen == 10)
        await user.pilot.click(user.model.heat, (4 * 3, 1))
        await user.until(lambda: " 3," in user.model.weights.note)

        def background():
            return next(iter(user.model.grid.render_line(3))).style.bgcolor.get_truecolor()

        dark = background()
        await user.press("t")
        assert sum(background()) > 600 > sum(dark)


def test_without_colour_the_picture_is_text(serve, use, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")

    @use(serve(MLP).address)
    async def _(user):
        await user.press("3")
        assert ("▄" in user.screen, "####" in user.screen or "****" in user.screen) == (False, True)


def test_names_are_shown_as_text(serve, use):
    nasty = "[red]x[/]\x1b[2J"
    run = serve(
        f"model = nn.Sequential(nn.Flatten())\nmodel.add_module({nasty!r}, nn.Linear(36, 3))",
        f"class_names, metrics = [{nasty!r}] * 3, {{{nasty!r}: lambda output, target: 1}}",
    )
    run.step(2)
    run.set(name=nasty)

    @use(run.address, size=(160, 48))
    async def _(user):
        for keys in ("1", "2", "z", ["escape", "3"], "4", ["end", "enter"]):
            await user.press(*keys)
            await user.until(lambda: "[red]x[/]\\x1b[2J" in user.screen.split("\n", 1)[1])
            assert "\x1b" not in user.screen


@pytest.mark.parametrize("size", [(80, 24), (160, 48), (30, 9)])
def test_every_pane_draws_for_a_run_with_little_to_show(serve, use, size):
    stream = """
        class Stream(IterableDataset):
            def __iter__(self):
                return zip(X, X.mean((1, 2, 3)))
        train_data, eval_data = Stream(), None
    """
    run = serve("model = nn.Sequential(nn.Flatten(), nn.Linear(36, 1))", stream)

    @use(run.address, size=size)
    async def _(user):
        await user.press(
            "left", "plus", "s", "l", "n", "2", "space", "space", "w", "tab", "tab", "3", "w", "a", "d", "m", "enter"
        )
        assert size[0] < 80 or "IterableDataset" in user.words
        await user.press("o", "4", "end")
        assert (user.app.pane, run.status().step) == (user.run, 1)


def test_with_only_experiment_service(serve, use):
    run = serve(CNN, checkpoint_every=5)
    with OnlyExperimentService(run.address) as bare:

        @use(bare.address)
        async def _(user):
            assert "ExperimentService" in user.words
            await user.until(
                lambda: run.step(5) and user.app.session.run_log.curves and user.app.session.run_log.events
            )
            await user.until("⠒ train")
            await user.press("2", "enter", "down", "f", "x", "enter")
            assert (run.layers()[0].neurons, run.layers()[0].frozen) == (5, 0)
            await user.press("space")
            run.prune(0, [0])
            await user.until(lambda: user.model.grid.count == 4 and user.notice == "hint")
            await user.press("f")
            assert (user.notice, run.layers()[0].frozen) == ("refused", 0)
            await user.press("3", "w", "a", "d", "m")
            assert (run.status().denied > 0, bool(user.data.matrix.confusion.counts)) == (True, True)
            await user.press("4", "tab", "end", "enter", "enter")
            assert run.status().branch == 2


def test_the_command_needs_a_terminal(serve):
    result = command("tui", "--server", serve(MLP).address)
    assert (result.returncode, "ssh -t" in result.stderr) == (2, True)


def test_the_demo_opens_the_dashboard_and_ends_with_it(tmp_path):
    keyboard, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    demo = subprocess.Popen([*WLAB, "demo", "--port", "0"], cwd=tmp_path, env=environment, **streams)
    os.close(terminal)
    shown = b""
    try:
        for expected, key in ((b"samples/s", b"2"), (b"conv3", b"q"), (b"wlab-runs/demo", b"")):
            while expected not in shown:
                shown += os.read(keyboard, 2**16)
            os.write(keyboard, key)
        assert demo.wait(60) == 0
    finally:
        demo.terminate()
        os.close(keyboard)
    with closing(sqlite3.connect(tmp_path / "wlab-runs" / "demo" / "run.db")) as db:
        assert db.execute("SELECT max(step) FROM checkpoints").fetchone()[0] > 0  # it was saved on the way out


def test_trying_undoing_and_the_tree(serve, use):
    run = serve(CNN, DEAD, "class_names = ['ant', 'bee', 'cow']")
    run.step(70)
    before = run.bits()

    @use(run.address)
    async def _(user):
        await user.press("6")
        assert "wlab reinit --layer 2 --where dead" in user.words
        await user.press("T")
        await user.answer("5")
        await user.press("enter")
        assert ("eval-loss" in user.words, user.confirming, run.bits()) == (True, True, before)
        await user.press("enter")
        assert "dead_neurons" not in [finding.kind for finding in user.app.pane.findings]
        run.step(30)
        await user.press("U")
        assert (user.confirming, " 30 " in user.words, run.status().step) == (True, True, 100)
        await user.press("enter")
        assert run.bits() == before

        await user.press("1", "b")
        assert user.charts.charts.branches == [1]
        await user.press("5", "up", "up")
        assert "▶ 100 1" in user.words
        assert user.app.pane.charts.view().end == 100
        await user.press("enter", "enter")
        assert run.status().step == 100

        await user.press("3", "l")
        await user.answer(["bee", "cow", "ant"][run.sample(0).record.label])
        assert (run.status().relabelled, user.data.caption.sample.original_label is not None) == (1, True)
        await user.press("5", "P", "enter")
        await user.until(lambda: user.notice == "applied")


def test_while_t_is_armed_no_weight_operation_is_applied(serve, use):
    run = serve(MLP)
    run.freeze(1, [0])
    run.step(2)
    answers = {"factor": "0.5", "weights": ",".join("1" * 10), "biases": "1", "count": "1", "by": "id"}

    def state():
        return run.bits(), run.neurons(1), run.status().step

    before = state()

    @use(run.address)
    async def _(user):
        await user.press("2", "down", "enter")
        for name in one_in(2, WEIGHT_OPERATIONS):
            user.app.session.arm_trial(1)
            await user.press("o")
            await user.choose(MENU[name].label)
            for question in MENU[name].questions:
                await user.answer(answers[question.argument])
            assert user.app.session.trial_steps is None
            assert user.confirming or user.notice == "refused", name  # a trial of an edit that changes nothing
            if user.confirming:
                await user.press("escape")
            assert state() == before, name

        await user.press("T", "enter", "n")  # a step is not an edit, so it is taken and T stays armed
        assert (run.status().step, user.app.session.trial_steps) == (3, 100)


def test_the_debug_pane(serve, use):
    run = serve(CNN, "X[41, 0, 0, 0] = float('nan')")

    @use(run.address)
    async def _(user):
        await user.press("7", "space", "space")
        assert (run.status().suspension.node, "▶ » 1 BatchNorm2d" in user.words) == ("1", True)
        assert "float32 [16, 6, 6, 6]: 0 NaN" in user.words
        await user.press("slash")
        await user.answer("0,0")
        assert "float32 [6, 6]" in user.words
        await user.press("down", "down", "down", "enter", "o")
        await user.choose("4.weight")
        assert (run.status().suspension.node, "float32 [5, 6, 2, 2]" in user.words) == ("4", True)

        await user.press("w", "enter")
        await user.answer("nan")
        await user.press("p")
        await user.until(lambda: (now := run.status().suspension) and [hit.samples for hit in now.hits] == [[41]])
        await user.until(lambda: "▶ » 0 Conv2d" in user.words and "24 NaN" in user.words)
        await user.press("tab", "x")
        assert run.watchpoints() == []


def test_the_history_pane_shows_the_disk_use_and_cleans_after_a_preview(serve, use):
    run = serve(MLP, checkpoint_every=1)
    run.step(5)

    @use(run.address)
    async def _(user):
        await user.press("5")
        await user.until(f"{run.history().disk_bytes / 2**10:,.0f} KiB")
        await user.press("X")
        assert (user.confirming, len(run.checkpoints())) == (True, 6)
        await user.press("enter")
        assert len(run.checkpoints()) == 2
        await user.until(f"{run.history().disk_bytes / 2**10:,.0f} KiB")


def test_the_history_pane_exports_a_checkpoint(serve, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = serve(MLP)
    first = run.weights(0, [0]).weights[0]
    run.step(2)

    @use(run.address)
    async def _(user):
        await user.press("5")
        await user.until("checkpoints take")
        await user.press("home", "x")
        await user.until("Checkpoint 1, at step 0")
        await user.press("enter", "enter")
        await user.until("step 0: Wrote model.pt")

    assert torch.load("model.pt")["1.weight"][0].tolist() == first


def test_going_back_past_a_spike(serve, use):
    run = serve(
        MLP, "scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(model.parameters(), 0.1), 0.9)"
    )
    run.step(4)
    then = run.bits()
    run.step(4)

    @use(run.address)
    async def _(user):
        await user.press("3", "b")
        await user.answer("7")
        worst = run.samples(step=7, sort="loss", descending=True)[0]
        assert "Step 7" in user.words and (user.data.grid.count, user.data.current.id) == (16, worst.id)
        await user.press("escape", "B")
        await user.answer("-4")
        assert user.confirming and user.data.grid.count == 80 and run.status().step == 8
        await user.press("enter")
        assert run.bits() == then

        await user.press("4", *["down"] * list(SETTINGS).index("lr-held"), "enter")
        await user.answer("0.02")
        run.set(steps_left=1)
        await user.press("S")
        await user.answer("3")
        await user.until(lambda: user.state == ("paused", 5))
        assert (run.status().lr, run.status().epoch) == (0.02, 1) and run.history().edits[-1].kind == "skip"


BLOCKS = """
T = torch.arange(7) + torch.arange(48)[:, None] % 4
T[17] = torch.tensor([9, 0, 8, 1, 7, 2, 6])
train_data, eval_data = TensorDataset(T[:, :-1], T[:, 1:]), None
blocks = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(7)]
model = nn.Sequential(nn.Embedding(10, 8), nn.Sequential(*blocks), nn.Linear(8, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
def decode(ids):
    return "".join("abcdefghij"[i] for i in ids)
"""


def test_a_bad_text_and_a_bad_layer_are_on_the_screen_and_a_block_is_frozen_from_the_tree(serve, use):
    run = serve(BLOCKS)
    run.step(100)
    run.read(lambda state: run.model[1][4][1].weight.data.mul_(300))
    run.step(35)

    async def script(user):
        await user.until("tokens/s")
        await user.press("h", "m", "m", "m", "m")
        await user.until("1.4.1 peak")
        await user.press("2", "slash")
        await user.answer("1.2.")
        await user.press("left", "f")
        await user.until("Froze")
        await user.press("escape")
        assert user.model.node.path == "1.2"
        await user.press("left")
        assert not any(node.path.startswith("1.2.") for node in user.model.layer_grid.layer_tree.rows)

    async def texts(user):
        await user.press("3", "x")
        await user.until(lambda: "jaibhcg" in user.screen.splitlines()[4])

    use(run.address)(script)
    assert [layer.name for layer in run.layers(all=True) if layer.frozen] == ["1.2.0", "1.2.1", "1.2.3"]
    run.restore(step=100)
    run.step(3)
    use(run.address)(texts)


def test_an_ended_run_opens_in_every_pane_with_another_overlaid(serve):
    async def drive(app):
        async with app.run_test(size=(120, 44)) as pilot:
            user = User(app, pilot)
            await user.until("2 other")
            await user.until("peak")
            assert "ended step 12" in user.words
            for key, text in zip("234567", ("Only a live run", "Train · 80", "exit", "now", "live run", "live run")):
                await user.press(key)
                await user.until(text)

    first = serve(MLP)
    first.step(12)
    other = serve(MLP, folder="b")
    other.step(5)
    with wlab.open_run(first.run_dir) as ended:
        asyncio.run(drive(Dashboard(ended, readonly=True, is_folder=True, others={"other": read_curves(other.client)})))


def test_rules(serve, use):
    run = serve(MLP)

    @use(run.address)
    async def _(user):
        await user.press("8", "a")
        await user.answer("every 2 => checkpoint")
        assert [rule.text for rule in run.rules()] == ["every 2 => checkpoint"]
        run.step(4)
        await user.until(lambda: [firing.step for firing in user.app.pane.firings] == [4, 2])
        await user.press("x")
        await user.until(lambda: user.app.pane.rules == [])
        assert run.rules() == []


def test_review(serve, use):
    run = serve(MLP, "Y[:] = torch.arange(100) % 3; X[range(100), 0, 0, Y] += 9; Y[:12] = (Y[:12] + 1) % 3", lr=0.01)
    run.step(30)
    first, second, third, fourth = run.suspects()[:4]

    @use(run.address)
    async def _(user):
        review = user.app.query_one("#review")
        await user.press("3", "v")
        await user.until(lambda: "epoch      loss" in review.evidence.text)
        for place, key in enumerate("adk", 1):
            await user.press(key)
            await user.until(lambda place=place: review.place == place)
        await user.press("l")
        await user.answer(str(other := (fourth.label + 1) % 3))
        fixes = {fix.id: "deny" if fix.deny else int(fix.label) for fix in run.fixes()}
        assert fixes == {first.id: first.likely_label, second.id: "deny", fourth.id: other} and third.id not in fixes
        await user.press("left", "left", "left", "k", "escape")
        assert {fix.id for fix in run.fixes()} == {first.id, fourth.id} and not review.display


def test_suspects_that_arrive_after_a_change_of_split_are_dropped(serve, use):
    run = serve(MLP, "Y[:] = torch.arange(100) % 3; X[range(100), 0, 0, Y] += 9; Y[:12] = (Y[:12] + 1) % 3", lr=0.01)
    run.step(30)

    @use(run.address)
    async def _(user):
        await user.press("3")
        user.data.action_suspects()
        user.data.action_origin()
        await user.settle()
        assert user.data.listed is None and user.data.grid.heading == "Eval"


def test_the_rules_pane_says_why_it_cannot_list_them(serve, use):
    @use(serve(MLP).address)
    async def _(user):
        def refuse():
            raise wlab.Refused("Too old for rules.")

        user.app.session.client.rules = refuse
        await user.press("8", "n")
        assert "Too old for rules." in user.app.pane.grid.text
