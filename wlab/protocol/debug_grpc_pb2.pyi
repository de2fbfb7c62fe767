from wlab.protocol import debug_graph_pb2 as _debug_graph_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Metadata(_message.Message):
    __slots__ = ("device_name", "cur_step", "backend", "cur_node")
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    CUR_STEP_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    CUR_NODE_FIELD_NUMBER: _ClassVar[int]
    device_name: str
    cur_step: int
    backend: str
    cur_node: str
    def __init__(self, device_name: _Optional[str] = ..., cur_step: _Optional[int] = ..., backend: _Optional[str] = ..., cur_node: _Optional[str] = ...) -> None: ...

class EventReply(_message.Message):
    __slots__ = ("status", "exit", "run_cmd", "set_cmd", "view_cmd")
    class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OK: _ClassVar[EventReply.Status]
        FAILED: _ClassVar[EventReply.Status]
        PENDING: _ClassVar[EventReply.Status]
    OK: EventReply.Status
    FAILED: EventReply.Status
    PENDING: EventReply.Status
    STATUS_FIELD_NUMBER: _ClassVar[int]
    EXIT_FIELD_NUMBER: _ClassVar[int]
    RUN_CMD_FIELD_NUMBER: _ClassVar[int]
    SET_CMD_FIELD_NUMBER: _ClassVar[int]
    VIEW_CMD_FIELD_NUMBER: _ClassVar[int]
    status: EventReply.Status
    exit: bool
    run_cmd: RunCMD
    set_cmd: SetCMD
    view_cmd: ViewCMD
    def __init__(self, status: _Optional[_Union[EventReply.Status, str]] = ..., exit: bool = ..., run_cmd: _Optional[_Union[RunCMD, _Mapping]] = ..., set_cmd: _Optional[_Union[SetCMD, _Mapping]] = ..., view_cmd: _Optional[_Union[ViewCMD, _Mapping]] = ...) -> None: ...

class RunCMD(_message.Message):
    __slots__ = ("run_level", "run_steps", "node_name")
    RUN_LEVEL_FIELD_NUMBER: _ClassVar[int]
    RUN_STEPS_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    run_level: str
    run_steps: int
    node_name: str
    def __init__(self, run_level: _Optional[str] = ..., run_steps: _Optional[int] = ..., node_name: _Optional[str] = ...) -> None: ...

class SetCMD(_message.Message):
    __slots__ = ("watch_nodes", "watch_condition", "delete", "id")
    WATCH_NODES_FIELD_NUMBER: _ClassVar[int]
    WATCH_CONDITION_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    watch_nodes: _containers.RepeatedCompositeFieldContainer[WatchNode]
    watch_condition: WatchCondition
    delete: bool
    id: int
    def __init__(self, watch_nodes: _Optional[_Iterable[_Union[WatchNode, _Mapping]]] = ..., watch_condition: _Optional[_Union[WatchCondition, _Mapping]] = ..., delete: bool = ..., id: _Optional[int] = ...) -> None: ...

class ViewCMD(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_debug_graph_pb2.TensorProto]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_debug_graph_pb2.TensorProto, _Mapping]]] = ...) -> None: ...

class WatchCondition(_message.Message):
    __slots__ = ("condition",)
    class Condition(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        nan: _ClassVar[WatchCondition.Condition]
        inf: _ClassVar[WatchCondition.Condition]
    nan: WatchCondition.Condition
    inf: WatchCondition.Condition
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    condition: WatchCondition.Condition
    def __init__(self, condition: _Optional[_Union[WatchCondition.Condition, str]] = ...) -> None: ...

class WatchNode(_message.Message):
    __slots__ = ("node_name", "node_type")
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    node_name: str
    node_type: str
    def __init__(self, node_name: _Optional[str] = ..., node_type: _Optional[str] = ...) -> None: ...

class WatchpointHit(_message.Message):
    __slots__ = ("tensor", "watch_condition", "id")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    WATCH_CONDITION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tensor: _debug_graph_pb2.TensorProto
    watch_condition: WatchCondition
    id: int
    def __init__(self, tensor: _Optional[_Union[_debug_graph_pb2.TensorProto, _Mapping]] = ..., watch_condition: _Optional[_Union[WatchCondition, _Mapping]] = ..., id: _Optional[int] = ...) -> None: ...
