"""Translates between `wlab.v1` messages and the engine's commands and replies."""

from typing import Any

from wlab.engine.api import Reply, findings, requests
from wlab.errors import Refused, WlabError
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.text import code_of


def edit(request: pb.EditRequest) -> requests.Edit:
    """Ids stay in the message, since ten million of them take 400 MB as a list."""
    change: Any
    match request.WhichOneof("edit"):
        case "weights":
            change = _weight_edit(request.weights)
        case "shrink":
            change = _shrink(request.shrink)
        case "samples":
            condition = optional(request.samples, "where")
            change = requests.SampleEdit(
                request.samples.deny, request.samples.samples.ids, condition, request.samples.typed
            )
        case "settings":
            given = {field.name: value for field, value in request.settings.ListFields() if field.name != "tags"}
            change = requests.SettingsEdit(**given, tags=dict(request.settings.tags))
        case "optimizer":
            name, text, match = (optional(request.optimizer, field) for field in ("name", "text", "match"))
            change = requests.OptimizerEdit(name, text, dict(request.optimizer.settings), match)
        case "recipe":
            change = requests.RecipeEdit(request.recipe.text)
        case "restore":
            change = _restore(request.restore)
        case "relabel":
            change = requests.Relabel(request.relabel.sample, request.relabel.label, request.relabel.typed)
        case "fixes":
            change = requests.Fixes(list(map(fix, request.fixes.fixes)))
        case "undo":
            change = requests.Undo(request.undo.confirmed, optional(request.undo, "entry"))
        case _:
            raise Refused("The request holds no edit that this server knows.", code="invalid_request")
    return requests.Edit(change, request.request_id, optional(request, "layout_version"), request.dry_run)


def fix(given: pb.Fix) -> requests.Fix:
    return requests.Fix(
        given.source, given.deny, *(optional(given, name) for name in ("label", "original_label", "id"))
    )


def text(words: str) -> str:
    """Escape invalid Unicode, which a file name may contain and protobuf rejects."""
    return words.encode(errors="backslashreplace").decode()


def refusal(error: WlabError) -> dict[str, Any]:
    """The fields of a reply that refuses."""
    return {"refusal": text(str(error)), "code": error.code}


def optional(message: Any, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def member(enum: Any, number: int, what: str) -> Any:
    if not number or number not in enum.values():
        raise Refused(f"The request has no {what} that this server knows (it says {number}).", code="invalid_request")
    return enum.Name(number).lower()


def _restore(restore: pb.Restore) -> requests.Restore:
    step, back = optional(restore, "step"), optional(restore, "back")
    if bool(restore.checkpoint) + (step is not None) + (back is not None) > 1:
        raise Refused(
            "Give only one of a checkpoint, a step and a number of steps to go back.", code="conflicting_options"
        )
    return requests.Restore(restore.checkpoint, restore.exact, step=step, back=back)


def _shrink(shrink: pb.Shrink) -> requests.Shrink:
    given: dict[str, Any] = {field.name: value for field, value in shrink.ListFields()}
    return requests.Shrink(**given)


def _weight_edit(edit: pb.WeightEdit) -> requests.WeightEdit:
    return requests.WeightEdit(
        member(pb.WeightEdit.Operation, edit.operation, "operation"),
        [requests.Target(edit.layer, edit.neurons.ids if edit.HasField("neurons") else None)],
        where=optional(edit, "where"),
        incoming=optional(edit, "incoming"),
        values=list(edit.values),
        factor=optional(edit, "factor"),
        statistic=edit.statistic,
        count=edit.count,
        heads=edit.heads.ids if edit.HasField("heads") else None,
        weakest=optional(edit, "weakest"),
        shape=list(edit.shape),
    )


def finding(found: findings.Finding) -> pb.Finding:
    fields: dict[str, Any] = found._asdict() | {name: text(getattr(found, name)) for name in ("evidence", "advice")}
    if place := fields.pop("place"):
        fields |= {"file": text(place.file), "line": place.line}
    return pb.Finding(**fields)


def reply(given: Reply) -> pb.Reply:
    nested = {name: [item._asdict() for item in getattr(given, name)] for name in ("layers", "tensors")}
    fields: dict[str, Any] = vars(given) | nested
    del fields["dry_run_message"]
    return pb.Reply(**fields, note_codes=map(code_of, given.notes))
