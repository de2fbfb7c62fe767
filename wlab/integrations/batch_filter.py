"""The training batches of a user's own loop: which one a step used, and that no denied sample is in it."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from wlab.engine.training.state import State
from wlab.integrations.loop_task import Call
from wlab.integrations.sample_ids import Handed, Tagger, Tap, alike, ids_of
from wlab.surgery.layers import Mask
from wlab.surgery.rng import derive_seed, private_random
from wlab.surgery.tracing.tracer import tensors_in


def hand_out(tap: Tap, fetch: Callable[[], Any], supply: "Supply | None" = None) -> Any:
    """The next batch of any loader. `supply` is given for that of the training data."""
    tagger = tap.tagger
    if tap.fresh:
        tagger.held.clear()
        tagger.tap, tap.fresh = weakref.ref(tap), False
    while True:
        try:
            data = fetch()
        except StopIteration:
            tagger.tap = lambda: None
            raise
        except Exception:  # the user's dataset. Their loop may catch this and go on
            tap.drawn.popleft() if tap.drawn else None
            raise
        ids = ids_of(tap.drawn.popleft()) if tap.drawn else None
        tagger.has_ids &= ids is not None or supply is not None
        if supply and ids is not None:
            ids, data = supply.screened(tap, ids, data)
            if ids is None:
                continue
        tagger.held.append(Handed(ids, data, tap.token))
        tagger.last = data
        return data


class Supply:
    def __init__(self, state: State, tagger: Tagger | None, *, keeps_count: bool) -> None:
        self._state, self._keeps_count = state, keeps_count
        self._latest: Handed | None = None
        self._mask: tuple[Mask | None, Mask | None] = (None, None)
        self.tagger: Tagger | None = None
        if tagger:
            self.adopt(tagger)

    def adopt(self, tagger: Tagger) -> None:
        self.release()
        self.tagger, tagger.denied = tagger, self.denied
        tagger.keeps_count = self._keeps_count

    def release(self) -> None:
        if self.tagger:
            self.tagger.denied = lambda: None

    def denied(self) -> Mask | None:
        """None while no sample is."""
        if self._mask[0] is not (denied := self._state.train.denied):
            self._mask = denied, denied if denied.any() else None
        return self._mask[1]

    @property
    def last(self) -> Any:
        return self.tagger and self.tagger.last

    @property
    def will_fetch(self) -> bool:
        """Whether the loop will fetch its next batch after the update, and not before."""
        return self.tagger is not None and self._latest is not None and not self.tagger.held

    def screened(self, tap: Tap, ids: Any, data: Any) -> tuple[Any, Any]:
        """A batch as the loop gets it. One that was loaded ahead of a denial is skipped, or else loaded again."""
        train = self._state.train
        if (denied := self.denied()) is not None and denied[ids].any():
            if not self._keeps_count:
                return None, None
            ids = ids_of(tap.allowed(ids.tolist(), denied))
            with private_random():
                data = train.source.load(ids, derive_seed("again", self._state.step))
        return ids, train.relabelled(ids, data) if train.relabels else data

    def rewrite_held(self) -> None:
        """For the batches that the loop had been given before a denial."""
        if self.tagger and (denied := self.denied()) is not None and self._state.train.in_order:
            for handed in self.tagger.held:
                handed.rewrite(denied)

    def peek(self, call: Call) -> Handed | None:
        return self.tagger.match(tensors_in((call.args, call.kwargs))) if self.tagger else None

    def claim(self, call: Call, target: Tensor | None) -> tuple[Handed | None, bool]:
        """The batch of a backward pass, and whether it is free of denied samples."""
        if (tagger := self.tagger) is None:
            return None, True
        if not tagger.held:  # a loop may make a new loader for each epoch
            others = (t for t in list(Tagger.every.values()) if t.dataset is tagger.dataset and t.held and t.tap())
            self.adopt(tagger := next(others, tagger))
        if len(tagger.held) == 1 and (denied := self.denied()) is None:
            self._latest = tagger.held.pop()
            return self._latest, True
        inputs, denied, suspects = tensors_in((call.args, call.kwargs)), self.denied(), list(tagger.held)
        used = inputs if target is None else [*inputs, target]
        if tagger.held:
            self._latest = tagger.claim(used)
        elif self._latest and not any(self._latest.among(used, by_value=by_value) for by_value in (False, True)):
            self._latest = None
        if (handed := self._latest) and handed.rewritten:  # the loop may have made copies before that
            own = target is None or any(alike(tensor, target) for tensor in handed.tensors)
            if not (own and handed.among([t for t in inputs if t.numel() > handed.size] or inputs, by_value=True)):
                return handed, False
        suspects = [handed] if handed else suspects
        return handed, denied is None or not any(h.ids is not None and denied[h.ids].any() for h in suspects)
