"""What both ends of `debugger.EventListener` share: the service's path, and tensors on the wire."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlab.protocol import debug_graph_pb2 as graph_pb

SERVICE = "debugger.EventListener"
CHUNK_BYTES = 3 * 2**20  # under gRPC's usual limit of 4 MiB
# The protocol has no way to say why a run stopped, or that training is over. wlab says so in headers of WaitCMD.
REASON_HEADER = "wlab-stop-reason-bin"
DONE_HEADER = "wlab-training-done"
STEP_HEADER = "wlab-step"  # the run's own step, which `cur_step` may be ahead of
_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()


def data_type(dtype: str) -> Any:
    dtype = "float32" if dtype == "bfloat16" else dtype
    return graph_pb.DataType.Value(f"DT_{dtype.upper()}") if dtype in _TYPES else graph_pb.DT_UNDEFINED


def chunks(request: graph_pb.TensorProto, array: NDArray[Any] | None) -> Iterator[graph_pb.TensorProto]:
    """Split an array into the messages that answer a request. None means that the tensor is not available."""
    names = ("node_name", "slot", "iter", "truncate")
    header: dict[str, Any] = {name: getattr(request, name) for name in names if request.HasField(name)}
    if array is None or not data_type(array.dtype.name):
        yield graph_pb.TensorProto(**header, finished=True)
        return
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    header |= {"dims": array.shape, "data_type": data_type(array.dtype.name)}
    for start in range(0, max(1, len(data)), CHUNK_BYTES):
        last = start + CHUNK_BYTES >= len(data)
        yield graph_pb.TensorProto(**header, tensor_content=data[start : start + CHUNK_BYTES], finished=last)


def joined(messages: Iterable[graph_pb.TensorProto]) -> Iterator[tuple[graph_pb.TensorProto, NDArray[Any] | None]]:
    """Yield each tensor's last chunk with its values, or with None if they do not fit its type and shape."""
    parts = []
    for message in messages:
        parts.append(message.tensor_content)
        if message.finished:
            data = b"".join(parts)
            parts = []
            dtype = graph_pb.DataType.Name(message.data_type).removeprefix("DT_").lower()
            try:
                array = np.frombuffer(data, np.dtype(dtype).newbyteorder("<")) if dtype in _TYPES else None
                yield message, None if array is None else array.reshape(message.dims)
            except ValueError:
                yield message, None
