"""Every row of the table of operations is a command, can be tried, and is in the dashboard's menu."""

import json

import pytest
from harness import MLP
from typer.testing import CliRunner

from wlab.cli.main import build
from wlab.client.calls import Calls
from wlab.operations import WEIGHT_OPERATIONS
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.tui.operations import MENU

# For one neuron of layer 2, whose neurons have 8 weights each.
VALUES = {"factor": "0.5", "weights": "1,2,3,4,5,6,7,8", "biases": "1", "count": "2", "by": "id"}


def command_line(operation):
    layer = "1" if operation.changes_shapes else "2"
    words = [operation.command, "--layer", layer]
    if operation.accepts("neurons"):
        words += ["--neurons", "1"]
    if operation.switch:
        words.append(f"--{operation.switch.name}")
    for argument in operation.arguments:
        if argument.required:
            words += [f"--{argument.name}", VALUES[argument.name]]
    return words


@pytest.mark.parametrize("name", WEIGHT_OPERATIONS)
def test_a_row_reaches_every_front_end(serve, monkeypatch, name):
    operation = WEIGHT_OPERATIONS[name]
    run = serve(MLP)
    run.freeze(2, [1] if name == "unfreeze" else [0])
    before = run.bits(), run.neurons(2)
    sent = []
    monkeypatch.setattr(Calls, "_edit", recording(sent))

    def ask(*words):
        result = CliRunner().invoke(build(words[0]), [*words, "--json", "--server", run.address])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    words = command_line(operation)
    assert ask(*words, "--dry-run")["changed"]
    if operation.can_be_tried:
        assert ask("try", "--steps", "0", "--", *words)["edit"]["changed"]
    assert (run.bits(), run.neurons(2)) == before
    assert ask(*words)["changed"]
    assert set(sent) == {name}

    assert MENU[name].operation is operation
    assert (f"{name}:incoming" in MENU) == operation.accepts("incoming")
    assert (f"{name}:heads" in MENU) == operation.accepts("heads")


def recording(sent):
    """`Calls._edit`, which also appends the name of each weight operation to `sent`."""
    original = Calls._edit

    def edit(client, safeguards, weights):
        sent.append(pb.WeightEdit.Operation.Name(weights.operation).lower())
        return original(client, safeguards, weights=weights)

    return edit
