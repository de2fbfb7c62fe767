"""Turns an edit that was typed into a rule into a request."""

from typing import Any

from wlab.edit_commands import EditCommand
from wlab.engine.edits import requests
from wlab.engine.edits.requests import Request
from wlab.errors import UsageError
from wlab.operations import Operation
from wlab.parsing import parse_ids, parse_numbers, parse_rows, shape_of
from wlab.recipe.optimizer_arguments import settings_in


def request_of(command: EditCommand, file_text: str | None) -> Request:
    """`file_text` is the content of the file that the command names. The server reads no file for a client."""
    row, given = command
    match row.kind:
        case "weights":
            return _weight_edit(row, given, file_text)
        case "shrink":
            return requests.Shrink(**given)
        case "samples":
            return requests.SampleEdit(row.name == "deny", parse_ids(given.get("ids", "")), given.get("where"), True)
        case "relabel":
            return requests.Relabel(given["id"], given["label"], typed=True)
        case "settings":
            return requests.SettingsEdit(**given)
        case "optimizer":
            name = given["optimizer"] if file_text is None else None
            return requests.OptimizerEdit(name, file_text, settings_in(given["settings"]), given.get("match"))
        case "recipe":
            if file_text is None:
                raise UsageError(f"The request lacks the content of {given['path']}.", code="invalid_request")
            return requests.RecipeEdit(file_text)
        case "skip":
            return requests.SkipBatch(given["skip_batches"])
        case "restore":
            return requests.Restore(
                given.get("checkpoint", 0), "exact" in given, step=given.get("step"), back=given.get("back")
            )
    assert row.kind == "undo"
    return requests.Undo(confirmed=True)


def _weight_edit(row: Operation, given: dict[str, Any], file_text: str | None) -> requests.WeightEdit:
    neurons, heads = (parse_ids(given[key]) if key in given else None for key in ("neurons", "heads"))
    fields: dict[str, Any] = {
        argument.field: parse_numbers(file_text or value) if argument.type == "values" else value
        for argument in row.arguments
        if (value := given.get(argument.name)) is not None
    }
    if typed := given.get("weights") or given.get("biases"):
        fields["shape"] = shape_of(parse_rows(file_text or typed))
    targets = [requests.Target(given["layer"], neurons)]
    return requests.WeightEdit(
        row.name, targets, where=given.get("where"), heads=heads, weakest=given.get("weakest"), **fields
    )
