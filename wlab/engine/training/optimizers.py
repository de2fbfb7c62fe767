"""Which optimizer trains which parameter: the model file's own, or one of wlab's that took its place."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from wlab.errors import Refused
from wlab.optim.base import RuleOptimizer
from wlab.optim.quantization import quantized
from wlab.surgery.network import Network
from wlab.surgery.optimizers.combined import CombinedOptimizer
from wlab.surgery.optimizers.state import state_of
from wlab.surgery.optimizers.wrapped import innermost, nested
from wlab.surgery.rollback.transaction import ABSENT, Transaction

Group = dict[str, Any]  # a parameter group. Those of wlab's optimizer have `names` beside `params`
# Optimizer state that means the same in one of torch's optimizers and in one of wlab's rules.
_EQUIVALENT_STATE = {
    (torch.optim.Adam, "adam"): {"exp_avg": "momenta", "exp_avg_sq": "velocities"},
    (torch.optim.AdamW, "adam"): {"exp_avg": "momenta", "exp_avg_sq": "velocities"},
    (torch.optim.SparseAdam, "adam"): {"exp_avg": "momenta", "exp_avg_sq": "velocities"},
    (torch.optim.SGD, "momentum"): {"momentum_buffer": "momenta"},
}


class Optimizers:
    def __init__(self, network: Network) -> None:
        self._network, self.own = network, network.optimizer
        self._own_groups = [{k: list(g[k]) for k in ("params", "param_names") if k in g} for g in self.own.param_groups]
        self._ours: RuleOptimizer | None = None
        self.named = network.trained()

    @property
    def groups(self) -> list[Group]:
        """The parameter groups of wlab's optimizer, oldest first."""
        return self._ours.param_groups if self._ours else []

    def quantized(self) -> AbstractContextManager[None]:
        groups = self._network.optimizer.param_groups
        wanted = any(group.get("simulated_quantization") for group in groups)
        return quantized(self._network.model, groups) if wanted else nullcontext()

    def assign(self, tx: Transaction, settings: Group | None, names: list[str]) -> int:
        """Give these parameters to the rule in `settings`, or with None back to the model file's optimizer.

        Returns how many of them kept their optimizer state.
        """
        chosen = set(names)
        rest = [group | {"names": [name for name in group["names"] if name not in chosen]} for group in self.groups]
        groups = [group for group in rest if group["names"]]
        if settings:
            groups.append(settings | {"names": names})
        if isinstance(self.own, torch.optim.LBFGS) and 0 < sum(len(g["names"]) for g in groups) < len(self.named):
            raise Refused(
                "LBFGS cannot share the parameters with another optimizer. Leave out --match.",
                code="invalid_optimizer",
            )
        states = {p: dict(self._ours.state.get(p, {})) for g in self.groups for p in g["params"]} if self._ours else {}
        carried = {self.named[name]: self._carried_state(self.named[name], settings) for name in names}
        self._arrange(tx, groups)
        if self._ours:
            for parameter, state in (states | carried).items():
                if state:
                    self._ours.state[parameter] = state
        self._network.use(tx, self._combined())
        return sum(1 for state in carried.values() if state)

    def _carried_state(self, parameter: Tensor, settings: Group | None) -> dict[str, Any]:
        """The part of the parameter's optimizer state that the new rule can go on with."""
        old = state_of(self._network.optimizer, parameter)
        if not old or settings is None:
            return {}
        group = next(g for g in self._network.optimizer.param_groups if any(p is parameter for p in g["params"]))
        if "rule" not in group:
            equivalents = _EQUIVALENT_STATE.get((type(innermost(self.own)), settings["rule"]), {})
            state = {new_key: old.get(key) for key, new_key in equivalents.items()}
        elif group["rule"] == settings["rule"]:
            state = {key: old.get(key) for key in settings["initial_slots"]}
        else:
            return {}
        if not all(isinstance(value, Tensor) and not value.is_sparse for value in state.values()):
            return {}
        if state and settings.get("bias_correction"):  # moments without a step count need no more correction
            return state | {"step": int(old.get("step", 2**30))}
        return state

    def _arrange(self, tx: Transaction, groups: Sequence[Group]) -> None:
        with_params = [group | {"params": [self.named[name] for name in group["names"]]} for group in groups]
        try:
            tx.set_attribute(self, "_ours", RuleOptimizer(with_params) if with_params else None)
        except ValueError as error:
            raise Refused(f"{error} Choose other parameters with --match.", code="invalid_optimizer") from None
        taken = {parameter for group in with_params for parameter in group["params"]}
        for group, original in zip(self.own.param_groups, self._own_groups):
            for key, items in original.items():
                tx.set_item(group, key, [item for item, p in zip(items, original["params"]) if p not in taken])
        for parameter in taken:
            for optimizer in nested(self.own):
                tx.set_item(optimizer.state, parameter, ABSENT)

    def _combined(self) -> torch.optim.Optimizer:
        return CombinedOptimizer(self.own, self._ours) if self._ours else self.own

    def state_dict(self) -> list[Group]:
        return [{"rule": group["rule"], "names": group["names"]} for group in self.groups]

    def load_state_dict(self, layout: list[Group], tx: Transaction) -> None:
        """Restore which rule trains which parameter. Their settings and state come with the optimizer's state dict."""
        if layout != self.state_dict():
            self._arrange(tx, layout)
            self._network.use(tx, self._combined())


def keep_ftrl_weights(optimizer: torch.optim.Optimizer, tx: Transaction) -> list[str]:
    """FTRL computes the weights from its own state, which would undo an edit. Turns that off, and returns a note."""
    groups = [group for group in optimizer.param_groups if group.get("keep_weights") is False]
    for group in groups:
        tx.set_item(group, "keep_weights", True)
    if not groups:
        return []
    return [
        f"{groups[0]['rule']} now has keep_weights=True, because its optimizer state would otherwise undo this edit."
    ]
