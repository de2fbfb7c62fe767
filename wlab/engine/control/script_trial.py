"""`wlab try` in a script that wlab cannot rewind. The script takes the steps of both sides, one after the other.

`integrations/trials/` records the inputs of the first side, gives them to the second, and checks that.
"""

import itertools
from collections.abc import Generator

from wlab.engine.control.trial import Arm, Outcome, Trial
from wlab.engine.edits.reply import Reply
from wlab.engine.history import reverted
from wlab.engine.training.script_trials import ScriptBatches, Side, TrialOrder
from wlab.errors import Refused, WlabError
from wlab.sizes import byte_size
from wlab.surgery.copies.best import ReplacedCopies
from wlab.text import Note, count

DEFAULT_MEMORY = 2**30  # for the recorded batches of each rank
_numbers = itertools.count()
_OWN_CAUSES = (
    "A likely cause is a generator of the script's own, such as np.random.default_rng(), or a value that follows its "
    "counters."
)
_PLATEAU = Note(
    "The script's ReduceLROnPlateau is back as it was before the trial, and so is any learning rate that it cut.",
    "scheduler_put_back",
)
_UNSHIELDED = Note(
    "If the script evaluated during the trial, its own early stopping, best score or hand-written schedule has seen "
    "the trial's figures. wlab cannot take that back.",
    "script_saw_trial",
)


class ScriptTrial(Trial):
    _number, _lead_in_left = -1, 0
    _script_steps = 0  # that have been used up

    @property
    def _batches(self) -> ScriptBatches:
        assert self._state.script_trials.batches
        return self._state.script_trials.batches

    @property
    def _memory(self) -> int:
        return DEFAULT_MEMORY if self._request.memory is None else self._request.memory

    def _check_data(self) -> None:
        steps, size = self._request.steps, self._batches.bytes_of_a_step()
        if steps * size > self._memory:
            fewer = f"at most --steps {self._memory // size}, or " if size <= self._memory else ""
            raise Refused(
                f"The batches of {count(steps, 'step')} take about {byte_size(steps * size)}, and a trial may record "
                f"{byte_size(self._memory)}. Give {fewer}a larger --memory.",
                code="limit_exceeded",
            )

    def _plan(self) -> tuple[int, str]:
        if not (steps := self._request.steps):
            return 0, ""
        lead_in = self._batches.lead_in_steps(now=False)
        total, between = 2 * steps + lead_in, f", and up to {lead_in} between them" if lead_in else ""
        return total, (
            f"This uses up {total:,} of the script's steps: {steps:,} for each side{between}. Whatever the script logs "
            f"or saves meanwhile is of the trial's model, so it must not end before then. {self._misalignment()}"
        ).strip()

    def _misalignment(self) -> str:
        """Why the two sides' steps may have other numbers of batches, and the way out. Empty if they will not."""
        epoch, lead_in = self._batches.uneven_epoch(), self._batches.lead_in_steps(now=False)
        if epoch is None or not (beyond := (self._steps + lead_in) % epoch.steps):
            return ""
        choices = [str(steps) for steps in (self._steps - beyond, self._steps - beyond + epoch.steps) if steps > 0]
        return (
            f"An epoch has {epoch.batches:,} batches and a step takes up to {epoch.batches_per_step:,}, so a step of "
            "another size may fall at different places in the two sides. They line up over whole epochs of "
            f"{count(epoch.steps, 'step')}, as with --steps {' or '.join(choices)}."
        )

    def start(self) -> None:
        self._replaced = ReplacedCopies()
        self._start_rates = [float(group["lr"]) for group in self._state.schedule.groups]
        super().start()

    def _load_start(self) -> None:
        self._batches.put_schedulers_back(self._number)
        with reverted.sparing_best_copies(self._state, self._replaced):
            super()._load_start()

    def _apply_edit(self) -> Reply:
        """The second side gets the first side's learning rates, so the reply must go by those of its start."""
        if any(self._replaced.values()):  # the edit is about to write into best weights that the first side has left
            self._start = self._history.checkpoints.copy_state()
        groups = self._state.schedule.groups
        own = [group["lr"] for group in groups]
        for group, lr in zip(groups, self._start_rates):
            group["lr"] = lr
        try:
            return super()._apply_edit()
        finally:
            for group, lr in zip(groups, own):
                group["lr"] = lr

    def _order(self, side: Side, lead_in_steps: int = 0) -> None:
        compares = self._change.row.kind not in ("samples", "relabel", "fixes")
        self._state.script_trials.order = TrialOrder(self._number, side, self._memory, compares, lead_in_steps)

    @property
    def wants_step(self) -> bool:
        return (self._lead_in_left > 0 and not self.cancelled and not self._fault) or super().wants_step

    def after_step(self, seconds: float) -> None:
        self._script_steps += 1
        if self._lead_in_left:
            self._lead_in_left -= 1
            return
        trials = self._state.script_trials
        super().after_step(max(0.0, seconds - trials.own_seconds))
        if "full" in trials.findings and trials.order and trials.order.side == "first":
            self._steps = self._steps_done

    def _first_side(self) -> Generator[None, None, Arm]:
        self._state.script_trials.findings, self._number = {}, next(_numbers)
        self._order("first")
        arm = yield from super()._first_side()
        if arm.steps and (lead_in := self._batches.lead_in_steps(now=True)):
            self._order("lead-in", lead_in)
            self._lead_in_left, self._fault = lead_in, None
            yield
            self._lead_in_left = 0
        self._order("second")
        return arm

    def _conclude(self, outcome: Outcome) -> None:
        findings, order = self._state.script_trials.findings, self._state.script_trials.order
        outcome.script_steps = self._script_steps + sum(
            arm.fault is not None for arm in (outcome.baseline, outcome.edited)
        )
        if not (order and outcome.script_steps):
            return
        if self._steps < self._request.steps:
            text = f"The recorded batches reached {byte_size(self._memory)} after {count(self._steps, 'step')}."
            outcome.notes.append(Note(f"{text} For a longer trial, give a larger --memory.", "trial_cut_short"))
        if not order.compares:
            note = Note(
                "Both sides were given the same batches, but for the edit. That was not checked.", "inputs_unchecked"
            )
        elif "differed" in findings:
            outcome.same_inputs = False
            text = f"The inputs of the two sides differed, first in their step {findings['differed']:,}."
            cause = self._misalignment() or _OWN_CAUSES
            note = Note(f"{text} So any or all of the difference may be chance. {cause}", "inputs_differed")
        elif "unchecked" in findings:
            text = "wlab cannot see the inputs of a compiled step, so the two sides may have had different ones."
            note = Note(text, "inputs_unchecked")
        else:
            outcome.same_inputs = True
            note = Note("Both sides had the same inputs, learning rates and RNG state.", "inputs_same")
        used = f"The script's counters and schedule have moved on by {count(outcome.script_steps, 'step')}."
        outcome.notes += [note, Note(used, "not_rewound")]
        if self._batches.put_schedulers_back(self._number):
            outcome.notes.append(_PLATEAU)
        outcome.notes.append(_UNSHIELDED)

    def abort(self) -> bool:
        if self._components.control.stopping or not self._script_steps:
            return super().abort()
        message = (
            f"The script ended or got a signal during the trial, after {count(self._script_steps, 'step')} of it. The "
            "run is back where the trial began, but what the script saved meanwhile has the trial's weights."
        )
        self._end(Refused(message, code="interrupted"))
        return True

    def _end(self, outcome: Outcome | WlabError) -> None:
        self._state.script_trials.order = None
        super()._end(outcome)

    def _final_notes(self) -> list[str]:
        return self._replaced.notes()
