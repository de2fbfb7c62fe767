"""`wlab check` in a script: it ends the script after a few steps, and keeps what the doctor has found."""

import dis
import sys
import weakref

from wlab import frames
from wlab.engine.api import findings
from wlab.integrations.data.loaders import SamplerProxy
from wlab.integrations.steps.step_tracker import StepTracker
from wlab.launch.checked import Checked
from wlab.launch.options import CheckOptions

SHORT_EPOCH = 10  # steps of a training pass, and batches of any other
_PASSES_PER_STEP = 256  # after which a script that makes no update is ended too


class ShortRun:
    def __init__(self, check: CheckOptions) -> None:
        self._check, self._steps, self._short_epochs = check, check.steps, check.short_epochs
        self._passes = 0  # since the last update
        self._began: weakref.WeakKeyDictionary[SamplerProxy, tuple[int, int]] = weakref.WeakKeyDictionary()

    def ends_pass(self, proxy: SamplerProxy, tracker: StepTracker | None) -> bool:
        if not self._short_epochs:
            return False
        step = tracker.run.state.step if tracker else 0
        first_step, batches = (step, 0) if proxy.fresh else self._began.get(proxy, (step, 0))
        self._began[proxy] = first_step, batches + 1
        if proxy.tracked.trains:
            is_due = step - first_step >= SHORT_EPOCH and tracker is not None and not tracker.begun
        else:  # one that is read between the steps belongs to the training
            is_due = batches >= SHORT_EPOCH and step == first_step and tracker is not None
        return is_due and _is_read_by_a_for_loop()

    def before_backward(self, tracker: StepTracker) -> None:
        self._passes += 1
        run = tracker.main_run
        if run and (self._passes > _PASSES_PER_STEP or (self._passes > self._steps and run.findings.has("no_update"))):
            sys.exit()

    def after_update(self, tracker: StepTracker) -> None:
        self._passes = 0
        if tracker.main_run and tracker.main_run.checkup.steps >= self._steps:
            tracker.main_run.request_stop()

    def cannot_attach(self, finding: findings.Finding | None) -> None:
        if finding:
            self._check.result = Checked([finding], [], 0)
        sys.exit()

    def closing(self, tracker: StepTracker) -> None:
        if run := tracker.main_run:
            checked = Checked.of(run)
            if tracker.batch_filter.tracked and not run.state.epoch and not self._short_epochs:
                checked.notes.append(
                    "The script did not get past its first epoch, so what it does between epochs is unchecked. "
                    "--short-epochs gets there sooner."
                )
            earlier = self._check.result
            self._check.result = earlier.followed_by(checked) if earlier else checked


def _is_read_by_a_for_loop() -> bool:
    """A bare `next` may not expect the loader to end."""
    frame = frames.script_frame(or_library=True)
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
