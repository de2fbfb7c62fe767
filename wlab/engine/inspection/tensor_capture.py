"""The tensors of the last two steps, kept while the debugger is in use, and their lookup by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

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
from wlab.surgery.sharding.shards import local
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import count, suggest

# Bytes per step for each of activations, weights and gradients. The larger is for steps that may be suspended.
BUDGET, STEP_BUDGET = 2**28, 2**22
_WHAT_IS_KEPT = (
    f"The tensors of two steps are kept: up to {STEP_BUDGET // 2**20} MiB of each kind by `wlab step`, "
    f"and up to {BUDGET // 2**20} MiB while a watchpoint is set."
)
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)

# When an activation is computed by an extra forward pass over the next batch.
Recompute = Literal["always", "if_missing", "never"]


def outputs_in(output: object) -> list[Tensor]:
    found = [output] if isinstance(output, Tensor) else tensors_in(output)
    return [tensor.detach() for tensor in found if not tensor.is_nested]


def _within(room: int, tensors: Mapping[str, Tensor], needed: Collection[str] = ()) -> dict[str, Tensor]:
    """The tensors that fit into this many bytes, and the `needed` ones."""
    kept = {}
    for name, tensor in tensors.items():
        if (size := tensor.numel() * tensor.element_size()) <= room or name in needed:
            kept[name] = tensor
            room -= size
    return kept


@dataclass
class CapturedStep:
    branch: int
    step: int
    weights: dict[str, Tensor] = field(default_factory=dict)  # at the start of the step
    gradients: dict[str, Tensor] = field(default_factory=dict)
    activations: dict[str, list[Tensor]] = field(default_factory=dict)  # in the order in which they were made
    live: dict[str, list[tuple[Tensor, int]]] = field(default_factory=dict)  # uncopied outputs, with their `_version`
    room: int = BUDGET
    passes: int = 1  # forward passes, as under gradient accumulation
    kept_pass: int = 1  # the one that `activations` is from

    def overwritten(self, name: str) -> bool:
        return any(tensor._version != version for tensor, version in self.live.get(name, ()))


def _pass_of(record: CapturedStep) -> str:
    if record.kept_pass == record.passes:
        return "the last one that called the module"
    return f"pass {record.kept_pass}, which had the hit"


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
        self._may_suspend = False
        self._never_overwritten: set[str] = set()  # outputs that no in-place op changes, so they need no copy

    def begin(self, branch: int, parameters: dict[str, Tensor], needed: set[str], *, may_suspend: bool) -> CapturedStep:
        """Start the record of the next step. The `needed` weights are copied whatever their size."""
        self._may_suspend = may_suspend
        record = CapturedStep(branch, self._state.step + 1, room=BUDGET if may_suspend else STEP_BUDGET)
        self.records = [old for old in self.records if (old.branch, old.step) == (branch, record.step - 1)] + [record]
        shards = {name: local(parameter) for name, parameter in parameters.items()}
        weights = _within(record.room, shards, needed)
        with torch.no_grad():
            record.weights = {name: parameter.clone() for name, parameter in weights.items()}
        return record

    def gradients_to_keep(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Keeping a gradient stops the next step from using its memory, so `wlab step` keeps only small ones."""
        kept = gradients if self._may_suspend else _within(STEP_BUDGET, gradients)
        if len(kept) < len(gradients):  # on the CPU, the originals would fragment the memory that the others leave
            kept = {name: gradient.clone() for name, gradient in kept.items()}
        return kept

    def keep(self, name: str, outputs: list[Tensor], *, needed: bool) -> None:
        record = self.records[-1]
        record.room -= sum(tensor.numel() * tensor.element_size() for tensor in outputs)
        if record.room >= 0 or needed:
            record.live[name] = [(tensor, tensor._version) for tensor in outputs if not tensor.is_inference()]
            record.activations[name] = outputs if name in self._never_overwritten else [t.clone() for t in outputs]

    def end_forward(self) -> None:
        record = self.records[-1]
        for name in list(record.live):
            if not record.overwritten(name):
                self._never_overwritten.add(name)
            elif name in self._never_overwritten:
                self._never_overwritten.remove(name)
                del record.activations[name]
        record.live = {}

    def of_step(self, branch: int, step: int) -> CapturedStep:
        return next((r for r in self.records if (r.branch, r.step) == (branch, step)), CapturedStep(branch, step))

    def find(
        self, name: str, kind: str, slot: int, branch: int, *, previous: bool, in_step: bool, recompute: Recompute
    ) -> CapturedTensor:
        """Look up a parameter, gradient or activation, of the latest step or of the `previous` one.

        `kind` is "gradient", or empty to go by the name. `in_step` says that a step is suspended.
        """
        state = self._state
        name = name.strip().removeprefix("name:")
        tensors = parameters_of(state.network) | {plain_name(n): t for n, t in state.network.model.named_buffers()}
        if name not in tensors and name.removesuffix(".grad") in tensors:
            name, kind = name.removesuffix(".grad"), "gradient"
        if kind == "gradient" and f"{name}.weight" in tensors:
            name += ".weight"
        if name not in tensors and (kind == "gradient" or name not in (INPUT, *self._modules.names.values())):
            if kind == "gradient":
                what, known = "parameter", list(tensors)
            else:
                what, known = "module or parameter", [*tensors, *self._modules.names.values()]
            raise Refused(
                f"There is no {what} {name[:200]!r}. {suggest(name, known)} See `wlab graph`.", code="no_such_module"
            )
        kind = "activation" if name not in tensors else kind or "parameter"

        step = state.step - 1 if previous else state.step
        if kind != "parameter" and (in_step or recompute == "always"):
            step += 1  # the step that is suspended, or that failed
        record = self.of_step(branch, step)
        wants_pass = recompute == "always" or (recompute == "if_missing" and name not in record.activations)
        found: list[Any] = []
        notes = []
        if kind == "parameter" and previous and not isinstance(tensors[name], nn.Parameter):
            raise Refused(f"{name} is a buffer, and only its present values are kept.", code="tensor_unavailable")
        if kind == "parameter":
            found = [self.of_step(branch, step + 1).weights.get(name) if previous else tensors[name]]
        elif kind == "gradient":
            live = None if previous or in_step or not tensors[name].is_leaf else tensors[name].grad
            found = [record.gradients.get(name, live)]
        elif wants_pass and not in_step and not previous:
            found = self._from_next_batch(None if name == INPUT else self._modules.find(name))
            step = state.step + 1
            notes.append(f"This is from an extra forward pass over the batch of step {step:,}. The run is unchanged.")
        elif not (name in self._never_overwritten and record.overwritten(name)):
            found = record.activations.get(name, [])
            if record.passes > 1:
                notes.append(f"The step has had {record.passes} forward passes. This is from {_pass_of(record)}.")

        if not found or found[0] is None:
            advice = _WHAT_IS_KEPT
            if in_step and not previous and kind != "parameter":
                node = name if kind == "activation" else "update"
                advice = f"The step may not have computed it yet. Run up to it with `wlab step --node {node}`."
            raise Refused(
                f"There is no {kind} of {name} for step {max(0, step):,}. {advice}", code="tensor_unavailable"
            )
        if not 0 <= slot < len(found):
            raise Refused(
                f"There is no slot {slot}: {name} has {count(len(found), 'output')}, counted from 0.",
                code="tensor_unavailable",
            )
        tensor = found[slot].detach().to_dense().to("cpu", copy=True)
        if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.float()
        return CapturedTensor(name, kind, step, tensor.numpy(), len(found), notes)

    def _from_next_batch(self, wanted: nn.Module | None) -> list[Tensor]:
        """A module's outputs on the next batch, or with None the batch's own tensors."""
        state = self._state
        found: list[Tensor] = []
        if state.task.observed:
            raise Refused(
                "Your own loop has not fetched its next batch yet. `wlab step` records the tensors of a step.",
                code="tensor_unavailable",
            )

        def keep_output(module: nn.Module, args: object, output: object) -> None:
            if module is wanted:
                found[:] = [tensor.clone() for tensor in outputs_in(output)]

        try:
            with fork_rng(device=state.device):
                batch = state.next_batch()
        except LoadFailure as failure:
            raise Refused(f"Loading the next batch failed:\n{failure}", code="user_code_failed") from None
        if wanted is None:
            return outputs_in(batch.data)
        with preserve_state(state.stateful_modules(), state.device), register_module_forward_hook(keep_output):
            try:
                state.task.forward(batch.data)
            except Exception:  # the user's code. An output from before the error is what they want to see
                if not found:
                    raise
        return found
