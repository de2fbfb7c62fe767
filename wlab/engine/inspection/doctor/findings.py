"""What the doctor has found so far. Each finding is logged once."""

from collections.abc import Sequence
from typing import NamedTuple

from wlab.engine.inspection.spike_tracing import TracedSpike
from wlab.engine.training.state import State
from wlab.frames import Place
from wlab.storage.metrics_log import MetricsLog
from wlab.text import finding_line

_KEPT_SPIKES, _LISTED_SPIKES = 100, 3
_QUIET_STEPS = 200  # after a spike has been logged
_LEAD_STEPS = 50  # by which a spike may precede the divergence that it began
_STALL = {"plateau", "updates_too_small", "vanishing_gradients"}
_BLOW_UP = {"exploding_gradients", "updates_too_large", "dead_neurons", "saturated_neurons", "spike", "plateau"}
_NOT_LEARNING = _STALL | {"wrong_labels", "overfitting"}
# Each cause, in the order in which they are listed, with the findings that follow from it.
SYMPTOMS: dict[str, set[str]] = {
    "no_update": _NOT_LEARNING | {"gradients_discarded"},
    "gradients_not_cleared": _BLOW_UP | _NOT_LEARNING | {"diverged"},
    "gradients_discarded": _STALL,
    "not_in_optimizer": _STALL,
    "no_gradient": _STALL,
    "softmax_twice": _NOT_LEARNING | {"saturated_neurons", "dead_neurons"},
    "wrong_loss_input": _NOT_LEARNING | _BLOW_UP | {"diverged"},
    "loss_broadcast": _NOT_LEARNING | {"dead_neurons"},
    "samples_mixed": _NOT_LEARNING | {"future_leak"},
    "future_leak": set(),
    "labels_shifted": {"plateau"},
    "wrong_mode": {"overfitting"},
    "rate_collapsed": _STALL | {"precision_loss"},
    "ranks_diverged": set(),
    "evaluation_leak": set(),
    "data_repeats": {"spike", "plateau", "wrong_labels", "class_imbalance"},
    "precision_loss": _STALL,
    "optimizer_recreated": {"plateau"},
    "clipping_misplaced": {"exploding_gradients"},
    "diverged": {"exploding_gradients", "dead_neurons", "saturated_neurons", "spike"} | _NOT_LEARNING,
    "updates_too_large": {"plateau", "wrong_labels"},
}


class Finding(NamedTuple):
    kind: str
    layer: int | None
    evidence: str
    advice: str
    command: str = ""  # of wlab, if one helps
    place: Place | None = None  # in the user's code
    step: int | None = None  # at which it was found
    samples: Sequence[int] = ()


def mistake(kind: str, evidence: str, advice: str, place: Place | None, layer: int | None = None) -> Finding:
    return Finding(kind, layer, evidence, advice, "", place)


def causes_first(findings: list[Finding]) -> list[Finding]:
    """Without those that follow from another."""
    explained = set().union(*(SYMPTOMS.get(finding.kind, ()) for finding in findings))
    order = {kind: place for place, kind in enumerate(SYMPTOMS)}
    return sorted((f for f in findings if f.kind not in explained), key=lambda f: order.get(f.kind, len(order)))


class Findings:
    """They are kept in memory only, since a script may have been corrected by the time of a restart."""

    def __init__(self, state: State, metrics_log: MetricsLog) -> None:
        self._state, self._log = state, metrics_log
        self._found: dict[tuple[str, str], Finding] = {}  # by kind and variant
        self._logged: set[tuple[str, str]] = set()
        self._spikes: list[tuple[int, TracedSpike]] = []  # each with its branch
        self._spike_logged_at = -_QUIET_STEPS
        self.unchecked: dict[str, str] = {}  # from what could not be checked to the reason

    def report(self, finding: Finding, variant: str = "", *, again: bool = False) -> None:
        """With `again`, it replaces an earlier one of this kind and variant."""
        key = finding.kind, variant
        if again or key not in self._found:
            self._found[key] = finding = finding._replace(
                step=self._found[key].step if key in self._found else self._state.step
            )
            if key not in self._logged and self._is_unexplained(finding):
                self._logged.add(key)
                self._write(finding)

    def retract(self, kind: str, variant: str = "") -> None:
        self._found.pop((kind, variant), None)

    def has(self, kind: str, variant: str = "") -> bool:
        return (kind, variant) in self._found

    def notes(self) -> list[str]:
        return [f"The doctor could not check for {what}: {why}." for what, why in self.unchecked.items()]

    def warn(self, message: str) -> None:
        self._log.log(self._state.step, self._state.age, "warning", message)

    def add_spike(self, spike: TracedSpike) -> None:
        self._spikes = [*self._spikes[1 - _KEPT_SPIKES :], (self._log.branch, spike)]
        finding = _of_spike(spike)
        if abs(spike.step - self._spike_logged_at) >= _QUIET_STEPS and self._is_unexplained(finding):
            self._spike_logged_at = spike.step
            self._write(finding)

    def _is_unexplained(self, finding: Finding) -> bool:
        return not any(finding.kind in SYMPTOMS.get(kind, ()) for kind, _ in self._found)

    def _write(self, finding: Finding) -> None:
        line = finding_line(finding.kind, finding.place and str(finding.place), finding.evidence, finding.advice)
        self._log.log(self._state.step, self._state.age, "finding", line)

    def all(self) -> list[Finding]:
        """With the worst spikes that led to the present state. Of a burst of them, only the first counts."""
        path = self._log.lineage.path
        spikes = [spike for branch, spike in self._spikes if branch in path and spike.step <= path[branch].step]
        first = [spike for before, spike in zip([None, *spikes], spikes) if not before or spike.step > before.step + 5]
        worst = sorted(first, key=lambda spike: -spike.severity)[:_LISTED_SPIKES]
        found = [_with_its_spike(f, first) if f.kind == "diverged" else f for f in self._found.values()]
        return [*found, *map(_of_spike, sorted(worst))]


def _with_its_spike(diverged: Finding, spikes: list[TracedSpike]) -> Finding:
    """A divergence that began with a spike is best undone by going back to before that."""
    step = diverged.step or 0
    if not (recent := [spike for spike in spikes if step - _LEAD_STEPS <= spike.step <= step]):
        return diverged
    spike = recent[0]
    evidence, command = f"{diverged.evidence} {spike.evidence}", f"wlab restore --step {spike.began - 1}"
    return diverged._replace(evidence=evidence, layer=spike.layer, samples=spike.samples, command=command)


def _of_spike(spike: TracedSpike) -> Finding:
    return Finding(
        kind="spike",
        layer=spike.layer,
        evidence=spike.evidence,
        advice='Look at those samples, and go back if the run has not recovered. The rule "spike => skip" leaves out '
        "such updates.",
        command=f"wlab restore --step {spike.step - 1}",
        step=spike.step,
        samples=spike.samples,
    )
