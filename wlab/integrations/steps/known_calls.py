"""The calls with which wlab traces a model whose parts the loop calls one by one, as a GAN's.

They are stored in checkpoints, since a resumed run must repeat its last edits before the loop has made them all.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from wlab.engine.api import Call
from wlab.errors import Refused
from wlab.integrations.loop_task import LoopTask
from wlab.surgery.network import Network
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.stored_tensors import dtype_name


class KnownCalls:
    def __init__(self, task: LoopTask, network: Network | None) -> None:
        self._task, self._network = task, network
        self.provisional: set[nn.Module] = set()  # their examples did not come from this loop's training
        self.untraced = False

    def is_new(self, module: nn.Module) -> bool:
        return self._network is not None and (module not in self._task.examples or module in self.provisional)

    def learn(self, call: Call) -> None:
        assert self._network
        self.provisional.discard(call.module)
        with self._network.running_alone():
            self._task.learn(call, call.size)
        self.untraced = True
        if self._network.has_freezes:  # which must hold for the norms that go with the new layers too
            self._network.restore_frozen_buffers()
            self.trace()
            self._network.before_update()

    def trace(self) -> None:
        assert self._network
        self.untraced = False
        self._network.trace_new_calls()
        with Transaction() as tx:
            self._network.set_rates(tx, {})

    def state_dict(self) -> dict[str, Any]:
        """By the module's path. A model that is only ever called as a whole needs none."""
        examples = self._task.examples
        if examples.keys() == {self._task.model}:
            return {}
        return {
            path: (call.args, call.kwargs, call.autocast and dtype_name(call.autocast))
            for path, module in self._task.model.named_modules()
            if (call := examples.get(module)) and _is_plain((call.args, call.kwargs))
        }

    def load_state_dict(self, saved: dict[str, Any] | None, tx: Transaction) -> None:
        """A rollback need not take these back: a call is kept only if it runs."""
        modules, added = dict(self._task.model.named_modules()), False
        for path, (args, kwargs, autocast) in (saved or {}).items():
            if path in modules and self.is_new(modules[path]):
                call = Call(modules[path], tuple(args), kwargs, autocast and getattr(torch, autocast))
                assert self._network
                with suppress(Refused), self._network.running_alone():  # refused if the script has changed
                    self._task.learn(call, call.size)
                    self.provisional.add(call.module)
                    added = True
        if added:
            self.trace()


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if type(value) is tuple or type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_nested and not value.is_complex()
    return value is None or type(value) in (bool, int, float, str)
