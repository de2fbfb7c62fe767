"""A huge range of ids is refused without being written out, and a long list that fits is applied whole."""

import itertools
import tracemalloc

import numpy as np
import torch
from harness import ATTENTION, MLP, OnlyExperimentService, refused

import wlab
from wlab.client import id_lists
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.tui.operations import MENU, one_whole_number


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_huge_ranges_cost_next_to_nothing(serve):
    run = serve(ATTENTION)
    array = np.arange(10**7, dtype=np.int32)

    def ask():
        for ids in ("0-9999999", range(10**30), range(5, -(10**12), -1), [1, range(10**9)], array, itertools.count()):
            with refused("no_such_sample"):
                run.deny(ids)
        for code, call in (
            ("no_such_sample", lambda: run.try_edit(lambda run: run.allow(range(10**9)))),
            ("no_such_neuron", lambda: run.prune(0, "0-9999999")),
            ("no_such_neuron", lambda: run.weights(0, range(10**9))),
            ("no_such_layer", lambda: run.freeze(99, range(10**9))),
            ("no_such_head", lambda: run.freeze(1, heads=MENU["freeze:heads"].questions[0].parse("0-9999999"))),
            ("no_such_watchpoint", lambda: run.unwatch("1-9999999")),
        ):
            with refused(code):
                call()
        with refused("invalid_value", kind=wlab.UsageError):
            one_whole_number("0-9999999")
        with OnlyExperimentService(run.address) as other, wlab.connect(other.address) as client:
            with refused("no_such_sample"):
                client.deny(range(10**9))
            with refused("no_such_neuron"):
                client.zero(0, range(10**9))

    assert peak_bytes(ask) < 2**24
    assert not run.history().edits


def test_the_server_does_not_copy_a_released_clients_range(serve):
    run = serve(MLP)
    ids = pb.Ids(ids=range(10**6))

    def ask():
        with refused("no_such_sample"):
            run.client._edit({}, samples=pb.SampleEdit(deny=True, samples=ids))
        with refused("no_such_neuron"):
            run.client._edit({}, weights=pb.WeightEdit(operation="ZERO", layer="0", neurons=ids))

    assert peak_bytes(ask) < 2**24  # the requests have 3 MB each, and a list of their ids 36 MB


def test_a_long_list_that_fits_is_applied_whole_and_in_order(serve, monkeypatch):
    monkeypatch.setattr(id_lists, "SHORT", 3)
    run = serve(MLP)
    for ids in ("9,0-4", [9, range(5)], torch.tensor([[9, 0, 1], [2, 3, 4]]), iter([np.int8(9), 0, 1, 2, 3, 4])):
        assert run.weights(0, ids).neurons == [9, 0, 1, 2, 3, 4]
    assert run.deny([range(10, 70)] * 9, dry_run=True).samples == list(range(10, 70))
    with refused("invalid_value"):  # a neuron is listed twice
        run.override(0, [range(10)] * 2, biases=[0.0] * 10)
    with refused("invalid_value", kind=wlab.UsageError):
        run.deny(np.ones(80, dtype=bool))
