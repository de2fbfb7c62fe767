"""The base class of the optimizers: state, sparse gradients and the common options.

Each parameter group names its update *rule*. A *slot*, as in TensorFlow, is a tensor of optimizer state that has its
parameter's shape.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wlab.optim import quantization, rule_settings
from wlab.optim.rules import RULES, Group, Tensors, clamp_

_BLOCK = 2**16  # elements for each CPU thread. A rule makes many passes over them, so they should fit in the cache


class RuleOptimizer(Optimizer):
    """The settings are keyword arguments, and a parameter group may override them. Bad ones raise ValueError.

    All take `clipping_limits` and `gradient_clipping_limits` as (lower, upper), `weight_decay_factor`,
    `multiply_weight_decay_factor_by_learning_rate`, `simulated_quantization` as (lower, upper, buckets), a `tag` for
    `set_rate`, and `initial_slots`: a dict from the name of a slot to the number that it starts at.
    """

    rule = "stochastic_gradient_descent"

    def __init__(self, params: Iterable[Any], lr: float | None = None, **settings: Any) -> None:
        super().__init__(params, rule_settings.completed(self.rule, settings | ({} if lr is None else {"lr": lr})))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        rule = param_group.get("rule", self.rule)
        if rule not in rule_settings.RULES:
            raise ValueError(f"There is no rule {rule!r}. Choose from: {', '.join(rule_settings.RULES)}.")
        known = ["lr", *rule_settings.RULES[rule].settings, *rule_settings.COMMON]
        given = (self.defaults if rule == self.rule else {}) | param_group
        param_group |= rule_settings.completed(rule, {name: given[name] for name in known if name in given})
        foreign = self.defaults.keys() - param_group.keys()
        super().add_param_group(param_group)
        for name in foreign:  # another rule's settings, which torch fills in
            del param_group[name]
        if rule == "frequency_estimator" and any(p.shape[1:] not in ((), (1,)) for p in param_group["params"]):
            shapes = [list(p.shape) for p in self.param_groups.pop()["params"]]
            raise ValueError(f"frequency_estimator takes tables of width 1, but these have the shapes {shapes}.")

    def set_rate(self, tag: int, lr: float) -> None:
        """Set the dynamic learning rate of all the groups that have this tag."""
        groups = [group for group in self.param_groups if group["tag"] == tag]
        if not groups:
            raise ValueError(f"No parameter group has the tag {tag!r}.")
        for group in groups:
            group["lr"] = rule_settings.completed(group["rule"], {"lr": lr})["lr"]

    def quantized(self, model: nn.Module) -> AbstractContextManager[None]:
        """A forward pass inside this sees the weights as `simulated_quantization` rounds them."""
        return quantization.quantized(model, self.param_groups)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def _step_group(self, group: Group) -> None:
        batches: dict[tuple[Any, ...], list[Tensors]] = defaultdict(list)  # each item: weight, gradient and slots
        if group["rule"] == "frequency_estimator":
            group["step"] = group.get("step", 0) + 1
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            state = self.state[parameter] if group["initial_slots"] else {}
            if not state:
                _init_state(group, parameter, state)
            if "step" in state:
                state["step"] += 1
            step = state["step"] if "step" in state else group.get("step", 0)
            stored = [parameter, *(state[name] for name in group["initial_slots"])]
            if gradient.is_sparse and gradient.sparse_dim() == 1 and not group.get("use_non_lazy_adam"):
                self._update_rows(group, step, gradient.coalesce(), stored)
            else:
                stored.insert(1, gradient.to_dense() if gradient.is_sparse else gradient)
                batches[step, parameter.device, parameter.dtype].append(stored)
        for (step, device, _), items in batches.items():
            blocks = _blocks(items) if device.type == "cpu" and group["initial_slots"] else [items]
            for block in blocks:
                self._update(group | {"step": step}, *map(list, zip(*block)))

    def _update_rows(self, group: Group, step: int, gradient: Tensor, stored: Tensors) -> None:
        """Update only the rows that a sparse gradient touches."""
        rows = gradient.indices()[0]
        taken = [tensor.index_select(0, rows) for tensor in stored]
        weights, *slots = taken
        self._update(group | {"step": step}, [weights], [gradient.values()], *([slot] for slot in slots))
        for tensor, values in zip(stored, taken):
            tensor.index_copy_(0, rows, values)

    def _update(self, group: Group, weights: Tensors, gradients: Tensors, *slots: Tensors) -> None:
        lr = group["lr"] = float(group["lr"])
        if any(side is not None for side in group["gradient_clipping_limits"] or ()):
            gradients = [gradient.clamp(*group["gradient_clipping_limits"]) for gradient in gradients]
        decay = group["weight_decay_factor"]
        if group["multiply_weight_decay_factor_by_learning_rate"]:
            decay = decay * lr
        if decay:
            torch._foreach_mul_(weights, 1 - decay)
        self._apply(group, weights, gradients, *slots)
        if group["clipping_limits"]:
            clamp_(weights, *group["clipping_limits"])

    def _apply(self, group: Group, weights: Tensors, gradients: Tensors, *slots: Tensors) -> None:
        RULES[group["rule"]](group, weights, gradients, *slots)


def _init_state(group: Group, parameter: Tensor, state: dict[str, Any]) -> None:
    state |= {name: torch.full_like(parameter, start) for name, start in group["initial_slots"].items()}
    if group.get("bias_correction"):
        state["step"] = 0
    if group["rule"] == "frequency_estimator":
        parameter.fill_(group["max_delta"])


def _blocks(items: list[Tensors]) -> Iterator[list[Tensors]]:
    """Regroup the items into cache-sized blocks: small tensors are batched, and large ones are split."""
    most = _BLOCK * torch.get_num_threads()
    block: list[Tensors] = []
    size = 0
    for item in items:
        if (elements := item[0].numel()) > 2 * most and all(tensor.is_contiguous() for tensor in item):
            yield from ([list(piece)] for piece in zip(*(tensor.view(-1).split(most) for tensor in item)))
            continue
        block.append(item)
        size += elements
        if size >= most:
            yield block
            block = []
            size = 0
    if block:
        yield block
