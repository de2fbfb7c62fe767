"""The other optimizers and models of a script, which an edit would leave behind."""

import weakref

from torch import nn
from torch.optim import Optimizer

from wlab.engine.api import WEIGHT_EDITS, Unsupported
from wlab.integrations.discovery import alive, plain_optimizer
from wlab.integrations.parallel_wrappers import is_sharded
from wlab.operations import WEIGHT_OPERATIONS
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
        elif not is_sharded(model) and any(_is_copy(twin, model) for twin in alive(type(model))):
            reason = "the script has a copy of the model, as for a moving average, which would no longer fit it"
            self.unsupported = {row.command: reason for row in WEIGHT_OPERATIONS.values() if row.changes_shapes}

    def stepped(self, optimizer: Optimizer | None) -> str | None:
        """With None, the run's own has. Returns why wlab should leave, if it should."""
        self._in_a_row = 0 if optimizer is None else self._in_a_row + 1
        if optimizer is None:
            return None
        if not self._own.isdisjoint(parameters := trained_by(optimizer)):
            return f"another optimizer ({type(optimizer).__name__})"
        patience = _PATIENCE if optimizer in self._known else _PATIENCE_IF_NEW
        return "another model" if self._in_a_row >= patience and isinstance(parameters[0], nn.Parameter) else None


def _is_copy(twin: nn.Module, model: nn.Module) -> bool:
    ours, theirs = list(model.parameters()), list(twin.parameters()) if "_parameters" in vars(twin) else []
    if len(ours) != len(theirs) or any(a is b or a.shape != b.shape or b.is_meta for a, b in zip(ours, theirs)):
        return False
    return all(a.detach().to(b).equal(b) for a, b in zip(ours, theirs))
