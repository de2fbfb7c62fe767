"""What a run publishes about itself, for any thread to read."""

from typing import NamedTuple

from wlab.engine.control.components import Components
from wlab.engine.control.debugger import Suspension
from wlab.engine.control.run_control import ShrinkProgress
from wlab.engine.training.nan_guard import Fault
from wlab.engine.training.state import Settings
from wlab.surgery.layers import Mask

_NOT_TRAINING = ("paused", "suspended", "fault", "stopped")


class Status(NamedTuple):
    """Immutable, and cheap enough to make at every step."""

    state: str
    step: int
    epoch: int
    age: int
    settings: Settings
    lr: float
    lr_scale: float
    samples_per_second: float
    metrics: dict[str, float]
    denied: Mask
    branch: int
    layout_version: int
    fault: Fault | None
    relabelled: int
    suspension: Suspension | None
    old_metrics: dict[str, float]
    lr_held: bool
    tokens_seen: int | None
    paused_by_rule: int | None
    shrink: ShrinkProgress | None

    @property
    def steps_left(self) -> int | None:
        return None if self.settings.limit is None else max(0, self.settings.limit - self.step)


def status_of(components: Components, *, closed: bool) -> Status:
    history, control, hooks = components.history, components.control, components.step_hooks
    state, phase, unconfirmed = history.state, "stopped" if closed else _phase(components), hooks.fused.unconfirmed
    return Status(
        state=phase,
        step=state.step - 1 if unconfirmed else state.step,
        epoch=state.epoch,
        age=state.age - unconfirmed.size if unconfirmed else state.age,
        settings=state.settings,
        lr=state.schedule.rate,
        lr_scale=state.schedule.scale,
        samples_per_second=0.0 if phase in _NOT_TRAINING else hooks.timer.speed,
        metrics=state.metrics,
        denied=state.train.denied,
        branch=history.metrics_log.branch,
        layout_version=history.journal.layout_version,
        fault=control.fault,
        relabelled=len(state.train.relabels),
        suspension=None if closed else components.debugger.suspension,
        old_metrics=state.old_metrics,
        lr_held=state.schedule.held is not None,
        tokens_seen=state.tokens.seen,
        paused_by_rule=control.paused_by_rule,
        shrink=ShrinkProgress.of(state, state.shrink) if state.shrink else None,
    )


def _phase(components: Components) -> str:
    control, debugger = components.control, components.debugger
    if control.fault is not None:
        return "fault"
    if control.job:
        return control.job.phase
    if debugger.suspension:
        return "suspended"
    if components.evaluator.busy:
        return "evaluating"
    return "paused" if control.paused and not (control.stepping or debugger.running_to_node) else "training"


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
