"""One pass over the evaluation data, a batch at a time, without any effect on training."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from wlab.engine.data.batches import Batch, cut, size_of
from wlab.engine.data.dataset import DataSource
from wlab.engine.data.prefetch import BatchSpec, Prefetcher
from wlab.engine.data.sample_records import SampleResults
from wlab.engine.training.host_copies import wait_for
from wlab.engine.training.neuron_stats import ActivationCounter, Counts
from wlab.engine.training.state import State
from wlab.engine.training.step_metrics import accuracy
from wlab.engine.training.task import Forward
from wlab.engine.training.tokens.evaluated import CrossEntropies
from wlab.engine.training.tokens.sequences import Sequences
from wlab.engine.training.tokens.texts import Texts
from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import Ints
from wlab.surgery.rng import derive_seed, seed_rngs
from wlab.surgery.weight_guard import unguarded
from wlab.vision.pixel_counter import pixel_metrics

# Up to this many elements of output, a user's metric is computed over the whole pass, as F1 must be. Beyond that, it
# is averaged over the batches.
_MAX_KEPT_ELEMENTS = 2**26


class Evaluated(NamedTuple):
    metrics: dict[str, float]
    notes: Sequence[str] = ()
    not_charted: Collection[str] = ()  # a script logs figures of its own under these names

    @property
    def charted(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if name not in self.not_charted}

    texts: Texts | None = None


class EvaluationPass(Protocol):
    def advance(self) -> Evaluated | None:
        """Evaluate one batch, or finish the pass and return its result."""


class SeenEvaluation(Protocol):
    """The evaluation that a user's own loop has been seen to do."""

    def choose(self) -> None:
        """Settle on the data for the passes that follow. Refuses if there is none."""

    def data(self) -> DataSource | None:
        """If it has a DataLoader whose samples have ids."""

    def start(self, *, records: bool = True) -> EvaluationPass: ...


def with_token_losses(state: State, batch: Batch, forward: Callable[[], Forward]) -> tuple[Forward, Sequences | None]:
    """Makes a forward pass without gradients, and gives its samples the losses of their tokens, if it has any."""
    with CrossEntropies() as seen:
        result = forward()
    losses = state.tokens.of_tokens(seen.largest, batch.size)
    if not losses or not (found := state.tokens.pass_of(batch.data, losses, batch.ids, batch.size)):
        return result, None
    wait_for(state.device)
    sequences = state.tokens.order.arrange(found)
    state.tokens.is_language_model |= found.predicts_tokens
    if result.losses is not None or (by_sample := sequences.sample_losses) is None:
        return result, sequences
    state.task.has_sample_losses = True
    return result._replace(losses=torch.from_numpy(by_sample)), sequences


class Evaluation:
    def __init__(self, state: State, prefetcher: Prefetcher, *, records: bool = True) -> None:
        """Without `records`, it leaves the records of the samples and the neurons as they are."""
        self._state, self._prefetcher, self._records = state, prefetcher, records
        self._samples = state.split("eval")
        self._batches = self._load()
        self._counter = ActivationCounter(state.network)
        self._counts: Counts = {}
        self._sample_results: list[tuple[Ints | None, SampleResults]] = []
        self._sums: dict[str, float] = defaultdict(float)
        self._size = 0
        self._pixels: Tensor | None = None  # a segmentation's counts, on the device
        self._kept: list[tuple[Any, Any, int]] = []  # each batch's output, target and size, for the user's metrics
        self._can_concatenate = True
        self._has_tokens = state.tokens.may_be_there and state.task.classes is None
        self.texts = Texts()

    def _load(self) -> Iterator[Batch]:
        source = self._samples.source
        seed = derive_seed(self._state.seed, "eval")
        size = source.batch_size or self._state.settings.batch_size
        if source.stream:
            yield from (Batch(data, None, size_of(data)) for data in source.batches(size, seed))
            return
        batches = cut(source.order(0, seed), denied=None, start=0, size=size, drop_last=source.drop_last, smallest=1)
        self._prefetcher.follow(BatchSpec(ids, derive_seed(seed, end)) for ids, end, _ in batches)
        while loaded := self._prefetcher.next():
            spec, data = loaded
            yield Batch(data, spec.ids, len(spec.ids))

    def advance(self) -> Evaluated | None:
        task = self._state.task
        with ExitStack() as stack:
            if self._state.recipe.eval_averages:
                stack.enter_context(self._state.network.ema.swapped_in())
            for module in (task.model, task.loss):
                if isinstance(module, nn.Module):
                    stack.enter_context(preserve_state(module, task.device))
                    module.eval()
            stack.enter_context(torch.no_grad())
            seed_rngs(derive_seed(self._state.seed, "eval", self._size))
            with unguarded():  # or the workers that are forked here would keep the guard
                batch = next(self._batches, None)
            if batch is None:
                return self._finish()
            with self._counter.attached(), task.pixels.counting():
                result = self._with_token_losses(batch) if self._has_tokens else task.forward(batch.data)
            self._add(batch, result)
        return None

    def _with_token_losses(self, batch: Batch) -> Forward:
        result, sequences = with_token_losses(self._state, batch, lambda: self._state.task.forward(batch.data))
        if sequences is None:
            self._has_tokens = False
        else:
            self.texts.add(1, self._state.step, sequences)
        return result

    def _add(self, batch: Batch, result: Forward) -> None:
        task = self._state.task
        self._size += batch.size
        if result.pixels is not None:
            self._pixels = result.pixels if self._pixels is None else self._pixels + result.pixels
        self._sums["loss"] += float(result.loss) * batch.size
        for name, term in (result.terms or {}).items():
            self._sums[f"/{name}"] += float(term) * batch.size
        self._sample_results.append((batch.ids, task.judge(result)))
        for layer, count in self._counter.take(batch.size).items():
            self._counts[layer] = self._counts.get(layer, 0) + count
        if task.metrics:
            pair = (result.output, result.target)
            first: Any = self._kept[0] if self._kept else pair
            self._can_concatenate &= (
                all(isinstance(t, Tensor) and t.ndim > 0 and t.shape[1:] == f.shape[1:] for t, f in zip(pair, first))
                and result.output.numel() * (len(self._kept) + 1) <= _MAX_KEPT_ELEMENTS
            )
            self._kept.append((*pair, batch.size))
            if not self._can_concatenate:
                self._measure_kept()

    def _measure_kept(self) -> None:
        for output, target, size in self._kept:
            for name, value in self._state.task.user_metrics(output, target).items():
                self._sums[f"/{name}"] += value * size
        self._kept = []

    def _finish(self) -> Evaluated:
        if not self._size:
            raise Refused("The evaluation data yields no batch.", code="no_batches")
        if self._kept:
            outputs, targets, _ = zip(*self._kept)
            self._kept = [(torch.cat(outputs), torch.cat(targets), self._size)]
            self._measure_kept()
        correct, labelled = np.sum([accuracy(results) for _, results in self._sample_results], axis=0).tolist()
        metrics = {"eval-loss": self._sums.pop("loss") / self._size}
        if labelled:
            metrics["eval-acc"] = 100 * correct / labelled
        if self._pixels is not None:
            metrics |= {
                f"eval-{name}": value for name, value in pixel_metrics(self._pixels[0, 0].cpu().numpy()).items()
            }
        metrics |= {f"eval-{name[1:]}": total / self._size for name, total in self._sums.items()}
        if self._records:
            self._record()
        return Evaluated(metrics, texts=self.texts)

    def _record(self) -> None:
        self._state.neurons.set_evaluation(self._counts)
        for ids, results in self._sample_results:
            if ids is not None:
                self._samples.record(ids, results)
