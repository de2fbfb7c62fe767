"""The training batches of a user's own loop: which one a step used, and that no denied sample is in it."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from wlab.engine.api import State
from wlab.integrations.loop_task import Call
from wlab.integrations.sample_ids import FetchedBatch, SamplerProxy, TrackedLoader, alike, ids_of
from wlab.surgery.layers import Mask
from wlab.surgery.rng import derive_seed, fork_rng
from wlab.surgery.tracing.tracer import tensors_in


def fetch_batch(
    sampler_proxy: SamplerProxy, fetch: Callable[[], Any], batch_filter: "BatchFilter | None" = None
) -> Any:
    """The next batch of any loader. `supply` is given for that of the training data."""
    tracked = sampler_proxy.tracked
    if sampler_proxy.fresh:
        tracked.held.clear()
        tracked.sampler_proxy, sampler_proxy.fresh = weakref.ref(sampler_proxy), False
    while True:
        try:
            data = fetch()
        except StopIteration:
            tracked.sampler_proxy = lambda: None
            raise
        except Exception:  # the user's dataset. Their loop may catch this and go on
            sampler_proxy.drawn.popleft() if sampler_proxy.drawn else None
            raise
        ids = ids_of(sampler_proxy.drawn.popleft()) if sampler_proxy.drawn else None
        tracked.has_ids &= ids is not None or batch_filter is not None
        if batch_filter and ids is not None:
            ids, data = batch_filter.screened(sampler_proxy, ids, data)
            if ids is None:
                continue
        tracked.held.append(FetchedBatch(ids, data, sampler_proxy.token))
        tracked.last = data
        return data


class BatchFilter:
    def __init__(self, state: State, tracked: TrackedLoader | None, *, keeps_count: bool) -> None:
        self._state, self._keeps_count = state, keeps_count
        self._latest: FetchedBatch | None = None
        self._mask: tuple[Mask | None, Mask | None] = (None, None)
        self.tracked: TrackedLoader | None = None
        if tracked:
            self.adopt(tracked)

    def adopt(self, tracked: TrackedLoader) -> None:
        self.release()
        self.tracked, tracked.denied = tracked, self.denied
        tracked.keeps_count = self._keeps_count

    def release(self) -> None:
        if self.tracked:
            self.tracked.denied = lambda: None

    def denied(self) -> Mask | None:
        """None while no sample is."""
        if self._mask[0] is not (denied := self._state.train.denied):
            self._mask = denied, denied if denied.any() else None
        return self._mask[1]

    @property
    def last(self) -> Any:
        return self.tracked and self.tracked.last

    @property
    def will_fetch(self) -> bool:
        """Whether the loop will fetch its next batch after the update, and not before."""
        return self.tracked is not None and self._latest is not None and not self.tracked.held

    def screened(self, sampler_proxy: SamplerProxy, ids: Any, data: Any) -> tuple[Any, Any]:
        """A batch as the loop gets it. One that was loaded ahead of a denial is skipped, or else loaded again."""
        train = self._state.train
        if (denied := self.denied()) is not None and denied[ids].any():
            if not self._keeps_count:
                return None, None
            ids = ids_of(sampler_proxy.allowed(ids.tolist(), denied))
            with fork_rng():
                data = train.source.load(ids, derive_seed("again", self._state.step))
        return ids, train.relabelled(ids, data) if train.relabels else data

    def rewrite_held(self) -> None:
        """For the batches that the loop had been given before a denial."""
        if self.tracked and (denied := self.denied()) is not None and self._state.train.in_order:
            for fetched in self.tracked.held:
                fetched.rewrite(denied)

    def peek(self, call: Call) -> FetchedBatch | None:
        return self.tracked.match(tensors_in((call.args, call.kwargs))) if self.tracked else None

    def claim(self, call: Call, target: Tensor | None) -> tuple[FetchedBatch | None, bool]:
        """The batch of a backward pass, and whether it is free of denied samples."""
        if (tracked := self.tracked) is None:
            return None, True
        if not tracked.held:  # a loop may make a new loader for each epoch
            others = (
                t
                for t in list(TrackedLoader.every.values())
                if t.dataset is tracked.dataset and t.held and t.sampler_proxy()
            )
            self.adopt(tracked := next(others, tracked))
        if len(tracked.held) == 1 and (denied := self.denied()) is None:
            self._latest = tracked.held.pop()
            return self._latest, True
        inputs, denied, suspects = tensors_in((call.args, call.kwargs)), self.denied(), list(tracked.held)
        used = inputs if target is None else [*inputs, target]
        if tracked.held:
            self._latest = tracked.claim(used)
        elif self._latest and not any(self._latest.among(used, by_value=by_value) for by_value in (False, True)):
            self._latest = None
        if (fetched := self._latest) and fetched.rewritten:  # the loop may have made copies before that
            own = target is None or any(alike(tensor, target) for tensor in fetched.tensors)
            if not (own and fetched.among([t for t in inputs if t.numel() > fetched.size] or inputs, by_value=True)):
                return fetched, False
        suspects = [fetched] if fetched else suspects
        return fetched, denied is None or not any(h.ids is not None and denied[h.ids].any() for h in suspects)
