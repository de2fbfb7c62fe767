"""The training batches on which a shrink runs the model, between two steps."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from torch.utils import data as torch_data

from wlab.engine.control.components import Components
from wlab.engine.data.prefetch import BatchSpec, Prefetcher
from wlab.engine.data.sample_records import Samples
from wlab.engine.training.scoring import RunBatch
from wlab.engine.training.task import Forward
from wlab.errors import Refused
from wlab.surgery.freezing import Floats
from wlab.surgery.rng import derive_seed, fork_rng

Pass = Callable[[], Forward]  # runs the model on one batch


class TrainingBatches:
    """They are drawn by seed, so the same round gets the same ones, and the run's own order does not move."""

    def __init__(self, components: Components, check: Callable[[], None]) -> None:
        """`check` is called before each batch, and raises to interrupt."""
        self._components, self._state, self._check = components, components.history.state, check
        self._prefetcher = Prefetcher(self._state.train.source)
        self._run_batch = self._runner()

    def _runner(self) -> RunBatch | None:
        state, own_loop = self._state, self._components.evaluator.runner_of_own_loop
        if state.train.source.stream:  # reading it would use it up
            return None
        if own_loop is None:
            return lambda data, _: state.task.forward(data)
        with suppress(Refused):  # only the script can prepare its batches
            return own_loop()
        return None

    @property
    def can_draw(self) -> bool:
        return self._run_batch is not None

    def give_up(self) -> None:
        self._run_batch = None

    @property
    def size(self) -> int:
        return self._state.settings.batch_size or self._state.train.source.batch_size or 32

    def draw(self, batches: int, *purpose: int | str, size: int = 0) -> Iterator[Pass]:
        assert self._run_batch
        state, samples = self._state, self._state.train
        seed = derive_seed(state.seed, "shrink", *purpose)
        weights = _sampling_weights(samples) * ~samples.denied
        allowed = np.flatnonzero(weights)
        size, generator = min(size or self.size, len(allowed)), np.random.default_rng(seed)
        if len(np.unique(weights[allowed])) > 1:
            ids = generator.choice(len(weights), batches * size, p=weights / weights.sum())
        else:
            ids = generator.choice(allowed, min(batches * size, len(allowed)), replace=False)
        rows = np.resize(ids, (batches, size))
        self._prefetcher.follow(BatchSpec(row, derive_seed(seed, place)) for place, row in enumerate(rows))
        for _ in rows:
            self._check()
            with fork_rng(device=state.device):
                loaded = self._prefetcher.next()
            assert loaded
            spec, data = loaded
            yield partial(self._run_batch, samples.relabelled(spec.ids, data) if samples.relabels else data, spec.ids)

    def latest(self) -> list[Pass]:
        """Those of the last step. A script may have overwritten or freed them since."""
        batch, task = self._components.step_hooks.last_batch, self._state.task
        if batch is None or not task.repeatable:
            return []
        return [partial(task.forward, part.data) for part in batch.parts or [batch]]

    def close(self) -> None:
        self._prefetcher.close()


def _sampling_weights(samples: Samples) -> Floats:
    """How often the run's sampler draws each sample. The rest of the dataset may be held out for evaluation."""
    sampler, weights = samples.source.sampler, np.zeros(samples.source.size)
    if sampler is None or isinstance(sampler, torch_data.DistributedSampler):
        weights[:] = 1
    elif isinstance(sampler, torch_data.RandomSampler | torch_data.SequentialSampler):
        weights[: len(sampler.data_source)] = 1
    elif isinstance(sampler, torch_data.SubsetRandomSampler):
        weights[np.asarray(sampler.indices)] = 1
    elif isinstance(sampler, torch_data.WeightedRandomSampler):
        weights[: len(sampler.weights)] = sampler.weights[: len(weights)].cpu().numpy()
    else:  # iterating over it could move the run's order, so only the steps so far can tell
        samples.record_buffered()
        weights[:] = samples.encounters > 0
    return weights if weights[~samples.denied].any() else np.ones_like(weights)
