"""The tensors of the last two steps, kept while the debugger is in use, and the way to look one up."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from wlab.engine.data.dataset import LoadFailure
from wlab.engine.inspection.module_graph import INPUT, Modules, parameters_of
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import plain_name
from wlab.surgery.rng import fork_rng
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import count, suggest

BUDGET = 2**28  # bytes a step, of activations and again of weights
_HOW = f"`wlab step` and watchpoints keep the tensors of two steps, up to {BUDGET // 2**20} MiB of each kind."


def outputs_in(output: object) -> list[Tensor]:
    found = [output] if isinstance(output, Tensor) else tensors_in(output)
    return [tensor.detach() for tensor in found if not tensor.is_nested]


@dataclass
class CapturedStep:
    branch: int
    step: int
    weights: dict[str, Tensor] = field(default_factory=dict)  # as the step found them
    gradients: dict[str, Tensor] = field(default_factory=dict)
    activations: dict[str, list[Tensor]] = field(default_factory=dict)  # in the order in which they were made
    live: dict[str, list[tuple[Tensor, int]]] = field(default_factory=dict)  # the model's own, with their versions
    room: int = BUDGET

    def overwritten(self, name: str) -> bool:
        return any(tensor._version != version for tensor, version in self.live.get(name, ()))


class CapturedTensor(NamedTuple):
    name: str
    kind: str
    step: int
    array: NDArray[Any]
    slots: int
    notes: list[str]


class TensorCapture:
    def __init__(self, state: State, modules: Modules) -> None:
        self._state, self._modules = state, modules
        self.records: list[CapturedStep] = []
        self._left_alone: set[str] = set()  # the outputs that no later op writes to, which need no copy

    def begin(self, branch: int, needed: set[str]) -> CapturedStep:
        """Start the record of the next step. The `needed` weights are copied whatever their size."""
        record, room = CapturedStep(branch, self._state.step + 1), BUDGET
        self.records = [old for old in self.records if (old.branch, old.step) == (branch, record.step - 1)] + [record]
        for name, parameter in parameters_of(self._state.network).items():
            if (room := room - parameter.nbytes) >= 0 or name in needed:
                record.weights[name] = parameter.detach().clone()
        return record

    def keep(self, name: str, outputs: list[Tensor], *, needed: bool) -> None:
        record = self.records[-1]
        record.room -= sum(tensor.numel() * tensor.element_size() for tensor in outputs)
        if record.room >= 0 or needed:
            record.live[name] = [(tensor, tensor._version) for tensor in outputs if not tensor.is_inference()]
            record.activations[name] = outputs if name in self._left_alone else [t.clone() for t in outputs]

    def end_forward(self) -> None:
        record = self.records[-1]
        for name in list(record.live):
            if not record.overwritten(name):
                self._left_alone.add(name)
            elif name in self._left_alone:
                self._left_alone.remove(name)
                del record.activations[name]
        record.live = {}

    def of_step(self, branch: int, step: int) -> CapturedStep:
        return next((r for r in self.records if (r.branch, r.step) == (branch, step)), CapturedStep(branch, step))

    def find(
        self, name: str, kind: str, slot: int, ago: int, branch: int, *, inside: bool, fresh: bool | None
    ) -> CapturedTensor:
        """`inside` says that a step is under way. An activation may come from a pass over the next batch: if
        `fresh` is True always, if it is None where there is no record, and if it is False never.
        """
        state, name, notes = self._state, name.strip().removeprefix("name:"), list[str]()
        tensors = parameters_of(state.network) | {plain_name(n): t for n, t in state.network.model.named_buffers()}
        if name not in tensors and name.removesuffix(".grad") in tensors:
            name, kind = name.removesuffix(".grad"), "gradient"
        if kind == "gradient" and f"{name}.weight" in tensors:
            name += ".weight"
        if name not in tensors and (kind == "gradient" or name not in (INPUT, *self._modules.names.values())):
            known = [*tensors, *(() if kind == "gradient" else self._modules.names.values())]
            what = "parameter" if kind == "gradient" else "module or parameter"
            raise Refused(
                f"There is no {what} {name[:200]!r}. {suggest(name, known)} See `wlab graph`.", code="no_such_module"
            )
        kind = "activation" if name not in tensors else kind or "parameter"
        step = state.step - ago + (kind != "parameter" and (inside or bool(fresh)))
        record, found = self.of_step(branch, step), list[Any]()
        if kind == "parameter" and ago and not isinstance(tensors[name], nn.Parameter):
            raise Refused(f"{name} is a buffer, and only its present values are kept.", code="tensor_unavailable")
        if kind == "parameter":
            found = [self.of_step(branch, step + 1).weights.get(name) if ago else tensors[name]]
        elif kind == "gradient":
            live = None if ago or inside or not tensors[name].is_leaf else tensors[name].grad
            found = [record.gradients.get(name, live)]
        elif not inside and not ago and fresh is not False and (fresh or name not in record.activations):
            found, step = self._from_next_batch(None if name == INPUT else self._modules.find(name)), state.step + 1
            notes.append(f"This is from a pass over the batch of step {step:,}, which changed nothing.")
        elif not (name in self._left_alone and record.overwritten(name)):
            found = record.activations.get(name, [])
        if not found or found[0] is None:
            early = inside and not ago and kind != "parameter"
            way = f"It may be still to come: `wlab step --node {name if kind == 'activation' else 'update'}`."
            raise Refused(
                f"There is no {kind} of {name} for step {max(0, step):,}. {way if early else _HOW}",
                code="tensor_unavailable",
            )
        if not 0 <= slot < len(found):
            raise Refused(
                f"There is no slot {slot}: {name} has {count(len(found), 'output')}, counted from 0.",
                code="tensor_unavailable",
            )
        tensor = found[slot].detach().to_dense().to("cpu", copy=True)
        array = (tensor.float() if tensor.is_floating_point() and tensor.dtype not in _IN_NUMPY else tensor).numpy()
        return CapturedTensor(name, kind, step, array, len(found), notes)

    def _from_next_batch(self, wanted: nn.Module | None) -> list[Tensor]:
        state, found = self._state, list[Tensor]()
        if not state.has("position"):
            raise Refused(
                "Your own loop has not fetched its next batch yet. `wlab step` records the tensors of a step.",
                code="tensor_unavailable",
            )

        def note(module: nn.Module, args: object, output: object) -> None:
            if module is wanted:
                found[:] = [tensor.clone() for tensor in outputs_in(output)]

        try:
            with fork_rng(device=state.device):
                batch = state.next_batch()
        except LoadFailure as failure:
            raise Refused(f"Loading the next batch failed:\n{failure}", code="user_code_failed") from None
        if wanted is None:
            return outputs_in(batch.data)
        with preserve_state(state.stateful_modules(), state.device), register_module_forward_hook(note):
            try:
                state.task.forward(batch.data)
            except Exception:  # the user's code. What ran ahead of the error is just what they want to see
                if not found:
                    raise
        return found


_IN_NUMPY = (torch.float16, torch.float32, torch.float64)
