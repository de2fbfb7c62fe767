"""The model as one ONNX file. It is run in ONNX Runtime, and compared with the model, before it is given out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wlab.engine.inspection.export import dynamic_axes
from wlab.engine.inspection.export.capturing import branches_on_values, refuse_to_capture, switch_off_autocast
from wlab.engine.inspection.export.dynamic_axes import Axes
from wlab.engine.inspection.export.inference import Inference
from wlab.engine.inspection.export.onnx_exporters import FlatModel, with_torch_export, with_torchscript
from wlab.errors import Refused
from wlab.frames import out_of_memory
from wlab.sizes import byte_size
from wlab.surgery.exported_weights.saved_model import tensors_replaced
from wlab.surgery.isolation import preserve_state
from wlab.surgery.network import Network
from wlab.surgery.reshaping import output_probe
from wlab.surgery.rng import seed_rngs
from wlab.surgery.stored_tensors import dtype_name
from wlab.text import listed

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_MAX_BYTES = 2**31 - 2**24  # of a protobuf message, less some room for the graph
_INSTEAD = "Export a .pt2, .pt or .safetensors file instead."


class _Case(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]  # the model's, on the CPU


class _Target(NamedTuple):
    """Some dynamic axes, and the inputs that will show whether a file really has them."""

    axes: Axes
    cases: list[_Case]  # the first is the one to trace
    tested: str


def write_onnx(network: Network, inference: Inference) -> tuple[bytes, list[str]]:
    """The file, and notes on it."""
    _require_packages()
    _require_small_enough(network)
    try:
        with _in_float32(network) as notes:
            data, description = _Export(network, FlatModel(inference)).run()
    except Exception as error:
        refuse_to_capture("The ONNX exporter", error)
    return data, description + notes


def _require_packages() -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise Refused(
            f"An ONNX file needs {listed(missing)} in the environment of the run. Install them with "
            f'`pip install {" ".join(_PACKAGES)}`, or with `pip install ".[onnx]"` in a clone of wlab.',
            code="missing_package",
        )


def _require_small_enough(network: Network) -> None:
    size = 4 * sum(tensor.numel() for tensor in (*network.model.parameters(), *network.model.buffers()))
    if size > _MAX_BYTES:
        raise Refused(
            f"The weights take {byte_size(size)} in float32, and one ONNX file holds less than 2 GiB. {_INSTEAD}",
            code="export_failed",
        )


@contextmanager
def _in_float32(network: Network) -> Iterator[list[str]]:
    """ONNX Runtime lacks many kernels for the other types, and for the fused path of nn.Transformer. Yields notes."""
    model = network.model
    others = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point() and t.dtype != torch.float32]
    with tensors_replaced(model, {id(tensor): tensor.detach().float() for tensor in others}) as tx:
        switch_off_autocast(tx)
        tx.on_rollback(partial(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()))
        torch.backends.mha.set_fastpath_enabled(False)
        types = sorted({dtype_name(tensor.dtype) for tensor in others})
        yield [f"The weights in {listed(types)} are converted to float32."] if types else []


class _Export:
    def __init__(self, network: Network, model: FlatModel) -> None:
        self._network, self._model = network, model
        with self._isolated():
            self._output_names = model.output_names()
        if not self._output_names:
            raise Refused(f"The model returns no tensors. {_INSTEAD}", code="export_failed")
        first, second = (self._case(model.example, seed).outputs for seed in (0, 1))
        self._is_random = self._differs(first, second) is not None

    def run(self) -> tuple[bytes, list[str]]:
        errors: list[Exception] = []
        for target in self._targets():
            for exporter in (self._with_torch_export, partial(self._with_torchscript, errors)):
                try:
                    with self._isolated():
                        proto = exporter([tensor.clone() for tensor in target.cases[0].inputs], target.axes)
                    data = proto.SerializeToString()
                    return data, self._check(data, target)
                except Exception as error:  # the other exporter may work, or fewer dynamic axes
                    if out_of_memory(error):
                        raise
                    errors.append(error)
        raise next(filter(branches_on_values, errors), errors[-2])  # torch.export's errors say more

    def _with_torch_export(self, inputs: list[Tensor], axes: Axes) -> Any:
        return with_torch_export(self._model, inputs, axes, self._output_names)

    def _with_torchscript(self, errors: list[Exception], inputs: list[Tensor], axes: Axes) -> Any:
        proto, reads_values = with_torchscript(self._model, inputs, axes, self._output_names)
        if reads_values and branches_on_values(errors[-1]):  # the file would always take the example's branch
            raise errors[-1]
        return proto

    def _isolated(self) -> Any:
        return preserve_state(self._network.model, self._network.device)

    def _case(self, inputs: list[Tensor], seed: int = 0) -> _Case:
        with self._isolated():
            seed_rngs(seed)
            outputs = self._model.module.forward(*(tensor.clone() for tensor in inputs))
            return _Case(inputs, [tensor.to("cpu", copy=True) for tensor in outputs])

    def _case_if_it_runs(self, inputs: list[Tensor]) -> _Case | None:
        try:
            return self._case(inputs)
        except Exception as error:  # the model does not take this size
            if out_of_memory(error):
                raise
            return None

    def _targets(self) -> list[_Target]:
        """From the most dynamic axes that the model itself allows, to none."""
        inputs = self._model.example
        example = self._case(inputs)
        targets = [_Target([{} for _ in inputs], [example], "on the example batch")]
        batch = dynamic_axes.batch_axes(inputs, self._network.samples)
        size = dynamic_axes.batch_size_of(inputs, batch)
        sizes = [size, size + 2, 1] if size > 1 else [2, 3, 1]  # an exporter takes a size of 1 for a constant
        cases = [self._case_if_it_runs(dynamic_axes.with_batch_size(inputs, batch, other)) for other in sizes]
        if not size or cases[0] is None or cases[1] is None:
            return targets
        if cases[2] and [t.ndim for t in cases[2].outputs] != [t.ndim for t in cases[0].outputs]:
            cases[2] = None  # as after `squeeze()`, which no graph can follow
        usable = [case for case in cases if case]
        tested = f"at batch sizes {listed([str(size) for size in sorted(sizes[: len(usable)])])}"
        targets.insert(0, _Target(batch, usable, tested))
        axes = dynamic_axes.with_sequence_axes(inputs, batch)
        if axes != batch and (shorter := self._case_if_it_runs(dynamic_axes.shortened(usable[0].inputs, axes))):
            targets.insert(0, _Target(axes, [*usable, shorter], f"{tested}, and at two sequence lengths"))
        return targets

    def _check(self, data: bytes, target: _Target) -> list[str]:
        """Raises if the file does not do what the model does. Returns notes."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        used = {value.name for value in session.get_inputs()}
        drift = 0.0
        for inputs, expected in target.cases:
            feed = {name: t.cpu().numpy() for name, t in zip(self._model.input_names, inputs) if name in used}
            found = [torch.tensor(array) for array in session.run(None, feed)]
            if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
                raise Refused(f"The ONNX file's outputs have the wrong shapes. {_INSTEAD}", code="export_failed")
            if not self._is_random and (distance := self._differs(expected, found)) is not None:
                raise Refused(
                    f"The ONNX file's outputs are off by up to {distance:.3g}. {_INSTEAD}", code="export_failed"
                )
            drift = max(drift, _distance(expected, found))
        takes = [
            f"{name}={_describe(tensor, axes)}"
            for name, tensor, axes in zip(self._model.input_names, self._model.example, target.axes)
            if name in used
        ]
        notes = [f"It takes {', '.join(takes)}, gives {listed(self._output_names, 8)}, and runs in eval mode."]
        if self._is_random:
            notes.append(f"It runs in ONNX Runtime {target.tested}. The outputs are random, so they were not compared.")
        else:
            notes.append(
                f"In ONNX Runtime, the outputs differ from the model's by at most {drift:.1e}, {target.tested}."
            )
        if not any(target.axes):
            notes.append("It takes only this batch size, because the forward pass turns the size into a constant.")
        return notes

    def _differs(self, expected: list[Tensor], found: list[Tensor]) -> float | None:
        """The distance of the first output that is off by more than rounding explains."""
        share = output_probe.rounding(self._network.device, torch.finfo(torch.float32).eps)
        for a, b in zip(expected, found):
            if a.shape != b.shape or not torch.equal(a.isfinite(), b.isfinite()):
                return math.inf
            scale = _distance([a], [torch.zeros_like(a)]) if a.is_floating_point() else 0.0
            if not (distance := _distance([a], [b])) <= share * scale + 1e-5:
                return distance
        return None


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return output_probe.distance(*([t.double() for t in side if t.numel()] for side in (first, second)))


def _describe(tensor: Tensor, axes: dict[int, str]) -> str:
    sizes = ", ".join(axes.get(axis, str(size)) for axis, size in enumerate(tensor.shape))
    return f"{dtype_name(tensor.dtype)} [{sizes}]"
