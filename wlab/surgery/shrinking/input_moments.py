"""The means and covariances of the layers' inputs, which say how well some inputs predict the others."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Layer, Mask
from wlab.surgery.network import Network
from wlab.surgery.reshaping.plan import Plan
from wlab.surgery.shrinking import batch_norms
from wlab.surgery.shrinking.refit import Refit, refittable, refitted_parts

# An input is predicted only from those in its own block. That bounds the memory, the time and the journal's entry.
_WIDEST_BLOCK, _NARROWEST_BLOCK = 256, 32
_COVARIANCES = 2**23  # in all the blocks of a model, unless they would have to be narrower than that
_ROWS_OF_A_CALL = 8192
_RIDGE = 1e-3


class _Block(NamedTuple):
    mean: Floats  # zeros if the layer cannot make up for an offset. `covariance` then has the second moments
    covariance: Floats  # with a ridge


class _Sums:
    """Over the rows of one layer's inputs, which are its samples, tokens or pixels. They stay on the device."""

    def __init__(self, layer: Layer, widest: int, *, centred: bool) -> None:
        self._layer, self._centred = layer, centred
        self._width = math.ceil(layer.inputs / math.ceil(layer.inputs / widest))
        self.rows = 0

    def add(self, inputs: Tensor) -> None:
        rows = inputs.movedim(self._layer.output_axis(inputs), -1).reshape(-1, self._layer.inputs)
        if len(rows) > _ROWS_OF_A_CALL:
            rows = rows[torch.randint(len(rows), (_ROWS_OF_A_CALL,), device="cpu").to(rows.device)]
        rows = F.pad(rows.float(), (0, -self._layer.inputs % self._width))
        rows = rows.unflatten(1, (-1, self._width)).transpose(0, 1)  # (blocks, rows, width)
        if not self.rows:  # subtracting a rough mean keeps the variance from being lost to rounding
            self._shift = rows.mean(1) * self._centred
            self._sum = torch.zeros_like(self._shift)
            self._products = rows.new_zeros(len(rows), self._width, self._width)
        rows = rows - self._shift[:, None]
        self.rows += rows.shape[1]
        self._sum += rows.sum(1) * self._centred
        self._products.baddbmm_(rows.transpose(1, 2), rows)

    def blocks(self) -> list[_Block]:
        """Empty if an input was not finite."""
        shifts, sums, products = (x.cpu().numpy().astype(np.float64) for x in (self._shift, self._sum, self._products))
        if not np.isfinite(products).all():
            return []
        blocks = []
        for number, start in enumerate(range(0, self._layer.inputs, self._width)):
            width = min(self._width, self._layer.inputs - start)
            mean = sums[number, :width] / self.rows
            covariance = products[number, :width, :width] / self.rows - np.outer(mean, mean)
            variances = covariance.diagonal().clip(0)
            # With few rows, inputs predict each other by chance. One that hardly varied may yet be large elsewhere.
            ridge = _RIDGE + (width / self.rows) ** 2
            typical = np.median(variances[variances > 0]) if variances.any() else 1.0
            covariance += ridge * np.diag(variances + typical / 10)
            blocks.append(_Block(shifts[number, :width] + mean, covariance))
        return blocks


class InputMoments:
    """For the layers that can be refitted. Run some batches inside `recording`, and then ask."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._blocks: dict[Layer, list[_Block]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        layers, norms = refittable(self._network), set(batch_norms.tracking(self._network).values())
        widest = _COVARIANCES // max(1, sum(layer.inputs for layer in layers))
        widest = max(_NARROWEST_BLOCK, min(_WIDEST_BLOCK, widest))
        sums = {x: _Sums(x, widest, centred=len(refitted_parts(x)) > 1 or x.norm in norms) for x in layers}
        with ExitStack() as hooks:
            for layer, own in sums.items():
                hooks.enter_context(layer.module.register_forward_hook(partial(_record, own)))
            yield
        self._blocks = {layer: blocks for layer, own in sums.items() if own.rows and (blocks := own.blocks())}

    def irreplaceable(self, importance: Floats) -> Floats:
        """By label, the part of the importance that a refit would not make up for."""
        graph = self._network.graph
        shares = np.ones(len(graph.unit))
        for layer, blocks in self._blocks.items():
            if slot := graph.input_slot(layer):
                own = np.split(np.nan_to_num(importance[slot.labels]), _starts(blocks)[1:])
                shares[slot.labels] = np.concatenate([_unexplained(b.covariance, i) for b, i in zip(blocks, own)])
        reading = [slot.labels for slot in graph.slots if slot.start in graph.reads]
        labels = np.concatenate([np.zeros(0, np.int64), *reading])
        readers = np.bincount(graph.unit[labels], minlength=len(shares))
        sums = np.bincount(graph.unit[labels], shares[labels], len(shares))
        return np.asarray(importance * np.where(readers, sums / readers.clip(1), 1)[graph.unit])

    def staying(self, plan: Plan) -> dict[Layer, Mask]:
        """For each layer that the plan takes inputs from, those that stay."""
        moves = {layer: plan.of(self._network.graph.input_slot(layer)) for layer in self._blocks}
        return {layer: np.isin(np.arange(layer.inputs), move.index) for layer, move in moves.items() if move}

    def refits(self, staying: dict[Layer, Mask]) -> list[Refit]:
        refits = []
        for layer, stays in staying.items():
            blocks = self._blocks[layer]
            for start, (mean, covariance) in zip(_starts(blocks), blocks):
                kept = stays[start : start + len(mean)]
                if kept.all():
                    continue
                factors = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[np.ix_(kept, ~kept)]).T
                coefficients = np.column_stack([factors, mean[~kept] - factors @ mean[kept]])
                if np.abs(coefficients).max() < np.finfo(np.float16).max:
                    refits.append(
                        Refit(layer.id, start, np.flatnonzero(~kept).tolist(), coefficients.astype(np.float16))
                    )
        return refits

    def follow(self, staying: dict[Layer, Mask]) -> None:
        """Call this after the removal. A layer that has lost other inputs than those is not refitted again."""
        for layer, stays in staying.items():
            blocks = self._blocks[layer]
            pieces = zip(blocks, np.split(stays, _starts(blocks)[1:]))
            self._blocks[layer] = [_Block(b.mean[kept], b.covariance[np.ix_(kept, kept)]) for b, kept in pieces]
        self._blocks = {x: own for x, own in self._blocks.items() if sum(len(b.mean) for b in own) == x.inputs}


def _record(sums: _Sums, module: nn.Module, arguments: tuple[Any, ...], output: object) -> None:
    inputs = arguments[0] if arguments else None
    if isinstance(inputs, Tensor) and inputs.layout == torch.strided and not inputs.is_nested and inputs.numel():
        with torch.inference_mode(False):  # sums that were begun in that mode could not be added to outside it
            sums.add(inputs.detach())


def _starts(blocks: list[_Block]) -> list[int]:
    return [0, *np.cumsum([len(block.mean) for block in blocks[:-1]]).tolist()]


def _unexplained(covariance: Floats, importance: Floats) -> Floats:
    """The share of each input's variance that the others do not predict.

    The inputs go one by one, the cheapest first, and each is predicted only from those that are left. Otherwise two
    equal inputs would both seem to cost nothing.
    """
    precision, variances = np.linalg.inv(covariance), covariance.diagonal()
    shares, left = np.ones(len(variances)), np.arange(len(variances))
    while len(left):
        now = 1 / (precision.diagonal()[left] * variances[left]).clip(1)
        place = int(np.argmin(now * importance[left]))
        gone, shares[left[place]] = left[place], now[place]
        precision -= np.outer(precision[:, gone], precision[gone] / precision[gone, gone])
        left = np.delete(left, place)
    return shares
