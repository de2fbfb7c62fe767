"""How the client builds a request, sends it, and falls back to an older server."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from wlab.client import replies
from wlab.client.channel import Channel, Unimplemented
from wlab.client.id_lists import Ids, id_list
from wlab.client.results import Reply
from wlab.errors import Refused, UsageError
from wlab.protocol import wlab_v1_pb2 as pb

if TYPE_CHECKING:
    from wlab.client.fallback.service import Fallback

Message = TypeVar("Message")

_SERVICE = "/wlab.v1.Workbench/"


class Typed(str):
    """A condition that a person has typed, in which digits are refused if they also name another class."""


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


class Calls:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _edit(self, safeguards: Safeguards, **edit: Any) -> Reply:
        if unknown := safeguards.keys() - Safeguards.__annotations__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return self._send(build(pb.EditRequest, **safeguards, **edit))

    def _send(self, request: pb.EditRequest) -> Reply:
        return replies.read(Reply, self._call("Edit", request, pb.Reply))

    def _control(self, action: str, steps: int = 0, **options: Any) -> Reply:
        request = build(pb.ControlRequest, action=action, steps=steps, **options)
        return replies.read(Reply, self._call("Control", request, pb.Reply))

    def _call(self, method: str, request: Any, answer: type[Message], timeout: float | None = None) -> Message:
        reply: Any
        try:
            reply = self._channel.call(_SERVICE + method, request, answer, timeout)
        except Unimplemented:
            reply = self._fallback().call(method, request)
        if reply.refusal:
            raise Refused(reply.refusal, code=reply.code)
        return reply  # type: ignore[no-any-return]

    def _stream(self, method: str, request: Any, answer: type[Message]) -> Generator[Message, None, None]:
        try:
            yield from self._channel.stream(_SERVICE + method, request, answer)
        except Unimplemented:
            yield from self._fallback().call(method, request)

    def _sample_ids(self, ids: Ids | None) -> pb.Ids | None:
        def missing(i: int, size: int) -> Refused:
            return Refused(f"There is no train sample {i}: the ids are 0 to {size - 1}.", code="no_such_sample")

        request = pb.SamplesRequest(origin="train", query=pb.Query(sort="id", limit=1))
        return id_list(ids, lambda: self._call("GetSamples", request, pb.Table).total, missing)

    def _neuron_ids(self, layer: int | str, ids: Ids | None, *, heads: bool = False) -> pb.Ids | None:
        def missing(i: int, size: int) -> Refused:
            if heads:
                return Refused(f"Layer {layer} has no head {i}. See `wlab layers`.", code="no_such_head")
            return Refused(
                f"There is no neuron {i} in layer {layer}: the ids are 0 to {size - 1}.", code="no_such_neuron"
            )

        def size() -> int:  # a layer has no more heads than neurons
            request = build(pb.NeuronsRequest, layer=str(layer), query=pb.Query(sort="id", limit=1))
            try:
                return self._call("GetNeurons", request, pb.Table).total
            except Refused as error:
                if error.code != "no_such_layer":
                    raise
            found = self._call("GetLayers", build(pb.LayersRequest, only=str(layer)), pb.Layers).layers
            return min((each.neurons for each in found), default=0)  # of a block or a pattern

        return id_list(ids, size, missing)

    def _fallback(self) -> Fallback:
        from wlab.client.fallback.service import Fallback

        return Fallback(self._channel)


def build(kind: type[Message], **fields: Any) -> Message:
    try:
        return kind(**fields)
    except (ValueError, TypeError) as error:
        raise UsageError(f"An argument has the wrong type or is out of range: {error}", code="invalid_value") from None


def flattened(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    flat = []
    for item in values:
        if isinstance(item, int | float):
            flat.append(item)
        else:
            flat += flattened(item)
    return flat


def checked(condition: str | None, *, neurons: bool) -> str | None:
    """Return the condition, after raising UsageError here if it is malformed."""
    if condition is not None:
        from wlab import where

        where.parse(condition, where.NEURON_FIELDS if neurons else where.SAMPLE_CONDITION_FIELDS)
    return condition


def query_of(paging: Paging, *, neurons: bool) -> pb.Query:
    from wlab import where
    from wlab.text import suggest

    fields = where.NEURON_FIELDS if neurons else where.SAMPLE_FIELDS
    sort = (paging.get("sort") or "id").strip().lower().replace("-", "_")
    if sort not in fields:
        raise UsageError(f"There is no column {sort!r} to sort by. {suggest(sort, fields)}", code="no_such_column")
    condition = checked(paging.get("where"), neurons=neurons)
    return build(pb.Query, **{**paging, "sort": sort, "where": condition}, typed=isinstance(condition, Typed))
