"""`Client.operate`, which applies any row of the table of operations."""

import pytest
from harness import MLP, OnlyExperimentService, refused

import wlab
from wlab.operations import WEIGHT_OPERATIONS
from wlab.protocol import spelling
from wlab.protocol import wlab_v1_pb2 as pb


def test_the_table_and_the_protocol_have_the_same_operations():
    on_the_wire = {name.lower() for name, number in pb.WeightEdit.Operation.items() if number}
    assert on_the_wire == set(WEIGHT_OPERATIONS)
    fields = {argument.field for operation in WEIGHT_OPERATIONS.values() for argument in operation.arguments}
    assert fields <= set(pb.WeightEdit.DESCRIPTOR.fields_by_name)


def test_operate_takes_arguments_and_safeguards(serve):
    run = serve(MLP)
    assert run.operate("rate", 0, where="id < 2", factor=0.5, dry_run=True).changed
    assert run.neurons(0, where="lr == 0.5") == []
    run.operate("rate", 0, where="id < 2", factor=0.5)
    assert [neuron.id for neuron in run.neurons(0, where="lr == 0.5")] == [0, 1]
    with refused("layout_changed"):
        run.operate("grow", 0, count=1, layout_version=7)


def test_operate_refuses_what_the_row_does_not_take(serve):
    run = serve(MLP)
    before = run.bits()
    with refused("no_such_command", "'prnue'", "'prune'", kind=wlab.UsageError):
        run.operate("prnue", 0, [1])
    with refused("missing_argument", "factor", kind=wlab.UsageError):
        run.operate("rate", 0, [1])
    with refused("conflicting_options", "neurons", kind=wlab.UsageError):
        run.operate("grow", 0, [1], count=1)
    with refused("conflicting_options", "where", "heads", kind=wlab.UsageError):
        run.operate("zero", 0, where="dead", heads=[0])
    with pytest.raises(TypeError, match="incoming"):
        run.operate("reinit", 0, [1], incoming=2)
    assert run.bits() == before


def test_an_operation_that_experiment_service_lacks_is_refused(serve, monkeypatch):
    run = serve(MLP)
    before = run.bits()
    monkeypatch.delitem(spelling.OPERATIONS, "zero")
    with OnlyExperimentService(run.address) as bare, wlab.connect(bare.address) as client:
        for dry_run in (True, False):
            with refused("unsupported_by_server", "zero"):
                client.operate("zero", 0, [1], dry_run=dry_run)
    assert run.bits() == before
