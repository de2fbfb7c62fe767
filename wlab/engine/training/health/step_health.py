"""Takes each step's measurements, at the moments that the step hooks name."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wlab.engine.training.health.layer_probes import OutputProbe, Outputs, UpdateProbe, Updates
from wlab.engine.training.health.norms import Norms, gradients_of, norms_soon
from wlab.engine.training.health.squares import Layout
from wlab.engine.training.host_copies import to_host_soon, wait_for
from wlab.engine.training.state import State
from wlab.surgery.owners import owners_of


@dataclass(slots=True)
class Measured:
    """Of one step. On an accelerator, its tensors are on their way to the host."""

    layout: Layout
    gradients: Norms | None = None  # of the main optimizer, after the backward pass
    other_gradients: dict[object, Norms] = field(default_factory=dict)  # by optimizer
    used_gradients: Norms | None = None  # at the update
    outputs: Outputs | None = None
    updates: Updates | None = None
    step: int = 0
    age: int = 0


class StepHealth:
    def __init__(self, state: State, attempt: Callable[..., object], rank: int) -> None:
        self._state, self._rank = state, rank if state.sharded else None
        self.outputs = OutputProbe(attempt)
        self._layout: Layout | None = None
        self._update_probe: UpdateProbe | None = None
        self.current: Measured | None = None
        self.last: Measured | None = None  # the latest step that was finished
        self.last_with_outputs: Measured | None = None
        self.finished: list[Measured] = []  # whoever records them takes them out

    def begin(self, measuring: bool, changed: bool) -> None:
        """`changed` says whether the model may have other modules or parameters than in the last step."""
        if self._layout is None or changed:
            self._layout = Layout(owners_of(self._state.network), self._rank)
        self.begin_plain()
        if measuring:
            self.outputs.clear()
            self._update_probe = UpdateProbe(self._layout.parameters)

    def begin_plain(self) -> None:
        """Of a step that gets only the gradients' norms."""
        self.current = Measured(self._layout) if self._layout else None
        self._update_probe = None

    def measuring_outputs(self) -> AbstractContextManager[None]:
        return self.outputs.attached(self._layout.owners if self._layout else [])

    def norms(self, parameters: Iterable[Tensor], scale: Tensor | None = None) -> Norms:
        device = self._state.device
        norms = norms_soon(device, *gradients_of(parameters))
        return norms if scale is None else norms._replace(scale=to_host_soon(scale, device))

    def gradients_ready(self, parameters: Iterable[Tensor], scale: Tensor | None, optimizer: object) -> None:
        """Nothing has clipped them yet. `optimizer` is None for the main one. The last call of a step counts."""
        if current := self.current:
            if optimizer is None:
                current.gradients = self.norms(parameters, scale)
            else:
                current.other_gradients[optimizer] = self.norms(parameters, scale)

    def checked(self, norms: Norms) -> None:
        """These are the guard's, from just before the update. In wlab's own loop they serve for grad-norm too.

        A script may have clipped the gradients since its backward pass, and a write through `.data` leaves no trace.
        """
        if (current := self.current) is None:
            return
        current.used_gradients = norms
        if current.gradients is None:
            if not self._state.task.observed:
                current.gradients = norms
        elif current.other_gradients:
            main = set(current.gradients.parameters)
            pairs = [(parameter, norm) for parameter, norm in zip(norms.parameters, norms.read()) if parameter in main]
            current.used_gradients = Norms([parameter for parameter, _ in pairs], [norm for _, norm in pairs])

    def updated(self) -> None:
        if current := self.current:
            current.step, current.age = self._state.step, self._state.age

    def finish(self) -> None:
        """Call this after all the updates of a step."""
        current, probe = self.current, self._update_probe
        if current is None or not current.step:
            return
        self.current = self._update_probe = None
        if probe:
            current.outputs = self.outputs.take(self._state.device)
            with torch.no_grad():
                current.updates = probe.finish(self._state.device)
        for earlier in reversed(self.finished[-2:]):
            if earlier.step >= current.step:  # a fused step was taken back
                self.finished.pop()
        self.finished.append(current)
        self.last, self.last_with_outputs = current, current if current.outputs else self.last_with_outputs

    def abandon(self) -> None:
        if self.current and not self.current.step:
            self.current = self._update_probe = None
            self.outputs.clear()

    def take_arrived(self, *, wait: bool) -> list[Measured]:
        """Each step has a sync, which completes the copies that were started two steps before it at the latest.

        Without `wait`, another thread may call this while the training thread finishes a step.
        """
        device = self._state.device
        arrived = self.finished[:] if wait or device.type == "cpu" else self.finished[:-2]
        if arrived and wait:
            wait_for(device)
        del self.finished[: len(arrived)]
        return [measured for measured in arrived if measured.step <= self._state.step]
