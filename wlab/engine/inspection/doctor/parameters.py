"""`not_in_optimizer` and `no_gradient`: parameters that could train, and do not."""

import gc
import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wlab import frames
from wlab.engine.inspection.doctor.findings import Findings, mistake
from wlab.engine.inspection.doctor.loss_graph import parameters_behind
from wlab.engine.inspection.doctor.probes import Prober, SeenPass
from wlab.engine.inspection.doctor.source import Source
from wlab.engine.training.state import State
from wlab.frames import Place
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.stored_tensors import is_ordinary
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import count, listed

_UPDATES = 3  # that a parameter must have sat out
_MEANT_TO_REST = re.compile(
    r"(?<![a-z])(target|tgt|teacher|ema|momentum|shadow|slow|old|ref|reference|frozen|fixed|backbone|pretrained|prior"
    r"|perceptual|vgg|lpips)(?![a-z])"
)
_CUTS = ("detach", "detach_", "data", "tensor", "numpy", "item", "tolist", "argmax", "long", "int", "gt", "lt", "ge")


class _Named(NamedTuple):
    name: str
    module: nn.Module | None  # that holds it
    is_unregistered: bool = False  # its module is in a plain list or dict of the model


def _sample(parameter: Tensor) -> Tensor:
    return parameter.detach().flatten()[:256].float().clone()


class RestingParameters:
    def __init__(self, state: State, findings: Findings, source: Source) -> None:
        self._state, self._findings, self._source = state, findings, source
        self._in_graphs: set[Tensor] = set()  # of the losses since the last update
        self._had_gradient: set[Tensor] = set()
        self._optimized: set[Tensor] = set()
        # The suspects, each with how many updates it has sat out, and some of its values at first.
        self._left_out: dict[Tensor, tuple[int, Tensor]] = {}
        self._without_gradient: dict[Tensor, tuple[int, Tensor]] = {}
        self._cleared: set[Tensor] = set()  # of suspicion
        self._steps_with_new_ones = 0
        self._called: dict[nn.Module, Place | None] = {}  # by the script itself, with gradients

    def before_backward(self, loss: Tensor, called: Iterable[nn.Module]) -> None:
        self._in_graphs.update(parameters_behind(loss.grad_fn))
        self._called |= dict.fromkeys(called, frames.here())

    def before_update(self, optimizer: Optimizer) -> None:
        in_graphs, self._in_graphs = self._in_graphs, set()
        own = [parameter for parameter in trained_by(optimizer) if is_ordinary(parameter.data)]
        self._optimized.update(own, trained_by(self._state.optimizer))
        in_model = set(self._state.task.model.parameters())
        reached = {p for p in in_model if p.grad is not None and p.requires_grad} | in_graphs
        self._had_gradient |= (reached & in_model) | {p for p in own if p.grad is not None or p in reached}
        left_out = {p for p in reached - self._optimized - self._cleared if is_ordinary(p.data)}
        self._steps_with_new_ones += bool(left_out - in_model - self._left_out.keys())
        self._left_out = _counted(self._left_out, left_out)
        resting = {p for p in own if p.requires_grad and p not in self._had_gradient and p not in self._cleared}
        others = {p: seen for p, seen in self._without_gradient.items() if p not in set(own)}
        self._without_gradient = others | _counted(self._without_gradient, resting)
        if not self._without_gradient:
            self._findings.retract("no_gradient")
        if not self._left_out and self._state.step > _UPDATES:
            self._findings.retract("not_in_optimizer")

    def forget(self) -> None:
        """An edit or a load has changed the weights."""
        self._left_out, self._without_gradient, self._in_graphs = {}, {}, set()

    def give_up(self) -> None:
        """The model cannot be probed."""
        self._clear(self._without_gradient)
        self._steps_with_new_ones = -sys.maxsize

    def judge(self, prober: Prober, seen: SeenPass | None) -> None:
        if not self._findings.has("not_in_optimizer") and (suspects := self._confirmed(self._left_out)):
            self._judge_left_out(suspects)
        if self._steps_with_new_ones > _UPDATES and seen:
            self._steps_with_new_ones = -sys.maxsize
            self._judge_new_ones(prober, seen)
        if not self._findings.has("no_gradient") and seen and (suspects := self._confirmed(self._without_gradient)):
            self._judge_without_gradient(suspects, prober, seen)

    @property
    def has_suspects(self) -> bool:
        """Whether `judge` needs a pass to run again."""
        waiting = [] if self._findings.has("no_gradient") else self._without_gradient.values()
        return self._steps_with_new_ones > _UPDATES or any(updates >= _UPDATES for updates, _ in waiting)

    def _confirmed(self, suspects: dict[Tensor, tuple[int, Tensor]]) -> dict[Tensor, _Named]:
        """Those that have sat out enough updates, and that nothing shows to rest on purpose. The others are cleared."""
        overdue = [p for p, (updates, _) in suspects.items() if updates >= _UPDATES]
        if not overdue:
            return {}
        names = self._names()
        unchanged = [p for p in overdue if _sample(p).equal(suspects[p][1])]  # the script updates the others by hand
        found = {p: names.get(p, _Named(f"a parameter of shape {tuple(p.shape)}", None)) for p in unchanged}
        twins = {named.module for p, named in found.items() if self._has_twin(p)} - {None}
        found = {p: named for p, named in found.items() if named.module not in twins and not self._may_rest(named)}
        if self._are_pretrained(list(found)) or (twins and all(p.ndim < 2 for p in found)):
            found = {}
        self._clear(set(overdue) - found.keys())
        return {p: found[p] for p in (*names, *found) if p in found}

    def _clear(self, parameters: Iterable[Tensor]) -> None:
        for parameter in list(parameters):
            self._cleared.add(parameter)
            self._left_out.pop(parameter, None)
            self._without_gradient.pop(parameter, None)

    def _may_rest(self, named: _Named) -> bool:
        is_in_eval_mode = named.module is not None and not named.module.training
        return is_in_eval_mode or bool(_MEANT_TO_REST.search(named.name.lower()))

    def _has_twin(self, parameter: Tensor) -> bool:
        """A target network begins as a copy of the one that trains."""
        alike = (p for p in self._had_gradient & self._optimized if p.shape == parameter.shape and p is not parameter)
        own = _sample(parameter)
        return parameter.ndim > 1 and any((_sample(p).to(own) - own).norm() < 0.7 * own.norm() for p in alike)

    def _are_pretrained(self, parameters: list[Tensor]) -> bool:
        """Most of the model, without its head. A freshly initialised weight has been written to exactly once."""
        weights = [p for p in self._state.task.model.parameters() if p.ndim > 1]
        resting = [p for p in parameters if p.ndim > 1]
        is_most = 2 * sum(p.numel() for p in resting) > sum(p.numel() for p in weights) > 0
        return is_most and weights[-1] not in set(resting) and all(p._version != 1 for p in resting)

    def _names(self) -> dict[Tensor, _Named]:
        model = self._state.task.model
        names: dict[Tensor, _Named] = {}

        def add(prefix: str, root: nn.Module, *, is_unregistered: bool = False) -> None:
            for path, module in root.named_modules(prefix=prefix):
                for key, parameter in module.named_parameters(prefix=path, recurse=False):
                    names.setdefault(parameter, _Named(key, module, is_unregistered))

        add("", model)
        for path, holder in model.named_modules():
            for key, value in vars(holder).items():
                items = (
                    value.items() if type(value) is dict else enumerate(value) if type(value) in (list, tuple) else ()
                )
                for index, item in () if key.startswith("_") else items:
                    name = f"{path}.{key}[{index!r}]".lstrip(".")
                    if isinstance(item, nn.Module):
                        add(name, item, is_unregistered=True)
                    elif isinstance(item, nn.Parameter):
                        names.setdefault(item, _Named(name, holder, True))
        for name, module in self._source.variables(nn.Module):
            add(name, module)
        for name, loose in self._source.variables(nn.Parameter):
            names.setdefault(loose, _Named(name, None))
        return names

    def _judge_left_out(self, suspects: dict[Tensor, _Named]) -> None:
        for found in gc.get_objects():  # an optimizer may be waiting for a later stage
            if issubclass(type(found), Optimizer) and "param_groups" in vars(found):
                self._clear(suspects.keys() & set(trained_by(found)))
        in_model = set(self._state.task.model.parameters())
        suspects = {
            p: n
            for p, n in suspects.items()
            if p not in self._cleared and (n.module or p in in_model or "shape" not in n.name)
        }
        if not suspects:
            self._clear(p for p, (updates, _) in self._left_out.items() if updates >= _UPDATES)
            return
        optimizer = self._source.name_of(self._state.optimizer, "optimizer")
        first, place = next(iter(suspects.values())), self._source.assignment(optimizer)
        advice = (
            f"Give them to `{optimizer}`, and make it after the model is complete. If they are meant to stay as they "
            "are, set requires_grad=False."
        )
        if first.is_unregistered:
            attribute = first.name.partition("[")[0].rpartition(".")[2]
            advice = (
                f"Make `{attribute}` an nn.ModuleList, nn.ModuleDict or nn.ParameterList, so that `parameters()` "
                "finds them."
            )
            place = self._source.assignment(f"self.{attribute}") or place
        evidence = f"{_subject(suspects)} gradients, but no optimizer has them, so they never change."
        self._findings.report(mistake("not_in_optimizer", evidence, advice, place, self._layer_of(first)))

    def _judge_new_ones(self, prober: Prober, seen: SeenPass) -> None:
        first, second = (set(parameters_behind(*(t.grad_fn for t in prober.train(seen)))) for _ in range(2))
        if new := second - first:
            places: list[Place | None] = []
            prober.train(
                seen,
                lambda name, *_: places.append(frames.here()) if name in ("uniform_", "kaiming_uniform_") else None,
            )
            evidence = f"Each forward pass makes {count(len(new), 'new parameter')}, so they stay random."
            advice = "Make that layer once, in __init__."
            self._findings.report(mistake("not_in_optimizer", evidence, advice, next(iter(places), None)), "anew")

    def _judge_without_gradient(self, suspects: dict[Tensor, _Named], prober: Prober, seen: SeenPass) -> None:
        """Parameters that the loss does not depend on, such as an unused head's, are no mistake."""
        used, cut = _find_cut(set(suspects), prober, seen)
        advice = "Remove what cuts the graph. If they are meant to stay as they are, set requires_grad=False."
        if used and _change_the_result(used, prober, seen) and (cut or not self._called_whole(used)):
            how = "The graph is cut between them and the loss."
            if cut and cut.name == "checkpoint":
                how = "They are in a reentrant checkpoint whose input needs no gradient."
                advice = "Give `checkpoint` use_reentrant=False."
            elif cut:
                how = f"`{cut.name}` cuts the graph between them and the loss."
            place = cut.place if cut else None
        elif module := self._called_whole(set(suspects)):
            used = set(module.parameters())
            how = "The script calls their module, but the loss that it backpropagates is not connected to its output."
            place = (
                self._source.only_line(r"\.detach\(|\.data\b|requires_grad(_\(|\s*=\s*True)") or self._called[module]
            )
        else:
            self._clear(suspects)
            return
        suspects = {parameter: named for parameter, named in suspects.items() if parameter in used}
        evidence = f"{_subject(suspects)} no gradient, although the forward pass uses them. {how}"
        layer = self._layer_of(next(iter(suspects.values())))
        self._findings.report(mistake("no_gradient", evidence, advice, place, layer))

    def _called_whole(self, resting: set[Tensor]) -> nn.Module | None:
        """A module that the script calls itself, and of which nothing gets a gradient."""
        trainable = ((m, {p for p in m.parameters() if p.requires_grad}) for m in self._called)
        return next((module for module, own in trainable if own and own <= resting), None)

    def _layer_of(self, named: _Named) -> int | None:
        return next((layer.id for layer in self._state.layers if layer.module is named.module), None)


class _Cut(NamedTuple):
    name: str  # of the op
    place: Place | None


def _find_cut(suspects: set[Tensor], prober: Prober, seen: SeenPass) -> tuple[set[Tensor], _Cut | None]:
    """The suspects that the forward pass uses outside `no_grad`, and the op that cuts them off, if that is known."""
    used: set[Tensor] = set()
    cuts: list[tuple[_Cut, Any]] = []

    def note(name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = tensors_in((args, kwargs))
        if name in _CUTS and inputs and inputs[0].grad_fn is not None:
            cuts.append((_Cut(name, frames.here()), inputs[0].grad_fn))
        elif (own := suspects.intersection(inputs)) and (outputs := tensors_in(result)):
            if outputs[0].requires_grad:
                used.update(own)
            elif not torch.is_grad_enabled() and _is_in_a_checkpoint():
                used.update(own)
                cuts.append((_Cut("checkpoint", None), None))

    outputs = prober.train(seen, note)
    connected = set(parameters_behind(*(output.grad_fn for output in outputs)))
    for cut, node in reversed(cuts):
        if behind := (used if node is None else used.intersection(parameters_behind(node))) - connected:
            return behind, cut
    return used - connected, None


def _is_in_a_checkpoint() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))


def _change_the_result(parameters: set[Tensor], prober: Prober, seen: SeenPass) -> bool:
    def disturb() -> None:
        for parameter in parameters:
            parameter.data.mul_(-1).add_(0.01)

    before, after = ([t.detach() for t in prober.train(seen, first=first)] for first in (list, disturb))
    return any(
        a.shape != b.shape or not torch.allclose(a, b, 1e-3, 1e-6, equal_nan=True) for a, b in zip(before, after)
    )


def _counted(earlier: dict[Tensor, tuple[int, Tensor]], now: set[Tensor]) -> dict[Tensor, tuple[int, Tensor]]:
    return {p: (earlier[p][0] + 1, earlier[p][1]) if p in earlier else (1, _sample(p)) for p in now}


def _subject(suspects: dict[Tensor, _Named]) -> str:
    names = listed([f"`{named.name}`" for named in suspects.values()])
    return f"{count(sum(p.numel() for p in suspects), 'trainable value')}, in {names}, get"
