"""`--owner-only`, and what the log says about callers without it."""

import json
import os
import socket
import subprocess
import sys
from ipaddress import ip_address

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import MLP, command, refused, wait_for

import wlab
from wlab.protocol import experiment_service_pb2
from wlab.server import peers, socket_owners
from wlab.server.event_listener.client import DebuggerOptions, EventListenerClient
from wlab.server.grpc_server import GrpcServer
from wlab.server.port import Access
from wlab.server.socket_owners import Endpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell who a peer is")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
NOBODY = 65534
PATHS = (
    "/ExperimentService/ExperimentCommand",
    "/ExperimentService/StreamStatus",
    "/wlab.v1.Workbench/StreamEvents",
    "/grpc.health.v1.Health/Check",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)
# It imports everything first, since the other user may not be able to read the packages.
STRANGER = f"""
import ipaddress, json, os, sys, grpc, wlab, wlab.client.api, wlab.where
os.setgid({NOBODY}), os.setuid({NOBODY})
run, outcomes = wlab.connect(sys.argv[1]), []
for call in (run.status, run.metrics, lambda: run.zero(0), run.pause):
    try:
        outcomes.append(call() and "ok")
    except wlab.Refused as error:
        outcomes.append(error.code)
for path in sys.argv[2:]:
    call = grpc.insecure_channel(sys.argv[1]).unary_stream(path)(b"", timeout=20)
    outcomes.append(call.code().name)
print(json.dumps(outcomes))
"""


def stranger(address, *paths):
    return json.loads(subprocess.check_output([sys.executable, "-c", STRANGER, address, *paths], cwd="/", timeout=100))


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


HOSTS = ["127.0.0.1", pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))]


def messages(run, kind):
    return [event.message for event in run.events() if event.kind == kind]


@as_root
@pytest.mark.parametrize("host", HOSTS)
def test_another_user_is_refused_by_every_service(serve, host):
    run = serve(MLP, access=Access(host, 0, owner_only=True))
    before = run.bits()
    assert stranger(run.address, *PATHS) == ["not_owner"] * 4 + ["PERMISSION_DENIED"] * len(PATHS)
    assert (run.bits(), run.step(2).step, bool(run.metrics())) == (before, 2, True)
    with grpc.insecure_channel(run.address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING


@as_root
def test_without_the_flag_another_user_is_served_and_named(serve):
    run = serve(MLP)
    run.freeze(1)
    assert stranger(run.address) == ["ok"] * 4
    (warning,) = messages(run, "warning")
    name = peers.user_name(NOBODY)
    assert "--owner-only" in warning and name in warning
    assert [text.rpartition("(by ")[2] for text in messages(run, "edit")] == [f"{peers.user_name(0)})", f"{name})"]
    assert any(name in text and "pause" in text for text in messages(run, "run"))


def test_each_kind_of_edit_is_named(serve, monkeypatch):
    run = serve(MLP, "train_data = DataLoader(train_data, 16); X[17] = float('nan')")
    monkeypatch.setattr(socket_owners, "client_uid", lambda *_: 54321)
    run.step(1)
    run.try_edit(lambda run: run.freeze(0), 0, keep=True)
    run.undo()
    with refused("fault"):
        run.step(1)
    run.resume(skip=True)
    run.pause()
    run.restore(1)
    with grpc.insecure_channel(run.address) as channel:
        request = experiment_service_pb2.TrainerCommand(deny_samples_operation={"sample_ids": [1]})
        channel.unary_unary(PATHS[0])(request.SerializeToString())
    assert [text.endswith("(by user 54321)") for text in messages(run, "edit")] == [True] * 5
    assert sum("--owner-only" in text for text in messages(run, "warning")) == 1


@pytest.mark.parametrize("uid", [None, 54321])
def test_the_variable_guards_an_attached_loop_and_an_unknown_peer_is_refused(tmp_path, monkeypatch, uid):
    if uid:
        monkeypatch.setenv("WLAB_OWNER_ONLY", "1")
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wlab.attach(model, optimizer, port=0, run_dir=tmp_path / "run", owner_only=not uid) as served:
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()
        with wlab.connect(served.address) as run:
            assert run.status().run
            monkeypatch.setattr(socket_owners, "client_uid", lambda *_: uid)
            with refused("not_owner", "--owner-only"):
                run.status()


def test_it_is_refused_at_the_start_where_it_cannot_work(monkeypatch, tmp_path):
    result = command("debug", "--host", "0.0.0.0", "--port", 0, "--owner-only", "--json")
    assert json.loads(result.stdout)["code"] == "conflicting_options"
    monkeypatch.setenv("WLAB_OWNER_ONLY", "ture")
    with refused("invalid_value", "WLAB_OWNER_ONLY", kind=wlab.UsageError):
        GrpcServer(Access(port=0))
    monkeypatch.setenv("WLAB_OWNER_ONLY", "true")
    monkeypatch.setattr(socket_owners, "_from_netlink", lambda *_: [])
    monkeypatch.setattr(socket_owners, "PROC", tmp_path)
    with refused("owner_only_unavailable", "WLAB_TOKEN"):
        GrpcServer(Access(port=0))


@pytest.mark.parametrize("source", ["_from_netlink", "_from_tables"])
@pytest.mark.parametrize("host", HOSTS)
def test_each_source_alone_knows_an_open_socket_and_not_a_closed_one(monkeypatch, host, source):
    monkeypatch.setattr(socket_owners, source, lambda *_: [])
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
        far = Endpoint(ip_address(host), server.getsockname()[1])
        with socket.create_connection((host, far.port)) as client:
            near = Endpoint(far.address, client.getsockname()[1])
            assert socket_owners.client_uid(near, far) == socket_owners.listener_uid(far) == os.geteuid()
            peer, wildcard = (f"ipv6:%5B{host}%5D", "::") if ":" in host else (f"ipv4:{host}", "0.0.0.0")
            assert peers.identify(f"{peer}:{near.port}", wildcard, far.port).is_owner
            assert socket_owners.client_uid(far, far._replace(port=1)) is None  # a listener is not a client
        assert socket_owners.client_uid(near, far) is None  # the kernel shows it as root's


def test_users_from_outside_a_user_namespace_are_unknown(monkeypatch, tmp_path):
    monkeypatch.setattr(socket_owners, "_from_netlink", lambda *_: [socket_owners._Socket(1, NOBODY, 7)])
    monkeypatch.setattr(socket_owners, "PROC", tmp_path)
    (tmp_path / "self").mkdir()
    for mapping, uid in (("0 0 4294967295", NOBODY), (f"{NOBODY} 1000 1", None)):
        (tmp_path / "self" / "uid_map").write_text(mapping)
        assert peers.identify("ipv4:127.0.0.1:40000", "127.0.0.1", 50051).uid == uid


def test_the_trainer_does_not_obey_another_users_debugger(serve, monkeypatch):
    run = serve(MLP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        peers.require_own_listener("127.0.0.1", port)
        monkeypatch.setattr(socket_owners, "listener_uid", lambda _: 54321)
        trainer = EventListenerClient(DebuggerOptions(f"127.0.0.1:{port}", owner_only=True))
        trainer.start(run.run)
        assert "user 54321" in wait_for(lambda: messages(run, "warning"))[0]
        trainer.stop()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
