"""Follows a user's own loop, and calls the step boundary for it.

A step runs from a first forward pass to the main optimizer's update. The boundary comes with the next fetch, so that
the loop's scheduler and logging have run; or at once, if no fetch will come ahead of the next forward pass. With
several optimizers it also waits until no graph is left that one of them will still backpropagate.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from wlab.engine.api import Batch, Fault, Faulted, Forward, Interrupted, NonFinite, RankLost, Run, WorkerRun, scores_of
from wlab.integrations.backward_passes import BackwardPass, PendingGraphs, join, total_loss
from wlab.integrations.data.batch_filter import BatchFilter, Claim
from wlab.integrations.data.sample_reader import Reading, SampleReader, main_loss
from wlab.integrations.loop_optimizers import FollowedOptimizer, LoopOptimizers
from wlab.integrations.loop_task import Call, LoopTask
from wlab.integrations.loss_ops import MEAN, Loss
from wlab.integrations.loss_terms import TrainingLoss
from wlab.integrations.notices import Notices
from wlab.surgery.combined_optimizer import trained_by
from wlab.surgery.rng import fork_rng
from wlab.surgery.tracing.tracer import tensors_in
from wlab.surgery.transaction import Transaction
from wlab.text import Note

MAX_SKIPS = 20  # updates in a row that a GradScaler may leave out
_MAX_CALLS, _MAX_LOSSES = 16, 8  # that are remembered for one backward pass
_RECORDS = "per-sample records"
_DISOBEYS = "the loop held a batch with a denied sample or an outdated label"


class StepTracker:
    def __init__(
        self,
        run: Run | WorkerRun,
        task: LoopTask,
        optimizers: LoopOptimizers,
        batch_filter: BatchFilter,
        notices: Notices,
        stop: Callable[[], object],
    ) -> None:
        self.run, self.task, self.optimizers, self.batch_filter = run, task, optimizers, batch_filter
        self._state, self._notices, self._stop = run.state, notices, stop
        self.main_run = run if isinstance(run, Run) else None  # None on a rank other than 0
        self._has_network = run.state.has("network")
        self.reader, self.training_loss = SampleReader(run.state, task, notices), TrainingLoss()
        self.due = True  # the boundary
        self.begun = False  # the step
        self.blind = False  # the model's call is hidden in compiled code
        self.closed = False
        self.stale = False  # the weights have changed since the forward pass that the run was opened after
        self._untraced_calls = self._debugger_has_step = self._stepped = False
        self._optimizers_revision = optimizers.revision
        self._skips = 0
        self._recorded: tuple[int, dict[str, float]] = (0, {})
        self._batch: Batch | None = None  # set while the main optimizer makes its update
        self._graphs = PendingGraphs()
        # Since the last backward pass.
        self._calls: deque[Call] = deque(maxlen=_MAX_CALLS)
        self._output: Any = None
        self._losses: list[Loss] = []
        self._under_way: tuple[BackwardPass, Reading | None] | None = None
        self._note_optimizers()

    # The boundary

    def boundary(self) -> None:
        if not self.due:
            return
        self.due = self.begun = False
        if self.optimizers.several:
            self._finish_other_updates()
        if self._untraced_calls:
            self._trace_new_calls()
        if not self.run.between_steps():
            self._stop()
            return
        self.batch_filter.rewrite_held()
        self.run.step_hooks.timer.begin()

    def boundary_if_possible(self, calling: nn.Module | None = None) -> None:
        """A module that is called again no longer needs the graph of its last output."""
        if self.due and self.optimizers.several:
            waiting = (each for followed in self.optimizers.followed.values() for each in followed.pending.passes)
            if self._graphs.exist(apart_from=calling) or (calling is None and not all(p.used for p in waiting)):
                return
        self.boundary()

    def _finish_other_updates(self) -> None:
        """They have made forward passes after the main update, and their losses belong to its step."""
        self.run.step_hooks.after_other_updates(stepped=self._stepped)
        if self.main_run:
            self.main_run.debugger.abandon()
        if self._stepped or self.closed:
            self._record_other_losses(leading=False)
        self._stepped = False

    def _record_other_losses(self, *, leading: bool) -> None:
        losses = self.optimizers.losses(leading=leading)
        if self.main_run and losses and (self._state.step, losses) != self._recorded:
            self._recorded = self._state.step, losses
            self.main_run.record(losses)

    def _trace_new_calls(self) -> None:
        self._untraced_calls = False
        self._state.network.trace_new_calls()
        with Transaction() as tx:
            self._state.network.set_rates(tx, {})

    def answer_while_idle(self) -> None:
        """The script is evaluating, or collecting data."""
        if self.main_run is None or self.begun:
            return
        if self.due and self.main_run.rank_sync is None and not self.batch_filter.will_fetch:
            self.boundary_if_possible()
        else:
            self.main_run.answer_reads()

    def new_pass(self) -> None:
        """Over the training data. Since the last forward pass the loop may have loaded other weights."""
        if not self.optimizers.main.pending.passes and not self._skips:
            self.begun = False
            self.run.step_hooks.timer.begin()

    # Forward passes

    def begin(self) -> None:
        if not self.begun and not self.closed:  # a Trainer takes one more step after a stop
            self.begun, self._debugger_has_step = True, False
            self.run.begin_step()

    def enters(self, call: Call) -> AbstractContextManager[None]:
        """A forward pass with gradients."""
        self.blind = False
        if self._batch:  # LBFGS calls its closure many times
            return nullcontext()
        if self.due and not (self.optimizers.several and any(tensor.grad_fn for tensor in call.tensors)):
            self.boundary_if_possible(call.module)
        if self.closed:
            return nullcontext()
        self.batch_filter.before_forward(lambda: call.tensors)
        if self._has_network and call.module not in self.task.examples:
            self._notices.attempt("the tracing of further modules", self._learn, call)
        self.begin()
        self._show_to_debugger(call)
        self._calls.append(call)
        measured = self.run.step_hooks.measured() if call.module.training else nullcontext()
        if self.task.class_scores.searching or isinstance(self.task.class_scores.source, nn.Module):
            return _both(measured, self.task.class_scores.capturing())
        return measured

    def _learn(self, call: Call) -> None:
        self.task.learn(call, call.size)
        network = self._state.network
        self._untraced_calls = True
        if network.has_freezes:  # which must hold for the norms that go with the new layers too
            network.restore_frozen_buffers()
            self._trace_new_calls()
            network.before_update()

    def _show_to_debugger(self, call: Call) -> None:
        run = self.main_run
        if run is None or not self._has_network or self.due or (self._debugger_has_step and not run.debugger.closely):
            return
        fetched = self.batch_filter.peek(call.tensors) if run.debugger.closely else None
        batch = Batch((call.args, call.kwargs, None), fetched.ids if fetched else None, fetched.size if fetched else 1)
        if self._debugger_has_step:
            run.next_micro_batch(batch)
        else:
            self.task.saw(call, None)
            run.debugger.abandon()
            run.debugger.begin(batch)
        self._debugger_has_step = True

    def left(self, output: Any) -> None:
        if self._calls:
            self._output = output
            if self.optimizers.several:
                self._graphs.add(self._calls[-1].module, tensors_in(output))

    def loss(self, loss: Loss) -> None:
        if loss.reduction is not None and len(self._losses) < _MAX_LOSSES and not self._batch:
            self._losses.append(loss)
            compiled = self.blind or not self._has_network or self._state.network.compiled
            if not self.training_loss.is_whole and self.reader.checks_next and not compiled:
                self.training_loss.follower.follow(loss.result)

    def forget(self) -> None:
        """What has run since the last backward pass is not part of a step."""
        self._calls.clear()
        self._output, self._losses = None, []
        self.training_loss.follower.release()

    # Backward passes

    def before_backward(self, value: Tensor, *, retains_graph: bool) -> None:
        if self._batch or self.closed:
            return
        if self.blind and self.batch_filter.last_data is not None:
            self.boundary()
            self.begin()
            self._calls.append(self.task.guess(self.batch_filter.last_data))
            self._show_to_debugger(self._calls[-1])
        several = self.optimizers.several
        self._graphs.retaining = retains_graph
        for followed in self.optimizers.followed.values():
            followed.pending.before_backward(may_be_anothers=several or not self._calls)
        new = BackwardPass(Forward(value.detach().mean() if value.ndim else value.detach().clone(), None, None, None))
        self._under_way = new, self._describe(new, value) if self._calls else None
        self.forget()

    def _describe(self, new: BackwardPass, value: Tensor) -> Reading:
        calls, output, losses = list(reversed(self._calls)), self._output, self._losses
        call, several = calls[0], self.optimizers.several

        def inputs() -> list[Tensor]:
            return [tensor for each in calls for tensor in each.tensors]

        claim = self.batch_filter.claim(inputs, losses[0].target if losses else None)
        if claim.starts_epoch:
            self._state.observed_epoch += 1
        own = scores_of(output)
        size = _size_of(claim, call, own)
        loss = main_loss(losses, output, size)
        training, checked = self.training_loss, self.reader.checks_next
        if checked:
            training.note(loss, value)
            training.of_output = loss is not None and own is not None and loss.scores.data_ptr() == own.data_ptr()
        is_direct = loss is not None and (own is loss.scores or getattr(output, "loss", None) is not None)
        target: Any = loss and loss.target
        self.task.saw(call, loss if is_direct and len(losses) == 1 else None, repeatable=not several)
        if several:  # its passes cannot be run again, so a NaN is looked for in the batch itself
            target = claim.batch and claim.batch.tensors
        new.batch = Batch((call.args, call.kwargs, target), claim.ids, size)
        new.obeys = claim.obeys
        new.is_new_batch = claim.is_new and (claim.batch is not None or not several)
        new.is_batch_mean = loss is not None and training.is_unscaled and loss.reduction == MEAN
        new.first_input = next((weakref.ref(arg) for arg in call.args if isinstance(arg, Tensor)), None)
        alone = claim.is_new and (not several or call.module is self.task.model)
        reading = Reading(inputs, claim.batch, size, checked, alone, loss, len(losses), training.is_whole)
        self._notices.attempt(_RECORDS, self.reader.before_backward, reading, output, losses)
        return reading

    def after_backward(self) -> None:
        if self._under_way is None:
            return
        (new, reading), self._under_way = self._under_way, None
        if reading:
            new.result = (
                self._notices.attempt(_RECORDS, self.reader.after_backward, reading, new.result.loss) or new.result
            )
        for followed in self.optimizers.followed.values():
            followed.pending.after_backward(new)

    def skip_backward(self) -> None:
        """In place of a backward pass through a stale graph. A GradScaler insists on gradients."""
        for followed in self.optimizers.followed.values():
            for parameter in trained_by(followed.optimizer):
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        self.forget()

    # Updates

    def before_update(self, followed: FollowedOptimizer) -> None:
        if self._optimizers_revision != self.optimizers.revision:
            self._follow_new_optimizers()
        if (overflow := getattr(followed.optimizer, "found_inf", None)) is not None and overflow.item():
            return  # a fused optimizer leaves the update out by itself
        if followed is self.optimizers.main and self._has_nothing_to_do(followed):
            return
        followed.updating = True
        self.begin()
        passes = followed.pending.take()
        try:
            if self.stale:
                self.stale = followed is not self.optimizers.main
                self._notices.warn("The first batch makes no update: the weights were changed after its forward pass.")
                raise Interrupted
            if not all(each.obeys for each in passes):
                self._notices.warn(f"Step {self._state.step + 1:,} makes no update: {_DISOBEYS}.")
                raise Interrupted
            if followed is self.optimizers.main:
                self._before_main_update(passes)
            else:
                self._before_other_update(followed, passes)
        except (NonFinite, Faulted, Interrupted, RankLost) as error:
            self._drop(error, followed, passes)
            if isinstance(error, RankLost):
                self.boundary()

    def _has_nothing_to_do(self, followed: FollowedOptimizer) -> bool:
        """Some scripts call `step` without gradients, to silence a scheduler's warning."""
        if followed.pending.passes or self.stale:
            return False
        return all(parameter.grad is None for parameter in trained_by(followed.optimizer))

    def _sharing(self, passes: list[BackwardPass]) -> list[FollowedOptimizer]:
        """The optimizers whose next update has gradients from these passes too."""
        return [f for f in self.optimizers.followed.values() if any(each in passes for each in f.pending.passes)]

    def _before_main_update(self, passes: list[BackwardPass]) -> None:
        self._skips = 0
        hooks, several = self.run.step_hooks, self.optimizers.several
        if not passes:  # the script has set the gradients itself
            passes = self._pass_without_backward()
        elif not self.task.has_loss:
            self.task.has_loss = True
            self._notices.note("loss", None)
        batch, result = join(passes, self._state.epoch, averages=not several)
        if several:
            self._record_other_losses(leading=False)  # those that came after the boundary
            for each in passes:
                each.is_main_loss = True
            for other in self._sharing(passes):
                hooks.check_other_update(batch, other.optimizer, result.loss)
            hooks.before_other_update(self.optimizers.main.optimizer)
        self.run.before_update(batch, result)
        self._batch = batch

    def _pass_without_backward(self) -> list[BackwardPass]:
        self._notices.note("loss", Note("There is no train-loss: the loop does not call `backward`.", "no_train_loss"))
        batch, obeys = None, True
        if calls := list(self._calls):
            claim = self.batch_filter.claim(lambda: [tensor for call in calls for tensor in call.tensors], None)
            size, obeys = _size_of(claim, calls[-1], None), claim.obeys
            batch = Batch((calls[-1].args, calls[-1].kwargs, None), claim.ids, size)
            self.task.saw(calls[-1], None, repeatable=False)
        if not obeys:
            self._notices.warn(f"Step {self._state.step + 1:,} makes no update: {_DISOBEYS}.")
            raise Interrupted
        self.task.has_loss = False
        return [BackwardPass(Forward(torch.zeros(()), None, None, None), batch)]

    def _before_other_update(self, followed: FollowedOptimizer, passes: list[BackwardPass]) -> None:
        hooks = self.run.step_hooks
        batch, _ = join(passes or [BackwardPass(Forward(torch.zeros(()), None, None, None))], 0, averages=False)
        try:
            loss = hooks.check_other_update(
                batch, followed.optimizer, total_loss(passes) if passes else torch.zeros(())
            )
        except NonFinite as error:
            raise NonFinite(f"{error} in the update of `{followed.name}`") from None
        if passes and not all(each.is_main_loss for each in passes):
            followed.losses.append(loss)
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
        followed.updating = False
        self.due, self.begun = True, False

    def after_update(self, followed: FollowedOptimizer) -> None:
        updated, followed.updating = followed.updating, False
        if followed is self.optimizers.main and (batch := self._batch):
            self.run.after_step(batch)
            self._batch, self.due, self.begun, self._stepped = None, True, False, True
            if self.optimizers.several:
                self._record_other_losses(leading=True)
                for each in self.optimizers.followed.values():
                    each.losses.clear()
                self._graphs.count_step()
            self.forget()
        elif updated:
            self.run.step_hooks.after_other_update(followed.optimizer)
            if self.optimizers.updates_since_main > len(self.optimizers.followed) and not self.run.rank_sync:
                self.due = True  # the main optimizer is resting, and commands need their turn

    def after_outermost_update(self) -> None:
        if not self.batch_filter.will_fetch and not self.optimizers.several:
            self.boundary()

    def scaler_updated(self) -> None:
        """If passes are left, the scaler has skipped their update."""
        main = self.optimizers.main
        if self._batch or all(each.used for each in main.pending.passes):
            return
        main.pending.take()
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
        self._note_optimizers()

    def _note_optimizers(self) -> None:
        note = None
        if self.optimizers.several:
            main = self.optimizers.main
            others = [followed for followed in self.optimizers.followed.values() if followed is not main]
            text = (
                f"Steps, train-loss and `wlab set lr` are those of `{main.name}`. wlab also follows "
                f"{', '.join(f'`{followed.name}`' for followed in others)}."
            )
            if self.run.rank_sync:
                text += " Their losses are those of rank 0."
            if outside := [f"`{followed.name}`" for followed in others if not followed.in_network]:
                text += f" What {', '.join(outside)} trains is not among the layers, nor in the checkpoints."
            note = Note(text, "several_optimizers")
        self._notices.note("optimizers", note)

    def close(self) -> None:
        self.closed = True
        self.forget()
        self.batch_filter.release()
        self._state.schedule.unscale_groups()
        updating = self.run.step_hooks.updating or any(f.updating for f in self.optimizers.followed.values())
        if self.optimizers.several and not updating:
            self._finish_other_updates()
        if self.main_run:
            self.main_run.debugger.abandon()
            self.main_run.close(save=not updating)  # otherwise some weights may have moved


def _size_of(claim: Claim, call: Call, scores: Tensor | None) -> int:
    if claim.batch:
        return claim.batch.size
    return scores.size(0) if scores is not None and scores.ndim else call.size


@contextmanager
def _both(first: AbstractContextManager[Any], second: AbstractContextManager[Any]) -> Iterator[None]:
    with first, second:
        yield
