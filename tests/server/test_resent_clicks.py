"""The web client sends its last checkpoint click again every 30 seconds."""

import time

import grpc
import pytest
from harness import MLP

from wlab.protocol import experiment_service_pb2 as pb
from wlab.server import resent_clicks


@pytest.mark.parametrize(
    "requests",  # the second, the connection and the id of each, with ! if it is ignored
    [
        "0:a3 30:a3! 61:a3! 90:a3! 150:a3!",
        "0:a3 1:a3 10:a3 25:a3 45:a3 100:a3",
        "0:a3 60:a3",
        "0:a3 30:b3 30:a4",
        "0:a3 30:a3! 41:a3 60:a3!",
        "0:a3 30:a3! 50:a4 60:a4! 90:a4!",
        "0:a3 30:a3! 60:a4",
        "0:a3 5:a4 30:a3! 35:a4!",
    ],
)
def test_only_the_timed_repeat_is_recognised(requests):
    now = 0
    clicks = resent_clicks.ResentClicks(lambda: now)
    for request in requests.split():
        second, _, click = request.partition(":")
        now = int(second)
        assert clicks.is_resend(click[0], int(click[1])) == click.endswith("!"), request


def test_a_resend_leaves_the_run_alone_and_says_so(serve, monkeypatch):
    monkeypatch.setattr(resent_clicks, "PERIOD_SECONDS", 2.0)
    monkeypatch.setattr(resent_clicks, "_TOLERANCE", 0.25)
    run = serve(MLP)
    run.step(3)
    with grpc.insecure_channel(run.address) as channel:
        call = channel.unary_unary("/ExperimentService/ExperimentCommand", None, pb.CommandResponse.FromString)
        click = pb.TrainerCommand(load_checkpoint_operation={"checkpoint_id": 1}).SerializeToString()
        began = time.monotonic()
        assert (call(click).success, run.step(2).step) == (True, 2)
        time.sleep(max(0, began + 2 - time.monotonic()))
        reply = call(click)
        assert (reply.success, "Ignored" in reply.message, run.step(1).step) == (True, True, 3)
        assert reply.message in [event.message for event in run.events()]
        time.sleep(max(0, began + 2.7 - time.monotonic()))
        assert (call(click).success, run.status().step) == (True, 0)
