"""A client notices a server that has gone silent, and stays with one that is only idle."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from harness import MLP, OnlyExperimentService, wait_for

import wlab
from wlab.client import channel
from wlab.server import port


class Relay:
    """Passes bytes on until it is `silent`, and then drops them, as a lost node does."""

    def __init__(self, target):
        self.silent = False
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._sockets[0].accept()[0], socket.create_connection(self._target)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                if not self.silent:
                    sink.sendall(data)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for one in self._sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()


def test_the_intervals_suit_released_servers_and_add_up_to_half_a_minute():
    assert channel.PING_SECONDS >= 2 * 5 and channel.PING_SECONDS + channel.PING_TIMEOUT_SECONDS <= 30


def test_a_stream_and_a_waiting_call_outlast_an_idle_server_but_not_a_lost_one(serve, monkeypatch):
    monkeypatch.setattr(channel, "PING_SECONDS", 0.2)
    monkeypatch.setattr(channel, "PING_TIMEOUT_SECONDS", 1.5)
    options = dict(port._OPTIONS) | {"grpc.http2.min_ping_interval_without_data_ms": 100}
    monkeypatch.setattr(port, "_OPTIONS", tuple(options.items()))
    run = serve(MLP)
    with ThreadPoolExecutor() as pool, Relay(run.address) as relay, wlab.connect(relay.address) as client:
        release = threading.Event()
        busy = pool.submit(run.read, lambda _: release.wait(60))
        wait_for(busy.running)
        calls = [pool.submit(lambda: list(client.events(follow=True)))]
        time.sleep(0.2)
        calls.append(pool.submit(client.step))
        time.sleep(2.5)  # a dozen pings with no data between them
        waiting = [not call.done() for call in calls]
        relay.silent = True
        errors = [call.exception(15) for call in calls]
        release.set()
    assert (waiting, [error.code for error in errors]) == ([True, True], ["server_gone"] * 2)


def test_a_server_with_grpcs_default_ping_limit_is_not_pinged(serve, monkeypatch):
    monkeypatch.setattr(channel, "PING_SECONDS", 0.1)
    run = serve(MLP)
    with (
        ThreadPoolExecutor() as pool,
        OnlyExperimentService(run.address) as other,
        wlab.connect(other.address) as client,
    ):
        following = pool.submit(lambda: list(client.events(follow=True)))
        assert not wait([following], 2).done
