"""`precision_loss`: updates that round away in 16 bits, and gradients that are clipped or applied while scaled."""

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.engine.inspection.doctor.findings import Findings, mistake
from wlab.engine.inspection.doctor.source import Source
from wlab.engine.training.health.step_health import Measured
from wlab.engine.training.state import State
from wlab.frames import Place
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.stored_tensors import dtype_name, is_ordinary

_HALF = (torch.float16, torch.bfloat16)
_VALUES, _TENSORS = 1024, 64  # that are looked at
_LOST = 0.6  # the share of the weights with a gradient that an update must leave as they were


def _some(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: max(1, len(flat) // _VALUES) | 1]


class PrecisionCheck:
    def __init__(self, state: State, findings: Findings, source: Source) -> None:
        self._state, self._findings, self._source = state, findings, source
        self._before: list[tuple[Tensor, Tensor, Tensor]] = []  # a parameter, its values, and which have a gradient
        self._scaled_in_update = False  # a fused optimizer unscales the gradients itself
        self._place: Place | None = None
        self._rounded = 0  # updates in a row
        self._clipped_to: float | None = None  # the scaled norm of the last update, if it looked clipped

    def before_update(self, optimizer: Optimizer, place: Place | None) -> None:
        self._place, self._scaled_in_update = place, getattr(optimizer, "grad_scale", None) is not None
        # Other optimizers may keep the lost bits, or round at random.
        is_plain = type(optimizer).__module__.startswith("torch.optim.")
        has_freezes = self._state.has("network") and self._state.network.has_freezes
        half = [p for p in trained_by(optimizer) if p.dtype in _HALF and p.ndim > 1 and is_ordinary(p.data)]
        chosen = half[:: len(half) // _TENSORS + 1] if is_plain and not has_freezes else []
        self._before = [
            (p, _some(p).clone(), _some(p.grad) != 0) for p in chosen if p.grad is not None and not p.grad.is_sparse
        ]

    def after_update(self, measured: Measured | None, *, is_at_full_rate: bool) -> None:
        before, self._before = self._before, []
        if before and is_at_full_rate and self._state.schedule.rate > 0:
            self._check_rounding(before)
        if measured and measured.gradients and measured.used_gradients and measured.gradients.scale is not None:
            scale = measured.gradients.scale.item()
            true, used = (math.hypot(*norms.read()) for norms in (measured.gradients, measured.used_gradients))
            if scale >= 64 and 0 < true < math.inf and used > 0:
                self._check_scaling(true, used / scale if self._scaled_in_update else used, scale)

    def _check_rounding(self, before: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        counts = (torch.stack([((_some(p) == old) & wanted).sum(), wanted.sum()]).cpu() for p, old, wanted in before)
        lost, wanted = torch.stack(list(counts)).sum(0).tolist()
        self._rounded = self._rounded + 1 if wanted and lost > _LOST * wanted else 0
        if self._rounded >= 3:
            dtype = dtype_name(before[0][0].dtype)
            evidence = (
                f"The weights are {dtype}, and {lost / wanted:.0%} of those that have a gradient do not change in an "
                f"update at a learning rate of {self._state.schedule.rate:.3g}: it rounds away."
            )
            advice = f"Keep the weights in float32, and run the forward pass under torch.autocast with {dtype}."
            place = self._source.only_line(r"^(?!.*autocast).*(model|net|nn\.).*(\.half\(\)|float16)")
            self._findings.report(mistake("precision_loss", evidence, advice, place), "rounding")

    def _check_scaling(self, true: float, used: float, scale: float) -> None:
        optimizer = self._source.name_of(self._state.optimizer, "optimizer")
        scaler = next((name for name, _ in self._source.variables(torch.amp.GradScaler)), "scaler")
        if math.isclose(used, true * scale, rel_tol=0.01):
            evidence = f"The update uses gradients that are still scaled by {scale:,.0f}."
            advice = f"Call `{scaler}.step({optimizer})` and `{scaler}.update()` in place of `{optimizer}.step()`."
            self._findings.report(mistake("precision_loss", evidence, advice, self._place), "scaled")
        earlier, self._clipped_to = self._clipped_to, used * scale if used < min(0.01, true / 10) else None
        if earlier and self._clipped_to and (math.isclose(earlier, used * scale, rel_tol=0.01) or used < true / 1000):
            evidence = (
                f"The gradients are clipped while they are still scaled by {scale:,.0f}. So their norm is {used:.2g} "
                f"in the update, where it was {true:.2g} before."
            )
            advice = f"Call `{scaler}.unscale_({optimizer})` before clipping."
            place = self._source.only_line(r"clip_grad_\w+\(") or self._place
            self._findings.report(mistake("precision_loss", evidence, advice, place), "clipped")
