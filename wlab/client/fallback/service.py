"""Answers each method of `wlab.v1`. It steers and follows the run itself, and inherits the reads and the edits."""

import time
from collections.abc import Iterator
from itertools import count as numbers
from typing import Any

from wlab.client.fallback.calls import ONLY, unsupported
from wlab.client.fallback.edits import Edits
from wlab.client.fallback.reads import Reads
from wlab.errors import Refused
from wlab.protocol import experiment_service_pb2 as old
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.text import count

_STALL_SECONDS = 120
_LACKING = {
    "Clean": "clean its run folder",
    "Export": "export the model",
    "GetHistory": "show the history",
    "GetSuspects": "find wrong labels. Try `wlab samples --sort loss`",
    "GetLayerHistory": "show the layers' statistics",
    "GetTexts": "show texts",
    "GetDuplicates": "find duplicates",
    "GetFixes": "list its fixes",
    "GetFindings": "examine the run",
    "Try": "try an edit",
    **dict.fromkeys(("Watch", "GetWatchpoints"), "watch tensors"),
    **dict.fromkeys(("ChangeRules", "GetRules"), "follow rules"),
    "GetRecipe": "show the optimizer or the recipe",
    "GetGraph": "show the graph",
    "GetTensor": "show tensors. Try `wlab weights`",
}

_LACKING_ACTIONS = {
    "skip": "skip a batch",
    "skip_batches": "skip batches",
    "node": "stop at a node",
    "checkpoint": "save a checkpoint on request",
}


class Fallback(Reads, Edits):
    def call(self, method: str, request: Any) -> Any:
        if method in _LACKING:
            raise unsupported(_LACKING[method])
        try:
            return getattr(self, method)(request)
        except ValueError as error:  # protobuf's, for a number out of range
            raise Refused(f"{ONLY}, whose numbers have 32 bits: {error}", code="limit_exceeded") from None

    def Control(self, request: pb.ControlRequest) -> pb.Reply:
        if request.origin == "train":
            raise unsupported("score the training samples")
        action = pb.ControlRequest.Action.Name(request.action).lower()
        if action in ("pause", "resume"):
            self._change(is_training=action == "resume")
            return self._reply(f"{action.capitalize()}d.")
        if action != "step":
            raise unsupported(_LACKING_ACTIONS.get(action, f"{action} on request"))
        if request.steps < 1:
            raise Refused(f"Cannot take {request.steps} steps. Give 1 or more.", code="invalid_value")
        self._change(is_training=False)
        limit = self._settings().get("steps_left", -1)
        left = request.steps
        last_progress = time.monotonic()
        try:
            self._change(training_steps_to_do=left, is_training=True)
            while left > 0:
                time.sleep(0.05)
                if (now := self._settings()["steps_left"]) != left:
                    left = now
                    last_progress = time.monotonic()
                elif time.monotonic() - last_progress > _STALL_SECONDS:
                    raise Refused(
                        f"The run took no step for {_STALL_SECONDS} seconds, with {left:,} to go. It is paused.",
                        code="interrupted",
                    )
        finally:
            self._change(is_training=False)
            self._change(training_steps_to_do=limit if limit < 0 else max(0, limit - request.steps + left))
        return self._reply(f"Took {count(request.steps, 'step')}, and paused.")

    def _statuses(self, follow: bool) -> Iterator[old.TrainingStatusEx]:
        if not follow:
            raise unsupported("report past events. Use --follow for new ones")
        return self._channel.stream("/ExperimentService/StreamStatus", old.Empty(), old.TrainingStatusEx)

    def StreamEvents(self, request: pb.EventsRequest) -> Iterator[pb.EventBatch]:
        ids = numbers(request.after + 1)
        for status in self._statuses(request.follow):
            metric = status.metrics_status
            note = status.annotat_status
            at = f"at {count(status.model_age, 'sample')}"
            if "checkpoint_id" in note.metadata:
                number = int(note.metadata["checkpoint_id"])
                event = pb.Event(kind="checkpoint", message=f"Saved checkpoint {number} {at}.", checkpoint=number)
            elif metric.name.startswith("eval"):
                event = pb.Event(kind="eval", message=f"{metric.name} {metric.value:.4g} {at}")
            else:
                continue
            event.id = next(ids)
            event.time = time.time()
            yield pb.EventBatch(events=[event])

    def StreamMetrics(self, request: pb.MetricsRequest) -> Iterator[pb.MetricBatch]:
        """The protocol counts samples and not steps, so these curves do too."""
        for status in self._statuses(request.follow):
            if status.HasField("metrics_status"):
                metric = status.metrics_status
                yield pb.MetricBatch(
                    series=[pb.Series(name=metric.name, steps=[status.model_age], values=[metric.value])]
                )
