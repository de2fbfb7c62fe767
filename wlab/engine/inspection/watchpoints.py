"""Watchpoints: their conditions, how a tensor is tested against them, and how they are stored."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wlab.engine.inspection.module_graph import ROOT, Modules
from wlab.errors import Refused
from wlab.storage.database import WriteFailed
from wlab.storage.writer import Database
from wlab.text import plural, ranges_to_end, suggest

TARGETS = ("activations", "weights", "gradients")
MAX_WATCHPOINTS = 256
KEPT_HITS = 200

# The conditions that take no threshold, and how a hit is worded.
_WITHOUT_THRESHOLD = {
    "nan": "has a NaN",
    "inf": "has an infinity",
    "nonfinite": "is not finite",
    "zero": "is all zero",
    "unchanged": "is unchanged since the previous step",
}
# The conditions that compare with a threshold. Each function reduces [rows, values] to [rows].
_MEASURES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "max": ("maximum", lambda rows: rows.amax(1)),
    "min": ("minimum", lambda rows: rows.amin(1)),
    "mean": ("mean magnitude", lambda rows: rows.abs().mean(1)),
    "absmax": ("largest magnitude", lambda rows: rows.abs().amax(1)),
}
# Those, and two that only a connected debugger can ask for.
_ALL_MEASURES = _MEASURES | {
    "signed-mean": ("mean", lambda rows: rows.mean(1)),
    "spread": ("spread", lambda rows: rows.amax(1) - rows.amin(1)),
}
_NON_FINITE_TESTS: dict[str, Callable[[Tensor], Tensor]] = {
    "nan": torch.isnan,
    "inf": torch.isinf,
    "nonfinite": lambda values: ~values.isfinite(),
}
_ALIASES = {
    "all-zero": "zero",
    "non-finite": "nonfinite",
    "abs-max": "absmax",
    "max-abs": "absmax",
    "mean-abs": "mean",
    "abs-mean": "mean",
}


def parse_condition(text: str) -> str:
    """Check a condition as the user typed it, and return its canonical spelling."""
    match = re.fullmatch(r"([a-z_-]+?)\s*(?:([<>])\s*(\S+))?", text.strip().lower()[:200])
    word = match[1].replace("_", "-") if match else text.strip()[:40]
    word = _ALIASES.get(word, word)
    if not match or word not in _WITHOUT_THRESHOLD | _MEASURES:
        raise Refused(
            f"There is no condition {word!r}. {suggest(word, [*_WITHOUT_THRESHOLD, *(f'{m} > X' for m in _MEASURES)])}",
            code="invalid_condition",
        )
    if word in _WITHOUT_THRESHOLD and not match[2]:
        return word
    try:
        threshold = float(match[3] or "nan")
    except ValueError:
        threshold = math.nan
    if word in _WITHOUT_THRESHOLD or not math.isfinite(threshold):
        if word in _WITHOUT_THRESHOLD:
            advice = f"It takes no threshold, so write just: {word}"
        else:
            advice = f'Compare it with a finite number, in quotes: "{word} > 100"'
        raise Refused(f"{text.strip()[:40]!r} is not a valid condition. {advice}.", code="invalid_condition")
    return f"{word} {match[2]} {threshold!r}".removesuffix(".0")


class Values:
    """A tensor under test, with its value a step earlier. It caches what several watchpoints need."""

    def __init__(self, tensor: Tensor, before: Tensor | None) -> None:
        tensor = tensor.detach()
        self.tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
        self.before = before
        self._may_be_non_finite: bool | None = None

    @property
    def may_be_non_finite(self) -> bool:
        """If False, every element is finite. A sum costs far less than testing each element."""
        if self._may_be_non_finite is None:
            self._may_be_non_finite = self.tensor.is_floating_point() and not math.isfinite(self.tensor.sum().item())
        return self._may_be_non_finite


@dataclass(frozen=True)
class Watchpoint:
    id: int
    condition: str
    target: str
    module: str = ROOT  # it covers this module and its submodules
    only: tuple[str, ...] | None = None  # if given, it covers just these modules or parameters instead
    listener: int | None = None  # the id that a connected debugger gave it. It then ends with the connection

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "condition": self.condition,
            "target": self.target,
            "module": self.module,
            "only": self.only,
            "listener": self.listener,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Watchpoint":
        return cls(
            stored["id"], stored["condition"], stored["target"], stored["module"], stored["only"], stored["listener"]
        )

    @property
    def tests_finiteness(self) -> bool:
        return self.condition in _NON_FINITE_TESTS

    @property
    def holds_for_any_part(self) -> bool:
        """Whether a tensor meets the condition if a part of it does."""
        return self.tests_finiteness or self.condition.startswith(("max >", "min <", "absmax >"))

    def covers(self, name: str) -> bool:
        if self.only is not None:
            return name in self.only
        return self.module in (ROOT, name) or name.startswith(f"{self.module}.")

    def __str__(self) -> str:
        if self.only:
            where = "chosen by the debugger"
        elif self.module == ROOT:
            where = "of every module"
        else:
            where = f"of {self.module}"
        return f"watchpoint {self.id} ({self.condition}, on the {self.target} {where})"

    def test(self, values: Values) -> str | None:
        """If the condition holds, returns the finding in words, such as "has a NaN"."""
        word, tensor = self.condition.split()[0], values.tensor
        if word in _NON_FINITE_TESTS:
            return (
                _WITHOUT_THRESHOLD[word] if values.may_be_non_finite and _NON_FINITE_TESTS[word](tensor).any() else None
            )
        if not tensor.numel():
            return None
        if word == "zero":
            return None if tensor.any() else _WITHOUT_THRESHOLD[word]
        if word == "unchanged":
            before = None if values.before is None else Values(values.before, None).tensor
            return _WITHOUT_THRESHOLD[word] if before is not None and torch.equal(before, tensor) else None
        if self.listener is not None and values.may_be_non_finite and not tensor.isfinite().all():
            return None  # the debugger's protocol leaves such a tensor to the conditions nan and inf
        return self.finding(self._reduce(tensor.reshape(1, -1)).item())

    def measure(self, values: Values) -> Tensor | None:
        """The first half of `test`, with no device sync: one number, on the tensor's device, for `finding`."""
        word, tensor = self.condition.split()[0], values.tensor
        if not tensor.numel():
            return None
        if word in _NON_FINITE_TESTS:
            return _NON_FINITE_TESTS[word](tensor).any() if tensor.is_floating_point() else None
        if word == "zero":
            return tensor.any().logical_not()
        if word == "unchanged":
            before = None if values.before is None else Values(values.before, None).tensor
            if before is None or (before.shape, before.device) != (tensor.shape, tensor.device):
                return None
            return (before == tensor).all()
        return self._reduce(tensor.reshape(1, -1))[0]

    def join(self, measures: list[float], sizes: list[int]) -> float:
        """The measure of a whole tensor, from those of its parts and their numbers of values."""
        word = self.condition.split()[0]
        if any(map(math.isnan, measures)):
            return math.nan
        if word == "mean":
            return sum(measure * size for measure, size in zip(measures, sizes)) / sum(sizes)
        return min(measures) if word in ("min", "zero", "unchanged") else max(measures)

    def finding(self, measure: float) -> str | None:
        word, *comparison = self.condition.split()
        if not comparison:
            return _WITHOUT_THRESHOLD[word] if measure else None
        passes = measure > float(comparison[1]) if comparison[0] == ">" else measure < float(comparison[1])
        return f"has a {_ALL_MEASURES[word][0]} of {measure:.6g}" if passes else None

    def rows(self, rows: Tensor) -> Tensor | None:
        """For each sample's row, whether it meets the condition. None if one sample alone cannot cause a hit."""
        word = self.condition.split()[0]
        if word in _NON_FINITE_TESTS:
            return _NON_FINITE_TESTS[word](rows).any(1)
        if self.condition.startswith(("max >", "min <", "absmax >", "mean >")):
            return self._passes(self._reduce(rows).cpu().double())  # MPS has no float64
        return None

    def _reduce(self, rows: Tensor) -> Tensor:
        rows = rows.abs() if rows.is_complex() else rows
        _, reduce = _ALL_MEASURES[self.condition.split()[0]]
        return reduce(rows if rows.dtype == torch.float64 else rows.float())

    def _passes(self, measure: Tensor) -> Tensor:
        _, sign, threshold = self.condition.split()
        return measure > float(threshold) if sign == ">" else measure < float(threshold)


@dataclass(frozen=True)
class Hit:
    watchpoint: int
    condition: str
    target: str
    step: int
    module: str
    tensor: str  # a module's or a parameter's name
    slot: int
    samples: list[int]
    message: str
    time: float = field(default_factory=time.time)
    rank: int | None = None  # None in one process, and for a condition on all the shards of a tensor

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "watchpoint": self.watchpoint,
            "condition": self.condition,
            "target": self.target,
            "step": self.step,
            "module": self.module,
            "tensor": self.tensor,
            "slot": self.slot,
            "samples": self.samples,
            "message": self.message,
            "time": self.time,
        }
        return stored if self.rank is None else stored | {"rank": self.rank}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Hit":
        return cls(
            stored["watchpoint"],
            stored["condition"],
            stored["target"],
            stored["step"],
            stored["module"],
            stored["tensor"],
            stored["slot"],
            stored["samples"],
            stored["message"],
            stored["time"],
            stored.get("rank"),
        )


class Finding(NamedTuple):
    """A tensor has met a watchpoint's condition."""

    point: Watchpoint
    tensor: str  # a module's or a parameter's name
    slot: int
    words: str  # such as "has a NaN"
    samples: list[int]
    position: int  # among the step's tests
    rank: int | None = None
    other_ranks: tuple[int, ...] = ()  # on which the watchpoint has hit too

    def as_hit(self, step: int, modules: Modules) -> Hit:
        point, name, samples = self.point, self.tensor, self.samples
        owner = modules.named(name) if point.target == "activations" else modules.owner(name)
        subject = {
            "activations": f"the output of {modules.title(owner)}",
            "weights": f"{name}, in {modules.title(owner)},",
            "gradients": f"the gradient of {name}, in {modules.title(owner)},",
        }[point.target]
        where = "" if self.rank is None else f" on rank {self.rank}"
        message = f"Watchpoint {point.id} ({point.condition}) hit at step {step:,}{where}: {subject} {self.words}."
        if others := list(self.other_ranks):
            message += f" It also hit on {plural(len(others), 'rank')} {ranges_to_end(others)}"
        if samples:
            message += f" It comes from {plural(len(samples), 'sample')} {ranges_to_end(samples)}"
        elif point.tests_finiteness and point.target == "gradients":
            message += " If you resume, wlab traces it to the op and the samples that caused it."
        return Hit(
            watchpoint=point.id,
            condition=point.condition,
            target=point.target,
            step=step,
            module=modules.names[owner],
            tensor=name,
            slot=self.slot,
            samples=samples,
            message=message,
            rank=self.rank,
        )


class Watchpoints:
    """A run's watchpoints and latest hits. The lists are only ever replaced, so any thread may read them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        saved = database.meta().get("watchpoints", {})
        self.all = [Watchpoint.from_dict(fields) for fields in saved.get("list", [])]
        self.hits = [Hit.from_dict(fields) for fields in saved.get("hits", [])]
        self._last: int = saved.get("last", 0)

    def persistent(self) -> list[dict[str, Any]]:
        return [watchpoint.to_dict() for watchpoint in self.all if watchpoint.listener is None]

    def add(self, watchpoint: Watchpoint) -> Watchpoint:
        """Add a watchpoint under an id that was never used before, and return it."""
        if len(self.all) >= MAX_WATCHPOINTS:
            raise Refused(
                f"There are {MAX_WATCHPOINTS} watchpoints already. Remove some, or watch a parent module.",
                code="limit_exceeded",
            )
        self._last += 1
        added = replace(watchpoint, id=self._last)
        self.replace([*self.all, added])
        return added

    def replace(self, watchpoints: list[Watchpoint]) -> None:
        old, self.all = self.all, watchpoints
        try:
            self._database.set_meta(self._stored())
        except WriteFailed:
            self.all = old
            raise

    def record_hits(self, hits: list[Hit]) -> None:
        """The hits are written with the next events, so that training does not wait for the database."""
        self.hits = (self.hits + hits)[-KEPT_HITS:]
        self._database.set_meta_soon(self._stored())

    def _stored(self) -> dict[str, Any]:
        hits = [hit.to_dict() for hit in self.hits]
        return {"watchpoints": {"list": self.persistent(), "hits": hits, "last": self._last}}
