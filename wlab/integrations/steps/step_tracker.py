"""Follows a user's own loop, and calls the step boundary for it.

A step runs from a first forward pass to the main optimizer's update. The boundary comes with the next fetch, so that
the loop's scheduler and logging have run; or at once, if no fetch will come ahead of the next forward pass. With
several optimizers it also waits until no graph is left that one of them will still backpropagate. In a loop over
`run.batches`, it comes only when that asks for it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from wlab.engine.api import Batch, Call, Fault, Faulted, Forward, Interrupted, NonFinite, RankLost, Run, WorkerRun
from wlab.integrations.data.batch_matcher import BatchMatcher
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.notices import Notices
from wlab.integrations.steps.backward_passes import BackwardPass, join, mean_terms, total_loss
from wlab.integrations.steps.known_calls import KnownCalls
from wlab.integrations.steps.loop_optimizers import FollowedOptimizer, LoopOptimizers
from wlab.integrations.steps.pass_recorder import PassRecorder
from wlab.integrations.trials.pairing import Pairings
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.rng import fork_rng
from wlab.text import Note

MAX_SKIPS = 20  # updates in a row that a GradScaler may leave out
_TRACING = "the tracing of further modules"
_NO_BACKWARD = "There is no train-loss: the loop does not call `backward`."
_DISOBEYS = "the loop held a batch with a denied sample or an outdated label"


class StepTracker:
    def __init__(
        self,
        run: Run | WorkerRun,
        task: LoopTask,
        optimizers: LoopOptimizers,
        matcher: BatchMatcher,
        known_calls: KnownCalls,
        pairings: Pairings,
        notices: Notices,
        stop: Callable[[], object],
    ) -> None:
        self.run, self.task, self.optimizers = run, task, optimizers
        self.matcher, self.batch_filter = matcher, matcher.batch_filter
        self._state, self._notices, self._stop = run.state, notices, stop
        self.main_run = run if isinstance(run, Run) else None  # None on a rank other than 0
        self._has_network = run.state.has("network")
        self.passes, self._known_calls = PassRecorder(run.state, task, optimizers, matcher, notices), known_calls
        self.pairings, self.passes.read_tokens = pairings, run.step_hooks.read_tokens
        self.update_left_out: Callable[[], object] = lambda: None  # called before the script goes on
        self.scaler: Any = None  # the GradScaler that has scaled the latest loss
        # These are for a loop over `run.batches`.
        self.is_driven = False
        self.end_evaluations: Callable[[], object] = lambda: None
        self.is_in_loop = self.is_at_boundary = False
        self.discards_step = False  # it only showed how the model is called, and will be taken again
        self.due = True  # the boundary
        self.begun = False  # the step
        self.closed = False
        self.stale = False  # the weights have changed since the forward pass that the run was opened after
        self._debugger_has_step = self._stepped = False
        self._optimizers_revision = optimizers.revision
        self._is_first_call = True
        self._skips = 0
        self._recorded: tuple[int, dict[str, float]] = (0, {})
        self._batch: Batch | None = None  # set while the main optimizer makes its update
        self._notices.note("optimizers", self.optimizers.note(on_ranks=self.run.rank_sync is not None))

    # The boundary

    def boundary(self, *, from_loop: bool = False) -> None:
        if not self.due or (self.is_driven and not from_loop):
            return
        self.due = self.begun = False
        if self.pairings.current:
            self.pairings.current.end_step()
        self._state.script_trials.count_step(self._state.observed_epoch)
        self.matcher.count_held()
        if self.optimizers.several:
            self._finish_other_updates()
        if self._known_calls.untraced:
            self._notices.attempt(_TRACING, self._known_calls.trace)
        if not self.run.between_steps():
            self._stop()
            return
        self.batch_filter.rewrite_held(may_reuse=self.matcher.reuses or self.matcher.unmatched > 0)
        self.passes.step_begins()
        if (order := self._state.script_trials.order) or self.pairings.current:
            self.pairings.follow(order, is_compiled=self.passes.blind)
            self.passes.has_other_inputs = self.pairings.has_replaced_inputs if order else None
        if not self.run.is_quiet:
            self.run.step_hooks.timer.begin_cycle()

    def boundary_if_possible(self, calling: nn.Module | None = None) -> None:
        """A module that is called again no longer needs the graph of its last output."""
        if self.due and self.optimizers.several:
            waiting = (each for followed in self.optimizers.followed.values() for each in followed.pending.passes)
            if self.passes.graphs.exist(apart_from=calling) or (calling is None and not all(p.used for p in waiting)):
                return
        self.boundary()

    def _finish_other_updates(self) -> None:
        """They have made forward passes after the main update, and their losses belong to its step."""
        self.run.step_hooks.after_other_updates(stepped=self._stepped)
        self.run.debugger.abandon()
        if self._stepped or self.closed:
            self._record_other_losses(leading=False)
        self._stepped = False

    def _record_other_losses(self, *, leading: bool) -> None:
        losses = self.optimizers.losses(leading=leading)
        if self.main_run and losses and (self._state.step, losses) != self._recorded:
            self._recorded = self._state.step, losses
            self.main_run.record(losses)

    def answer_while_idle(self) -> None:
        """The script is evaluating, or collecting data."""
        if self.main_run is None or self.begun:
            return
        if self.due and self.main_run.rank_sync is None and not (self.matcher.will_fetch or self.is_driven):
            self.boundary_if_possible()
        else:
            self.main_run.answer_reads()

    def new_pass(self) -> None:
        """Over the training data. Since the last forward pass the loop may have loaded other weights."""
        if not self.optimizers.main.pending.passes and not self._skips:
            self.begun = False
            self.run.step_hooks.timer.begin()

    # Forward and backward passes

    def begin(self) -> None:
        if not self.begun and not self.closed:  # a Trainer takes one more step after a stop
            self.begun, self._debugger_has_step = True, False
            self.run.begin_step()

    def enters(self, call: Call) -> AbstractContextManager[None]:
        """A forward pass with gradients."""
        self.passes.blind = False
        if self._batch:  # LBFGS calls its closure many times
            return nullcontext()
        if self._is_first_call:
            self._is_first_call = False
            self.passes.before_first_boundary(call)
        if self.due and not (self.optimizers.several and any(tensor.grad_fn for tensor in call.tensors)):
            self.boundary_if_possible(call.module)
        if self.closed:
            return nullcontext()
        self.batch_filter.before_forward(lambda: call.tensors)
        if self._known_calls.is_new(call.module):
            self._notices.attempt(_TRACING, self._known_calls.learn, call)
        self.begin()
        if not self.run.is_quiet:
            self._show_to_debugger(call)
        self.passes.calls.append(call)
        measured = self.run.step_hooks.measured() if call.module.training else nullcontext()
        if self.task.class_scores.searching or isinstance(self.task.class_scores.source, nn.Module):
            return _both(measured, self.task.class_scores.capturing())
        return measured

    def _show_to_debugger(self, call: Call) -> None:
        run = self.run
        if not self._has_network or self.due or (self._debugger_has_step and not run.debugger.may_suspend):
            return
        if not self._debugger_has_step and run.debugger.passes_over_step():
            self._debugger_has_step = True
            return
        fetched = self.matcher.peek(call.tensors) if run.debugger.may_suspend else None
        batch = Batch((call.args, call.kwargs, None), fetched.ids if fetched else None, fetched.size if fetched else 1)
        if self._debugger_has_step:
            run.next_micro_batch(batch)
        else:
            self.task.saw(call, None)
            run.debugger.abandon()
            run.debugger.begin(batch, may_queue_tests=not self.optimizers.several)
        self._debugger_has_step = True

    def before_backward(self, value: Tensor, *, retains_graph: bool, scaled: bool) -> None:
        if self._batch or self.closed:
            return
        if self.passes.blind and self.batch_filter.last_data is not None:
            self.boundary()
            self.begin()
            self.passes.calls.append(call := self.task.guess(self.batch_filter.last_data))
            self._show_to_debugger(call)
        self.passes.before_backward(value, retains_graph=retains_graph, scaled=scaled)

    def after_backward(self) -> None:
        """The script may clip the gradients next."""
        if (new := self.passes.after_backward()) is None or self._batch:
            return
        main, scale = self.optimizers.main, self.scaler._scale if new.scaled and self.scaler else None
        for followed in self.optimizers.followed.values():
            if new in followed.pending.passes[-1:]:
                parameters = trained_by(followed.optimizer) if self.optimizers.several else None
                self.run.step_hooks.gradients_ready(parameters, scale, None if followed is main else followed.name)
        if new in main.pending.passes[-1:]:
            self.run.test_gradients(scale)

    # Updates

    def before_update(self, followed: FollowedOptimizer) -> None:
        if self._optimizers_revision != self.optimizers.revision:
            self._follow_new_optimizers()
        if (overflow := getattr(followed.optimizer, "found_inf", None)) is not None and overflow.item():
            return  # a fused optimizer leaves the update out by itself
        if followed is self.optimizers.main and not followed.pending.passes and self._has_nothing_to_do(followed):
            return
        self.begin()
        passes = followed.pending.take()
        if self.pairings.current:
            self.pairings.current.before_update(followed)
        try:
            if self.discards_step:
                self.stale &= followed is not self.optimizers.main
                raise Interrupted
            if self.stale:
                self.stale = followed is not self.optimizers.main
                self._notices.warn("The first batch makes no update: the weights were changed after its forward pass.")
                raise Interrupted
            if any(each.is_skipped for each in passes) or (
                self._state.drops_next_update and followed is self.optimizers.main
            ):
                self._count_batches(passes)
                raise Interrupted
            self._require_obedience(passes)
            if followed is self.optimizers.main:
                self._before_main_update(passes)
            else:
                self._before_other_update(followed, passes)
            followed.updating = True  # only now, since the checks may suspend the step for any length of time
        except (NonFinite, Faulted, Interrupted, RankLost) as error:
            self._drop(error, followed, passes)
            if isinstance(error, RankLost):
                self.boundary()

    def _require_obedience(self, passes: list[BackwardPass]) -> None:
        if not all(each.obeys for each in passes):
            self._notices.warn(f"Step {self._state.step + 1:,} makes no update: {_DISOBEYS}.")
            raise Interrupted

    def _has_nothing_to_do(self, followed: FollowedOptimizer) -> bool:
        """Some scripts call `step` without gradients, to silence a scheduler's warning."""
        if self.stale:
            return False
        return all(parameter.grad is None for parameter in trained_by(followed.optimizer))

    def _sharing(self, passes: list[BackwardPass]) -> list[FollowedOptimizer]:
        """The optimizers whose next update has gradients from these passes too."""
        return [f for f in self.optimizers.followed.values() if any(each in passes for each in f.pending.passes)]

    def _before_main_update(self, passes: list[BackwardPass]) -> None:
        self._skips = 0
        hooks, several = self.run.step_hooks, self.optimizers.several
        if not passes:  # the script has set the gradients itself
            self._notices.note("loss", Note(_NO_BACKWARD, "no_train_loss"))
            passes, self.task.has_loss = [self.passes.without_backward()], False
            self._require_obedience(passes)
            if self._state.batches_to_skip:
                self._state.batches_to_skip -= 1
                raise Interrupted
        elif not self.task.has_loss:
            self.task.has_loss = True
            self._notices.note("loss", None)
        batch, result = join(passes, self._state.epoch, averages=not several)
        if terms := mean_terms(passes):
            result = result._replace(terms=terms)
        if pixels := [each.pixels for each in passes if each.pixels is not None]:
            result = result._replace(pixels=torch.stack(pixels)[:, None])
        hooks.tokens, hooks.has_other_updates = [each.tokens for each in passes if each.tokens], several
        if len(passes) > 1:
            self._count_batches(passes)
        if several:
            self._record_other_losses(leading=False)  # those that came after the boundary
            for each in passes:
                each.is_main_loss = True
            if not any(each.scaled for each in passes):  # scaled gradients may overflow, which the scaler deals with
                for other in self._sharing(passes):
                    hooks.check_other_update(batch, other.optimizer, result.loss)
            hooks.before_other_update(self.optimizers.main.optimizer)
        self.run.before_update(batch, result)
        self._batch, self.passes.muted = batch, True

    def _count_batches(self, passes: list[BackwardPass]) -> None:
        batches = sum(each.is_new_batch for each in passes)
        self.matcher.batches_per_step = max(self.matcher.batches_per_step, batches)

    def _before_other_update(self, followed: FollowedOptimizer, passes: list[BackwardPass]) -> None:
        hooks = self.run.step_hooks
        batch, _ = join(passes or [BackwardPass(Forward(torch.zeros(()), None, None, None))], 0, averages=False)
        loss = total_loss(passes) if passes else torch.zeros(())
        try:  # all ranks must decide alike, and they share only the gradients
            hooks.check_other_update(batch, followed.optimizer, torch.zeros_like(loss) if self.run.rank_sync else loss)
        except NonFinite as error:
            raise NonFinite(f"{error} in the update of `{followed.name}`") from None
        if passes and not all(each.is_main_loss for each in passes):
            followed.losses.append(loss.item())
            self.task.loss_measures_progress = False
        hooks.before_other_update(followed.optimizer)

    def _drop(self, error: BaseException, followed: FollowedOptimizer, passes: list[BackwardPass]) -> None:
        """Without gradients, the update that follows changes nothing."""
        with fork_rng(device=self.task.device):
            self.run.abandon_step(error)
        for dropped in (followed, *self._sharing(passes)):
            dropped.pending.take()
            for parameter in trained_by(dropped.optimizer):
                parameter.grad = None
        if followed is self.optimizers.main and not self.discards_step:
            self.run.update_dropped()
            self.update_left_out()
        self.due, self.begun = True, False

    def after_update(self, followed: FollowedOptimizer) -> None:
        updated, followed.updating = followed.updating, False
        if followed is self.optimizers.main and (batch := self._batch):
            self.run.after_step(batch)
            self._batch, self.due, self.begun, self._stepped = None, True, False, True
            self.passes.muted = False
            if self.optimizers.several:
                self._record_other_losses(leading=True)
                for each in self.optimizers.followed.values():
                    each.losses.clear()
                self.passes.graphs.count_step()
            self.passes.forget()
        elif updated:
            self.run.step_hooks.after_other_update(followed.optimizer)
            if self.optimizers.updates_since_main > len(self.optimizers.followed) and not self.run.rank_sync:
                self.due = True  # the main optimizer is resting, and commands need their turn
        if self.pairings.current:
            self.pairings.current.after_update(followed)

    def after_outermost_update(self) -> None:
        if not self.matcher.will_fetch and not self.optimizers.several:
            self.boundary()

    def scaler_updated(self) -> None:
        """If passes are left, the scaler has skipped their update."""
        main = self.optimizers.main
        if self._batch or all(each.used for each in main.pending.passes):
            return
        passes = main.pending.take()
        self.update_left_out()
        if self.main_run and self.main_run.has_rule_for_nan and not self.run.rank_sync:
            batch, result = join(passes, self._state.epoch, averages=False)
            try:  # no scale cures a loss that is not finite, and its forward pass may have spoilt the buffers
                self.run.step_hooks.check_loss(batch, result.loss)
            except NonFinite as error:
                self._drop(error, main, passes)
                return
        self._skips += 1
        if self._skips >= MAX_SKIPS:
            step, self._skips = self._state.step + 1, 0
            message = (
                f"Step {step:,}: the GradScaler skipped {MAX_SKIPS} updates in a row, so the gradients stay "
                "non-finite at any scale."
            )
            self._drop(Faulted(Fault(step, message)), main, [])

    def _follow_new_optimizers(self) -> None:
        self._optimizers_revision = self.optimizers.revision
        self.run.step_hooks.use_optimizer(self.optimizers.combined())
        self._notices.note("optimizers", self.optimizers.note(on_ranks=self.run.rank_sync is not None))

    @contextmanager
    def as_at_boundary(self) -> Iterator[None]:
        """A loop over `run.batches` is saved as it was at the start of its step, which it will take again."""
        with self.run.step_hooks.as_at_start() if self.is_driven and self.begun else nullcontext():
            yield

    @property
    def is_after_update(self) -> bool:
        """In a loop over `run.batches`. The script may not have stepped its scheduler or its EMA yet."""
        return self.is_driven and (self.discards_step or (self.due and not self.is_at_boundary))

    def close(self, *, after_error: bool) -> None:
        self.closed = True
        if self.pairings.current:
            self.pairings.current.end_step()
            self.pairings.current = None
        self.passes.forget()
        self.batch_filter.release()
        self._state.schedule.unscale_groups()
        updating = self.run.step_hooks.updating or any(f.updating for f in self.optimizers.followed.values())
        if self.optimizers.several and not updating:
            self._finish_other_updates()
        self.run.debugger.abandon()
        if self.main_run:
            # In an update, some weights may have moved.
            is_whole = not (updating or self.discards_step or (after_error and self.is_after_update))
            with self.as_at_boundary() if self.main_run.job is None else nullcontext():
                self.main_run.close(save=is_whole, in_step=self.begun)
        elif isinstance(self.run, WorkerRun):
            self.run.close(in_step=self.begun)


@contextmanager
def _both(first: AbstractContextManager[Any], second: AbstractContextManager[Any]) -> Iterator[None]:
    with first, second:
        yield
