"""`wlab.connect()` and the client that it returns."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from wlab.client import results
from wlab.client.channel import Channel, Unimplemented
from wlab.client.results import Checkpoint, Event, Layer, Neuron, Page, Reply, Sample, SampleRecord, Status, Weights
from wlab.errors import Refused, UsageError
from wlab.protocol import wlab_v1_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from wlab.client.fallback import Fallback

Message = TypeVar("Message")
Ids = Iterable[int] | int | str  # a string is read as on the command line: "1,2,8-15"

_SERVICE = "/wlab.v1.Workbench/"
_STATUS_SECONDS = 30.0


class Safeguards(TypedDict, total=False):
    """Keyword arguments that every edit takes."""

    dry_run: bool  # say what would change, and change nothing
    layout_version: int | None  # refuse if neurons were added, removed or sorted since this version
    request_id: str  # the same id again gets the first reply, and changes nothing


class Paging(TypedDict, total=False):
    """Keyword arguments of `neurons` and `samples`."""

    where: str | None
    sort: str
    descending: bool
    offset: int
    limit: int  # 0 is all


def connect(
    server: str | None = None, *, token: str | None = None, tls_ca: str | os.PathLike[str] | None = None
) -> Client:
    """A client for the run at `server` (HOST:PORT; else WLAB_SERVER; else 127.0.0.1:50051).

    The token defaults to WLAB_TOKEN. Nothing is sent until the first call.

        with wlab.connect() as run:
            run.reinit(3, where="dead")
            print(run.step(100).values["train-loss"])
    """
    return Client(Channel(server, token, tls_ca))


class Client:
    """Reads and steers one run. Calls raise `Refused`, `UsageError` or `NoServer`, and may come from any thread.

    A `layer` is an id or a dotted module name. An edit with no `neurons`, `where` or `heads` covers the whole layer,
    and one whose selection is empty changes nothing.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    @property
    def address(self) -> str:
        return self._channel.address

    def status(self) -> Status:
        """Answers at once, even in the middle of a step."""
        return results.read(Status, self._call("GetStatus", pb.StatusRequest(), pb.Status, _STATUS_SECONDS))

    def layers(self) -> list[Layer]:
        return [results.read(Layer, layer) for layer in self._call("GetLayers", pb.LayersRequest(), pb.Layers).layers]

    def neurons(self, layer: int | str, **paging: Unpack[Paging]) -> Page[Neuron]:
        request = _build(pb.NeuronsRequest, layer=str(layer), query=_query(paging, neurons=True))
        return results.read_table(Neuron, self._call("GetNeurons", request, pb.Table))

    def weights(self, layer: int | str, neurons: Ids | None = None, *, gradients: bool = False) -> Weights:
        """A flattened row for each neuron; with `gradients`, the last step's gradients in their place."""
        request = _build(pb.WeightsRequest, layer=str(layer), neurons=_ids(neurons), gradients=gradients)
        reply = self._call("GetWeights", request, pb.Weights)
        values, width = list(reply.values), len(reply.values) // max(1, len(reply.neurons))
        return results.read(
            Weights, reply, weights=[values[i * width : (i + 1) * width] for i in range(len(reply.neurons))]
        )

    def samples(self, origin: str = "train", **paging: Unpack[Paging]) -> Page[SampleRecord]:
        request = _build(pb.SamplesRequest, origin=origin, query=_query(paging, neurons=False))
        return results.read_table(SampleRecord, self._call("GetSamples", request, pb.Table))

    def sample(self, id: int, origin: str = "train") -> Sample:
        reply = self._call("GetSample", _build(pb.SampleRequest, origin=origin, id=id), pb.Sample)
        return results.read(Sample, reply, record=results.read_table(SampleRecord, reply.record)[0])

    def checkpoints(self) -> list[Checkpoint]:
        reply = self._call("GetCheckpoints", pb.CheckpointsRequest(), pb.Checkpoints)
        return [results.read(Checkpoint, checkpoint) for checkpoint in reply.checkpoints]

    def events(self, *, last: int = 0, after: int = 0, follow: bool = False) -> Iterator[Event]:
        """The event log: its `last` entries (0 is all) with an id above `after`, and with `follow` those to come."""
        request = _build(pb.EventsRequest, last=last, after=after, follow=follow)
        for batch in self._stream("StreamEvents", request, pb.EventBatch):
            yield from (results.read(Event, event) for event in batch.events)

    def metrics(self) -> dict[str, dict[int, float]]:
        """Each metric's curve so far, from step to value, along the current branch."""
        curves: dict[str, dict[int, float]] = {}
        for batch in self._stream("StreamMetrics", pb.MetricsRequest(), pb.MetricBatch):
            if batch.reset:
                curves.clear()
            for series in batch.series:
                curves.setdefault(series.name, {}).update(zip(series.steps, series.values))
        return curves

    def export(self, path: str | os.PathLike[str]) -> results.Export:
        """Write the model to a `.pt2` or `.safetensors` file on this machine, in place of any that is there."""
        from pathlib import Path

        from wlab.client import saving

        target = Path(path).expanduser()
        request = pb.ExportRequest(format=saving.format_of(target))
        return saving.write(target, self._stream("Export", request, pb.ExportChunk))

    def pause(self) -> Reply:
        return self._control("PAUSE")

    def resume(self, *, skip: bool = False) -> Reply:
        """After a fault this tries the same batch again, or with `skip` drops it."""
        return self._control("SKIP" if skip else "RESUME")

    def step(self, steps: int = 1) -> Reply:
        """Returns when the steps are done, and leaves the run paused. `values` has the latest metrics."""
        return self._control("STEP", steps)

    def evaluate(self) -> Reply:
        """A pass over the evaluation data. `values` has its metrics."""
        return self._control("EVALUATE")

    def checkpoint(self) -> Reply:
        """Save a checkpoint that is kept for good. `checkpoint` is its id."""
        return self._control("CHECKPOINT")

    def stop(self) -> Reply:
        """Save, and end the server."""
        return self._control("STOP")

    def set(
        self,
        *,
        lr: float | None = None,
        lr_scale: float | None = None,
        batch_size: int | None = None,
        eval_every: int | None = None,
        checkpoint_every: int | None = None,
        steps_left: int | None = None,
        name: str | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Change settings, all or none. `steps_left=-1` lifts the step limit."""
        settings = {"lr": lr, "lr_scale": lr_scale, "batch_size": batch_size, "name": name, "steps_left": steps_left}
        settings |= {"eval_every": eval_every, "checkpoint_every": checkpoint_every}
        return self._edit(safeguards, settings=_build(pb.SettingsEdit, **settings))

    def restore(self, checkpoint: int, *, exact: bool = False, **safeguards: Unpack[Safeguards]) -> Reply:
        """Save the head, and go back to a checkpoint on a new branch. `exact` also takes its denials and limit."""
        return self._edit(safeguards, restore=_build(pb.Restore, checkpoint=checkpoint, exact=exact))

    def deny(self, ids: Ids | None = None, *, where: str | None = None, **safeguards: Unpack[Safeguards]) -> Reply:
        """Stop training on these samples."""
        return self._edit_samples(True, ids, where, safeguards)

    def allow(self, ids: Ids | None = None, *, where: str | None = None, **safeguards: Unpack[Safeguards]) -> Reply:
        return self._edit_samples(False, ids, where, safeguards)

    def freeze(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        bias: bool = False,
        weights: bool = False,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Hold neurons bit-identical: all of each, or only its `bias`, its `weights`, or those from `incoming`."""
        if bias and (weights or incoming is not None):
            raise UsageError("Freeze the bias, or weights, or with neither option the whole neuron.")
        operation = "FREEZE_BIAS" if bias else "FREEZE_INCOMING" if weights or incoming is not None else "FREEZE"
        return self._operate(operation, layer, neurons, where, safeguards, heads, incoming=incoming)

    def unfreeze(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        return self._operate("UNFREEZE", layer, neurons, where, safeguards, heads, incoming=incoming)

    def lr(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        factor: float,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Scale these neurons' updates. 1 is normal."""
        return self._operate("RATE", layer, neurons, where, safeguards, heads, incoming=incoming, factor=factor)

    def zero(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        return self._operate("ZERO", layer, neurons, where, safeguards, heads, incoming=incoming)

    def reinit(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        return self._operate("REINIT", layer, neurons, where, safeguards, heads)

    def override(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        weights: Any = None,
        biases: Any = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Write a row of `weights`, or one of `biases`, for each neuron in the order given. Nesting is flattened."""
        if (weights is None) == (biases is None):
            raise UsageError("Give either weights or biases.")
        operation, values = ("OVERRIDE_BIASES", biases) if weights is None else ("OVERRIDE_WEIGHTS", weights)
        return self._operate(operation, layer, neurons, None, safeguards, values=_flattened(values))

    def prune(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Remove neurons, and all that is coupled to them."""
        return self._operate("PRUNE", layer, neurons, where, safeguards, heads)

    def grow(self, layer: int | str, count: int, **safeguards: Unpack[Safeguards]) -> Reply:
        """Append neurons. The model's outputs stay the same."""
        return self._operate("GROW", layer, None, None, safeguards, count=count)

    def sort(self, layer: int | str, by: str, **safeguards: Unpack[Safeguards]) -> Reply:
        """Reorder a layer by a falling column of `neurons`. The model's outputs stay the same."""
        return self._operate("SORT", layer, None, None, safeguards, statistic=by)

    def _operate(
        self,
        operation: str,
        layer: int | str,
        neurons: Ids | None,
        where: str | None,
        safeguards: Safeguards,
        heads: Ids | None = None,
        **more: Any,
    ) -> Reply:
        if neurons is not None and where is not None:
            raise UsageError("Choose neurons by id or by a condition, not both.")
        if heads is not None and (neurons is not None or where is not None):
            raise UsageError("Choose heads or neurons, not both.")
        where, more["heads"] = _checked(where, neurons=True), _ids(heads)
        edit = _build(pb.WeightEdit, operation=operation, layer=str(layer), neurons=_ids(neurons), where=where, **more)
        return self._edit(safeguards, weights=edit)

    def _edit_samples(self, deny: bool, ids: Ids | None, where: str | None, safeguards: Safeguards) -> Reply:
        if (ids is None) == (where is None):
            raise UsageError("Choose samples by id or by a condition: one of the two.")
        edit = _build(pb.SampleEdit, deny=deny, samples=_ids(ids), where=_checked(where, neurons=False))
        return self._edit(safeguards, samples=edit)

    def _edit(self, safeguards: Safeguards, **edit: Any) -> Reply:
        if unknown := safeguards.keys() - Safeguards.__annotations__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return results.read(Reply, self._call("Edit", _build(pb.EditRequest, **safeguards, **edit), pb.Reply))

    def _control(self, action: str, steps: int = 0) -> Reply:
        return results.read(
            Reply, self._call("Control", _build(pb.ControlRequest, action=action, steps=steps), pb.Reply)
        )

    def _call(self, method: str, request: Any, answer: type[Message], timeout: float | None = None) -> Message:
        reply: Any
        try:
            reply = self._channel.call(_SERVICE + method, request, answer, timeout)
        except Unimplemented:
            reply = self._older().call(method, request)
        if reply.refusal:
            raise Refused(reply.refusal)
        return reply  # type: ignore[no-any-return]

    def _stream(self, method: str, request: Any, answer: type[Message]) -> Iterator[Message]:
        try:
            yield from self._channel.stream(_SERVICE + method, request, answer)
        except Unimplemented:
            yield from self._older().call(method, request)

    def _older(self) -> Fallback:
        from wlab.client.fallback import Fallback

        return Fallback(self._channel)


def _build(kind: type[Message], **fields: Any) -> Message:
    try:
        return kind(**fields)
    except (ValueError, TypeError) as error:
        raise UsageError(f"That does not fit the request: {error}") from None


def _ids(ids: Ids | None) -> pb.Ids | None:
    if isinstance(ids, str):
        from wlab.client.selection import parse_ids

        ids = parse_ids(ids)
    if ids is None:
        return None
    listed = _flattened(ids)
    if any(isinstance(i, bool) or not hasattr(i, "__index__") for i in listed):
        raise UsageError("Ids must be whole numbers. For a mask, give the positions at which it is true.")
    return _build(pb.Ids, ids=list(map(operator.index, listed)))


def _flattened(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    return [x for item in values for x in ([item] if isinstance(item, int | float) else _flattened(item))]


def _checked(condition: str | None, *, neurons: bool) -> str | None:
    """A condition that cannot be read is bad usage, and needs no server to say so."""
    if condition is not None:
        from wlab import where

        where.parse(condition, where.NEURON_FIELDS if neurons else where.SAMPLE_FIELDS)
    return condition


def _query(paging: Paging, *, neurons: bool) -> pb.Query:
    from wlab import where
    from wlab.text import suggest

    fields = where.NEURON_FIELDS if neurons else where.SAMPLE_FIELDS
    sort = (paging.get("sort") or "id").strip().lower().replace("-", "_")
    if sort not in fields:
        raise UsageError(f"There is no column {sort!r} to sort by. {suggest(sort, fields)}")
    return _build(pb.Query, **{**paging, "sort": sort, "where": _checked(paging.get("where"), neurons=neurons)})
