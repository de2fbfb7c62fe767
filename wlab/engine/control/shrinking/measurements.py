"""What a shrink measures by running the model: importance, BatchNorm statistics, accuracy and inference time."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from wlab import frames
from wlab.engine.control.components import Components
from wlab.engine.control.shrinking.batches import Pass, TrainingBatches
from wlab.engine.data.dataset import LoadFailure
from wlab.engine.training.evaluation import Evaluated
from wlab.engine.training.host_copies import wait_for
from wlab.engine.training.neuron_stats import IMPORTANCE_BATCHES
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.engine.training.step_metrics import accuracy
from wlab.engine.training.task import Forward
from wlab.errors import Refused
from wlab.surgery.freezing import Floats
from wlab.surgery.isolation import preserve_state
from wlab.surgery.rng import derive_seed, seed_rngs
from wlab.surgery.shrinking import batch_norms
from wlab.surgery.shrinking.importance import Importance
from wlab.surgery.shrinking.input_moments import InputMoments
from wlab.surgery.tracing.tracer import tensors_in
from wlab.surgery.weight_guard import unguarded
from wlab.text import Note

NORM_BATCHES = MOMENT_BATCHES = 16
ACCURACY_BATCHES = 32  # of training data, in a run that has no evaluation
_TIMING_SECONDS, _TIMING_REPEATS = 0.25, 50


class Measurements:
    """None of them changes the run."""

    def __init__(self, components: Components, check: Callable[[], None], goal: ShrinkGoal | None) -> None:
        """With the goal of a shrink that is under way, the figures are measured as they were at its start."""
        self._state, self._evaluator, self._check = components.history.state, components.evaluator, check
        self._batches = TrainingBatches(components, check)
        self._latest: list[Pass] = []
        self.notes: dict[str, str] = {}  # by their codes
        has_own_batches = self._state.train.source.own_batches
        if self._batches.can_draw and (self._state.task.observed or has_own_batches):
            try:
                self._run_all(self._batches.draw(1, "check"))
            except Refused as refusal:  # the script passes something that is not in its batches
                if refusal.code != "unsupported_by_run":
                    raise
                self._batches.give_up()
            except LoadFailure:  # only the samples that its batch sampler puts together can be collated
                if not has_own_batches:
                    raise
                self._batches.give_up()
        if not self._batches.can_draw:
            self._latest = self._latest_if_usable()
        self.batch_size = goal.batch_size if goal else self._batches.size * self._batches.can_draw
        self.on_training_data = bool(goal and goal.on_training_data)
        self._needs_evaluation = bool(goal and "accuracy" in goal.before and not goal.on_training_data)

    def close(self) -> None:
        self._batches.close()

    @contextmanager
    def _isolated(self, *purpose: int | str, gradients: bool = False) -> Iterator[None]:
        state = self._state
        torch.clear_autocast_cache()
        try:
            with (
                torch.inference_mode(False),
                preserve_state(state.stateful_modules(), state.device),
                torch.set_grad_enabled(gradients),
                _without_reentry(),
            ):
                seed_rngs(derive_seed(state.seed, "shrink", *purpose))
                yield
        finally:
            torch.clear_autocast_cache()

    def _run_all(self, passes: Iterable[Pass]) -> None:
        for run in passes:
            with self._isolated():
                run()

    # Importance

    def importance(self, stage: int) -> Floats:
        """By label. The training steps' own gradients serve if there have been enough since the last removal."""
        state, neurons = self._state, self._state.neurons
        importance = Importance(state.network)
        if not importance.weights:  # so no neuron can go, and the refusal that follows says why
            return np.full(len(importance.graph.unit), np.nan)
        of_steps = importance.from_layers({layer: neurons.importance(layer) for layer in state.layers})
        is_known = not np.isnan(of_steps).all()
        is_fresh = state.shrink is not None and neurons.importance_is_settled
        if is_known and (is_fresh or not self._batches.can_draw):
            return of_steps
        passes: Iterable[Callable[[], Any]] = [state.network.forward] * IMPORTANCE_BATCHES
        if self._batches.can_draw:
            passes = self._batches.draw(IMPORTANCE_BATCHES, state.step, stage)
        else:
            self._note("few_samples", "No step has been taken, so the neurons were judged on a few samples only.")
        found = []
        for place, run in enumerate(passes):
            with self._isolated(state.step, stage, place, gradients=True):
                found.append(importance.of_batch(self._products(importance, run).cpu()))
        if not (found := [values for values in found if values is not None]):
            if not is_known:
                raise Refused("The neurons' importance is unknown. Take a step first.", code="not_enough_data")
            return of_steps
        is_measured = ~np.isnan(found).all(axis=0)
        return np.where(is_measured, np.nansum(found, axis=0) / len(found), of_steps)

    def _products(self, importance: Importance, run: Callable[[], Any]) -> Tensor:
        """A layer that the script has frozen may read neurons that it trains."""
        weights = list(dict.fromkeys(w for w in importance.weights if isinstance(w, torch.nn.Parameter)))
        untrained = [weight for weight in weights if not weight.requires_grad]
        gradients: dict[Tensor, Tensor | None] = {}
        try:
            for weight in untrained:
                weight.requires_grad_(True)
            if weights and (objective := self._objective(run())).requires_grad:
                gradients = dict(zip(weights, torch.autograd.grad(objective, weights, allow_unused=True)))
        except RuntimeError as error:  # another library's activation checkpointing may allow only `backward`
            if "checkpoint" not in str(error).lower():
                raise
        finally:
            for weight in untrained:
                weight.requires_grad_(False)
        return importance.products([gradients.get(weight) for weight in importance.weights], self._state.device)

    def _objective(self, result: Any) -> Tensor:
        """The loss. Where that is the script's own code, a random mixture of the outputs stands in for it."""
        if isinstance(result, Forward) and (not self._state.task.observed or result.losses is not None):
            return result.loss
        outputs = [t for t in tensors_in(result.output if isinstance(result, Forward) else result) if t.requires_grad]
        losses, others = [t for t in outputs if not t.ndim], [t for t in outputs if t.ndim]
        if not (losses and (isinstance(result, Forward) or not others)):
            losses = [(output.float() * torch.randn_like(output.float())).sum() for output in others]
        return sum(losses, torch.zeros(()))

    def input_moments(self, stage: int) -> InputMoments:
        """Of no layer, if wlab cannot make the run's batches."""
        moments = InputMoments(self._state.network)
        if self._batches.can_draw:
            with moments.recording():
                for place, run in enumerate(self._batches.draw(MOMENT_BATCHES, "inputs", self._state.step, stage)):
                    with self._isolated("inputs", place):
                        run()
        return moments

    # BatchNorm

    def _latest_if_usable(self) -> list[Pass]:
        network, latest = self._state.network, self._batches.latest()
        if not (latest and batch_norms.tracking(network)):
            return []
        try:
            return latest if batch_norms.resemble_running(network, self._statistics_on(latest)) else []
        except RuntimeError as error:  # the script has freed the batch
            if frames.out_of_memory(error):
                raise
            return []

    def norm_statistics(self, stage: int) -> dict[str, Tensor]:
        """New running statistics, by the buffer's name."""
        if not batch_norms.tracking(self._state.network):
            return {}
        if self._batches.can_draw:
            return self._statistics_on(self._batches.draw(NORM_BATCHES, "norms", self._state.step, stage))
        why = "wlab cannot make this run's batches itself, so BatchNorm"
        what = "was recalibrated on the last batch only" if self._latest else "was not recalibrated"
        self._note("norms_not_recalibrated", f"{why} {what}. Some dozens of training steps will do that.")
        return self._statistics_on(self._latest)

    def _statistics_on(self, passes: Iterable[Pass]) -> dict[str, Tensor]:
        found = []
        for place, run in enumerate(passes):
            with self._isolated("norms", place):
                found.append(batch_norms.of_batch(self._state.network, run))
        return batch_norms.averaged(self._state.network, found)

    # The figures of the reply

    def evaluate(self) -> Evaluated:
        """Without metrics if wlab can run the model neither on evaluation data nor on training data."""
        try:
            self._evaluator.prepare()
        except Refused as refusal:
            if refusal.code != "no_eval_data":
                raise
            return self._on_training_data(str(refusal))
        if self.on_training_data:
            return self._on_training_data("The script had not yet evaluated when the shrink began.")
        evaluation = self._evaluator.new_pass(records=False)
        while (result := evaluation.advance()) is None:
            self._check()
        return result

    def _on_training_data(self, why: str) -> Evaluated:
        task = self._state.task
        if self._needs_evaluation or not (self._batches.can_draw and task.classes):
            self._note("no_eval_data", f"The accuracy was not measured. {why}")
            return Evaluated({})
        counts = np.zeros(2, dtype=np.int64)
        for run in self._batches.draw(ACCURACY_BATCHES, "accuracy", size=self.batch_size):
            with self._isolated():
                self._state.stateful_modules().eval()
                counts += accuracy(task.judge(run()))
        correct, labelled = counts.tolist()
        self.on_training_data = bool(labelled)
        self._note("no_eval_data", f"The accuracy is that on {ACCURACY_BATCHES} batches of training data. {why}")
        return Evaluated({"eval-acc": 100 * correct / labelled} if labelled else {}, not_charted=["eval-acc"])

    def inference_time(self) -> dict[str, float]:
        """Of one batch in eval mode. Other work on the machine disturbs the shortest of several times least.

        `inference_waiting` is the share of all the passes' time in which this thread had no core.
        """
        state = self._state
        run: Callable[[], object] = state.network.forward
        if self.batch_size:
            if not self._batches.can_draw:  # a resumed script has not yet shown how it calls the model
                return {}
            run = next(self._batches.draw(1, "time", size=self.batch_size))
        times: list[float] = []
        with self._isolated():
            state.stateful_modules().eval()
            run()  # the weights that a pass writes to are backed up by now
            with unguarded():
                cpu_start = time.thread_time()
                while len(times) < 2 or (sum(times) < _TIMING_SECONDS and len(times) < _TIMING_REPEATS):
                    wait_for(state.device)
                    start = time.perf_counter()
                    run()
                    wait_for(state.device)
                    times.append(time.perf_counter() - start)
                cpu_seconds = time.thread_time() - cpu_start
        waiting = max(0.0, 1 - cpu_seconds / sum(times)) if state.device.type == "cpu" else 0.0
        return {"inference_seconds": min(times), "inference_waiting": waiting}

    def _note(self, code: str, text: str) -> None:
        self.notes[code] = Note(text, code)


@contextmanager
def _without_reentry() -> Iterator[None]:
    """`autograd.grad` does not reach the weights inside a reentrant checkpoint, so the other kind stands in for it."""

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    own = vars(CheckpointFunction).get("apply")
    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
    try:
        yield
    finally:
        if own is None:
            del CheckpointFunction.apply
        else:
            CheckpointFunction.apply = own  # type: ignore[method-assign]


def figures_of(evaluated: Evaluated) -> dict[str, float]:
    names = {"eval-acc": "accuracy", "eval-loss": "loss"}
    return {key: evaluated.metrics[name] for name, key in names.items() if name in evaluated.metrics}
