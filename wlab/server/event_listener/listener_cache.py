"""Keeps track of the tensors that a listener has cached, so that it never shows an old value as the present one.

MindInsight keeps each tensor that it has viewed until `cur_step` rises, and ignores a `cur_step` that falls.
"""

from wlab.protocol import debug_graph_pb2 as graph_pb


class ListenerCache:
    """A `moment` is any value that changes whenever the run's tensors may have."""

    def __init__(self) -> None:
        self._cur_step = 0
        self._viewed: dict[bytes, graph_pb.TensorProto] = {}  # the requests answered since `cur_step` last rose
        self._moment: object = None  # of those answers
        self._outdated = False  # the run has changed since the first of them

    def cur_step(self, step: int, moment: object) -> int:
        """What to report at a stop. It is `step`, unless the listener would then keep a tensor that has changed."""
        stale = bool(self._viewed) and (self._outdated or moment != self._moment)
        if (number := max(step, self._cur_step + stale)) > self._cur_step:
            self._cur_step, self._viewed, self._outdated = number, {}, False
        return number

    def answered(self, requests: list[graph_pb.TensorProto], moment: object) -> None:
        self._outdated = self._outdated or (bool(self._viewed) and moment != self._moment)
        self._moment = moment
        self._viewed |= {request.SerializeToString(): request for request in requests}

    def stale(self, moment: object) -> list[graph_pb.TensorProto]:
        """The requests whose answers are from another moment."""
        return [] if moment == self._moment else list(self._viewed.values())
