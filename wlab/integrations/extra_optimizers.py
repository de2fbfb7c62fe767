"""The other optimizers and models of a script, which an edit would leave behind."""

import weakref

from torch import nn
from torch.optim import Optimizer

from wlab.engine.api import WEIGHT_EDITS, Unsupported
from wlab.integrations.discovery import alive, plain_optimizer
from wlab.surgery.combined_optimizer import trained_by

# Steps of another optimizer in a row, after which the script is taken to have left the model. One that was there from
# the start may be a GAN's critic.
_PATIENCE, _PATIENCE_IF_NEW = 1000, 20


class ExtraOptimizers:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        found = [o for o in map(plain_optimizer, alive(Optimizer)) if o is not optimizer and hasattr(o, "param_groups")]
        self._own, self._known, self._in_a_row = set(trained_by(optimizer)), weakref.WeakSet(found), 0
        self.unsupported: Unsupported = {}
        rest = set(model.parameters()) - self._own
        if other := next((o for o in found if rest & set(trained_by(o))), None):
            reason = f"a second optimizer ({type(other).__name__}) trains part of the model"
            self.unsupported = dict.fromkeys((WEIGHT_EDITS, "restore"), reason)

    def stepped(self, optimizer: Optimizer | None) -> str | None:
        """With None, the run's own has. Returns why wlab should leave, if it should."""
        self._in_a_row = 0 if optimizer is None else self._in_a_row + 1
        if optimizer is None:
            return None
        if not self._own.isdisjoint(parameters := trained_by(optimizer)):
            return f"another optimizer ({type(optimizer).__name__})"
        patience = _PATIENCE if optimizer in self._known else _PATIENCE_IF_NEW
        return "another model" if self._in_a_row >= patience and isinstance(parameters[0], nn.Parameter) else None
