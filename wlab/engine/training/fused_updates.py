"""Steps without a device sync. A fused optimizer gets the NaN guard's flag, as it would from a GradScaler.

The device then leaves out a non-finite update by itself, and the host reads the flag during the next step. If it is
set, the step is taken back, and is then taken again with the usual check, which reports the fault.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from wlab.engine.data.batches import Batch
from wlab.engine.training.host_copies import to_host_soon
from wlab.engine.training.state import State
from wlab.engine.training.step_metrics import StepResult
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.rollback.transaction import Transaction

# All that such a step changes on the host, apart from the groups' settings, the buffers and the RNG state.
_PARTS = ("counters", "position")


class _Unconfirmed(NamedTuple):
    result: StepResult  # its tensors are on their way to the host, and it has no train-loss yet
    loss: Tensor
    flag: Tensor
    copied: Any  # an event of the device
    undo: ExitStack


class FusedUpdates:
    def __init__(self, state: State) -> None:
        self._state = state
        self._under_way: _Unconfirmed | None = None
        self._unconfirmed: _Unconfirmed | None = None
        self.unconfirmed: StepResult | None = None  # the latest step, if its flag has not been read
        self._failed_step: int | None = None

    def is_exact(self, batch: Batch, loss: Tensor) -> bool:
        """Whether this step could be taken back completely, after an update that the device has left out."""
        state, device = self._state, loss.device
        if device.type in ("cpu", "mps") or not state.can_leave_step or self._failed_step == state.step + 1:
            return False
        if not _takes_the_flag(state.optimizer, device):
            return False
        if batch.ids is None or batch.last or batch.epoch != state.epoch:
            return False
        if state.task.metrics or not state.task.pure_sample_loss:
            return False
        if state.recipe.gradient_transform or not state.neurons.rests_after(state.step + 1, state.schedule.rate):
            return False
        scheduler, network = state.schedule.scheduler, state.network
        if scheduler is not None and type(scheduler).__module__ != "torch.optim.lr_scheduler":
            return False
        is_corrected = any(parameter in network.bias_correction for parameter in trained_by(state.optimizer))
        return not (network.ema.of or is_corrected)

    def hand_over_flag(self, result: StepResult, loss: Tensor) -> None:
        """Call this in place of the guard. The copies of the result's tensors must have been started."""
        optimizer, device, loss = self._state.optimizer, loss.device, loss.detach()
        gradients = [p.grad for p in trained_by(optimizer) if p.grad is not None and p.numel()]
        largest = torch._foreach_norm(gradients, torch.inf) if gradients else ()  # unlike a sum, it cannot overflow
        flag = torch.stack([loss, *largest]).isfinite().all().logical_not().float()
        on_host = to_host_soon(loss, device), to_host_soon(flag, device)
        copied = torch.get_device_module(device).current_stream(device).record_event()
        self._under_way = _Unconfirmed(result, *on_host, copied, self._undo_of_host_state())
        vars(optimizer)["found_inf"] = flag

    def _undo_of_host_state(self) -> ExitStack:
        state = self._state
        saved = {name: state.parts[name].state_dict() for name in _PARTS}
        schedule = state.schedule.state_dict()
        schedule["scheduler"] = copy.copy(schedule["scheduler"])
        groups = [(group, dict(group)) for group in state.optimizer.param_groups]

        def undo() -> None:
            with Transaction() as tx:
                for name, part in saved.items():
                    state.parts[name].load_state_dict(part, tx)
                state.schedule.load_state_dict(schedule, tx)
            for group, settings in groups:
                group.update(settings)
            state.optimizer.zero_grad()

        stack = ExitStack()
        stack.callback(undo)
        return stack

    @property
    def is_under_way(self) -> bool:
        return self._under_way is not None

    def after_update(self, *restorers: Callable[[], object]) -> None:
        """The restorers put back what the step's passes have changed."""
        assert self._under_way
        for restore in restorers:
            self._under_way.undo.callback(restore)
        self._unconfirmed, self.unconfirmed = self._under_way, self._under_way.result
        self.withdraw_flag()

    def withdraw_flag(self) -> None:
        if self._under_way:
            self._under_way = None
            del vars(self._state.optimizer)["found_inf"]

    def confirm(self) -> StepResult | None:
        """Wait for the flag of the unconfirmed step. Returns its result, or None if it must be taken back."""
        step = self._unconfirmed
        assert step
        step.copied.synchronize()
        if step.flag.item():
            return None
        self._unconfirmed = self.unconfirmed = None
        return step.result._replace(metrics={"train-loss": step.loss.item()})

    def take_back(self) -> None:
        step, self._unconfirmed, self.unconfirmed = self._unconfirmed, None, None
        assert step
        self._failed_step = step.result.step
        step.undo.close()


def _takes_the_flag(optimizer: Optimizer, device: torch.device) -> bool:
    """Its first update makes its state, flag or not. And a hook would run for an update that is left out."""
    if type(optimizer) not in (Adam, AdamW, SGD) or "found_inf" in vars(optimizer):
        return False
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return False
    for group in optimizer.param_groups:
        if not group.get("fused") or isinstance(group["lr"], Tensor):
            return False
        needs_state = group.get("momentum") != 0
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.device != device or gradient.is_sparse or (needs_state and not optimizer.state.get(parameter)):
                return False
    return True
