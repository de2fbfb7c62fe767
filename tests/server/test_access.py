"""Who may reach a run, and the services around the two main ones."""

import datetime
import ipaddress
import sys
import threading

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from harness import MLP, command, refused, wait_for

import wlab
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.server.grpc_server import GrpcServer
from wlab.server.port import Access
from wlab.server.run_handle import MAX_STREAMS


def certificate(folder, stem):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, stem)])
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem, paths = serialization.Encoding.PEM, (folder / f"{stem}.crt", folder / f"{stem}.key")
    paths[0].write_bytes(builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return paths


def test_another_host_needs_a_token_and_tls_before_anything_is_bound():
    with refused("token_required", "WLAB_TOKEN", kind=wlab.UsageError):
        GrpcServer(Access("0.0.0.0", 0, insecure=True))
    with refused("insecure_connection", "--tls-cert", kind=wlab.UsageError):
        GrpcServer(Access("0.0.0.0", 0), token="secret")


def test_a_token_guards_every_service(serve):
    run = serve(MLP, token="secret")
    for token in (None, "secre"):
        with wlab.connect(run.address, token=token) as stranger:
            for call in (stranger.status, stranger.metrics, lambda: stranger.zero(0)):
                with refused("unauthenticated", "WLAB_TOKEN"):
                    call()
    with grpc.insecure_channel(run.address) as channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary("/ExperimentService/ExperimentCommand")(b"")
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert command("status", "--server", run.address, env={"WLAB_TOKEN": "secret\n"}).returncode == 0


def test_tls(serve, tmp_path):
    (cert, key), (other, other_key) = certificate(tmp_path, "run"), certificate(tmp_path, "other")
    with refused("invalid_credentials", kind=wlab.UsageError):
        GrpcServer(Access(port=0, tls_cert=cert, tls_key=other_key))
    run = serve(MLP, access=Access(port=0, tls_cert=cert, tls_key=key, owner_only=sys.platform == "linux"))
    assert command("step", "--server", run.address, "--tls-ca", cert).returncode == 0
    for trust in ((), ("--tls-ca", other)):
        result = command("status", "--server", run.address, *trust)
        assert (result.returncode, "--tls-ca" in result.stderr) == (3, True)


def test_a_proxy_does_not_capture_loopback(serve):
    run = serve(MLP)
    proxy = {"http_proxy": f"http://{run.address}"}
    assert command("status", "--server", run.address, env=proxy, fresh=True).returncode == 0


def test_health_and_reflection(serve):
    with grpc.insecure_channel(serve(MLP).address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        services = list(database.get_services())
        assert {"ExperimentService", "wlab.v1.Workbench", "grpc.health.v1.Health"} < set(services)
        assert all(database.FindFileContainingSymbol(service).service for service in services)
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="ExperimentService"))
        assert reply.status == reply.SERVING


def test_streams_are_capped_and_leave_room_for_commands(serve):
    run = serve(MLP)
    with grpc.insecure_channel(run.address) as channel:
        open_stream = channel.unary_stream("/ExperimentService/StreamStatus")
        unread = [open_stream(b"") for _ in range(MAX_STREAMS)]
        for stream in unread:
            stream.initial_metadata()
        with refused("limit_exceeded"):
            run.metrics()
        assert run.step(20).step == 20


def test_a_stream_that_opens_after_all_others_have_closed_gets_what_is_new(serve):
    run, others = serve(MLP), set(threading.enumerate())
    for neuron in range(2):
        with grpc.insecure_channel(run.address) as channel:
            call = channel.unary_stream("/wlab.v1.Workbench/StreamEvents", None, pb.EventBatch.FromString)
            batches = call(pb.EventsRequest(follow=True).SerializeToString(), timeout=30)
            next(batches)
            run.freeze(0, [neuron])
            assert any(f"Froze neuron {neuron}" in event.message for batch in batches for event in batch.events)
        wait_for(lambda: all(thread.name != "wlab-streams" for thread in set(threading.enumerate()) - others))


def test_the_metric_stream_goes_on_from_a_sequence_number(serve):
    run = serve(MLP)

    def fetch(**fields):
        with grpc.insecure_channel(run.address) as channel:
            call = channel.unary_stream("/wlab.v1.Workbench/StreamMetrics", None, pb.MetricBatch.FromString)
            (batch,) = call(pb.MetricsRequest(**fields).SerializeToString())
        return batch, [list(series.steps) for series in batch.series if series.name == "train-loss"]

    run.step(2)
    saved = run.checkpoint().checkpoint
    first, _ = fetch()
    run.step(2)
    second, steps = fetch(history=first.history, sequence=first.sequence)
    assert (second.reset, steps) == (False, [[3, 4]])
    run.restore(saved)
    third, steps = fetch(history=second.history, sequence=second.sequence)
    assert (third.reset, steps) == (True, [[1, 2]])
