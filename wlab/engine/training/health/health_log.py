"""Turns the steps' measurements into the points of the health curves, and into rows of per-layer statistics."""

import math
import time

from wlab.engine.training.budget import Budget
from wlab.engine.training.health.resources import Resources
from wlab.engine.training.health.squares import Squares
from wlab.engine.training.health.step_health import Measured
from wlab.engine.training.state import State
from wlab.engine.training.step_timer import StepTimer
from wlab.storage.layer_log import Module
from wlab.storage.metrics_log import MetricsLog

FIRST_STEPS = 100  # each have a point in every curve. After them only grad-norm does, and the others go by a budget
MAX_GROUPS = 32  # whose learning rates are recorded
_CLIPPED_BELOW = 0.999  # times the squared norm after the backward pass
_SPIKE = 3  # times the running mean of grad-norm. Such a step's gradients are kept for each layer
_STEPS_FOR_A_SPIKE = 8  # on average, so that wild gradients do not fill the disk


def squares_of(measured: Measured) -> Squares:
    layout, gradients = measured.layout, measured.gradients
    table = layout.by_parameter(
        [*measured.other_gradients.values(), *([gradients] if gradients else [])], measured.updates
    )
    return Squares(measured.step, layout.total(gradients), layout.total(measured.used_gradients), table)


class HealthLog:
    def __init__(self, state: State, metrics_log: MetricsLog, ranks: int) -> None:
        self._state, self._log, self._resources = state, metrics_log, Resources(state.device)
        self.next_point_at, self.has_point = 0.0, False  # the latest step is to get the curves that go by the clock
        self.budget = Budget(0.001, shortest=0.25, longest=1.0)
        self._rates: dict[str, float] = {}  # of that step
        self._judged = self._clipped = 0  # of the steps since the last such one
        self._modules: tuple[object, list[Module]] = (None, [])
        self._usual_norm, self._spikes_allowed = math.inf, float(_STEPS_FOR_A_SPIKE)
        self._was_spike = False
        self._scale: tuple[int, float] | None = None  # the latest that was recorded, with its step
        # Under FSDP2 a step's measurements wait for those of the other ranks.
        self._shards = ranks if state.sharded else 1
        self._waiting: dict[int, tuple[Measured, list[Squares]]] = {}
        state.change_listeners.append(self._changed)

    def _changed(self, change: object) -> None:
        self.next_point_at, self._scale, self._waiting = 0.0, None, {}

    def before_update(self) -> None:
        """Call this from `next_point_at` on, while the groups have the learning rates that the update uses."""
        groups = self._state.schedule.groups
        lead, *others = [group for group in groups if group["params"]][:MAX_GROUPS] or [{}]
        places = {id(group): place for place, group in enumerate(groups)}
        named = {"lr": lead} | {f"lr-{places[id(group)]}": group for group in others}
        self._rates = {name: float(g["lr"]) for name, g in named.items() if g.get("lr") is not None}
        self.has_point = True
        self.next_point_at = time.monotonic() + self.budget.interval if self._state.step + 1 >= FIRST_STEPS else 0.0

    def step_ended(self, timer: StepTimer) -> None:
        if not self.has_point:
            return
        points, cycles, self.has_point = self._rates | self._resources.measure(), timer.take_cycles(), False
        if self._judged:
            points["grad-clipped"] = self._clipped / self._judged
        self._judged = self._clipped = 0
        if cycles.steps and cycles.seconds:
            points["step-time"] = cycles.seconds / cycles.steps
            if cycles.waited is not None:
                points["data-wait"] = cycles.waited / cycles.steps
            points |= self._state.tokens.speed(cycles.samples / cycles.seconds)
        self._log.record_health(self._state.step, self._state.age, points)

    def add(self, steps: list[Measured]) -> None:
        if self._shards == 1:
            self._log.record_health_steps([self._points_of(measured) for measured in steps])
        else:
            self._waiting |= {each.step: (each, [squares_of(each)]) for each in steps}

    def add_shard(self, squares: Squares) -> None:
        if squares.step not in self._waiting:
            return
        measured, shards = self._waiting[squares.step]
        shards.append(squares)
        if len(shards) == self._shards:
            self._waiting = {step: entry for step, entry in self._waiting.items() if step > squares.step}
            for other in shards[1:]:
                shards[0] = shards[0].plus(other)
            self._log.record_health(*self._points_of(measured, shards[0]))

    def _points_of(self, measured: Measured, of_shards: Squares | None = None) -> tuple[int, int, dict[str, float]]:
        """It also records the statistics of the layers, if the step has any."""
        points, is_spike, gradients, used = {}, False, measured.gradients, measured.used_gradients
        if gradients is not None:
            norm = points["grad-norm"] = math.sqrt(of_shards.gradient) if of_shards else gradients.total()
            is_spike = self._is_spike(norm)
            self._judged += used is not None
            if used is not None and (of_shards or used is not gradients):
                squared_norm_used = of_shards.used_gradient if of_shards else used.total() ** 2
                self._clipped += squared_norm_used < _CLIPPED_BELOW * norm**2
            if gradients.scale is not None:
                points |= self._scale_point(measured.step, gradients.scale.item())
        follows_spike, self._was_spike = self._was_spike, is_spike  # so that the heat map shows where it ended
        if measured.updates or is_spike or follows_spike:
            squares = of_shards or squares_of(measured)
            if measured.updates and not math.isnan(ratio := squares.update_ratio):
                points["update-ratio"] = ratio
            assert squares.by_parameter is not None
            values = measured.layout.statistics(squares.by_parameter, measured.outputs)
            self._log.record_layers(measured.step, self._modules_of(measured), values)
        return measured.step, measured.age, points

    def _is_spike(self, norm: float) -> bool:
        usual = self._usual_norm
        self._usual_norm = norm if math.isinf(usual) else usual + (min(norm, _SPIKE * usual or norm) - usual) / 16
        self._spikes_allowed = min(_STEPS_FOR_A_SPIKE, self._spikes_allowed + 1 / _STEPS_FOR_A_SPIKE)
        is_spike = norm > _SPIKE * usual and self._spikes_allowed >= 1
        self._spikes_allowed -= is_spike
        return is_spike

    def _scale_point(self, step: int, scale: float) -> dict[str, float]:
        """It seldom changes."""
        if self._scale and self._scale[1] == scale and FIRST_STEPS < step < self._scale[0] + 32:
            return {}
        self._scale = step, scale
        return {"loss-scale": scale}

    def _modules_of(self, measured: Measured) -> list[Module]:
        if self._modules[0] is not measured.layout:
            modules = [Module(owner.name, owner.type, owner.layer) for owner in measured.layout.owners]
            self._modules = measured.layout, modules
        return self._modules[1]
