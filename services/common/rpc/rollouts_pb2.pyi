from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RolloutState(_message.Message):
    __slots__ = ("weights", "hold")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    weights: Revision
    hold: Hold
    def __init__(self, weights: _Optional[_Union[Revision, _Mapping]] = ..., hold: _Optional[_Union[Hold, _Mapping]] = ...) -> None: ...

class Revision(_message.Message):
    __slots__ = ("serial", "id", "version", "base", "sent_digest")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    SENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    serial: int
    id: str
    version: str
    base: DiskUpdate
    sent_digest: str
    def __init__(self, serial: _Optional[int] = ..., id: _Optional[str] = ..., version: _Optional[str] = ..., base: _Optional[_Union[DiskUpdate, _Mapping]] = ..., sent_digest: _Optional[str] = ...) -> None: ...

class DiskUpdate(_message.Message):
    __slots__ = ("id", "model_path", "fingerprint")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    id: str
    model_path: str
    fingerprint: str
    def __init__(self, id: _Optional[str] = ..., model_path: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Hold(_message.Message):
    __slots__ = ("serial", "pause", "is_updating", "released")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    IS_UPDATING_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    serial: int
    pause: str
    is_updating: bool
    released: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, serial: _Optional[int] = ..., pause: _Optional[str] = ..., is_updating: _Optional[bool] = ..., released: _Optional[_Iterable[str]] = ...) -> None: ...

class WorkerRollout(_message.Message):
    __slots__ = ("state", "ranks", "groups", "can_release", "awaited_tensor", "heard")
    class GroupsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    CAN_RELEASE_FIELD_NUMBER: _ClassVar[int]
    AWAITED_TENSOR_FIELD_NUMBER: _ClassVar[int]
    HEARD_FIELD_NUMBER: _ClassVar[int]
    state: RolloutState
    ranks: int
    groups: _containers.ScalarMap[str, int]
    can_release: bool
    awaited_tensor: str
    heard: Revision
    def __init__(self, state: _Optional[_Union[RolloutState, _Mapping]] = ..., ranks: _Optional[int] = ..., groups: _Optional[_Mapping[str, int]] = ..., can_release: _Optional[bool] = ..., awaited_tensor: _Optional[str] = ..., heard: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...

class WeightsTag(_message.Message):
    __slots__ = ("id", "version")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    id: str
    version: str
    def __init__(self, id: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class RolloutReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetHoldRequest(_message.Message):
    __slots__ = ("hold", "abort")
    HOLD_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    hold: Hold
    abort: bool
    def __init__(self, hold: _Optional[_Union[Hold, _Mapping]] = ..., abort: _Optional[bool] = ...) -> None: ...

class StageInput(_message.Message):
    __slots__ = ("id", "model_path", "broadcast", "piece", "shared")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    BROADCAST_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    id: str
    model_path: str
    broadcast: Broadcast
    piece: FilePiece
    shared: SharedTensors
    def __init__(self, id: _Optional[str] = ..., model_path: _Optional[str] = ..., broadcast: _Optional[_Union[Broadcast, _Mapping]] = ..., piece: _Optional[_Union[FilePiece, _Mapping]] = ..., shared: _Optional[_Union[SharedTensors, _Mapping]] = ...) -> None: ...

class Broadcast(_message.Message):
    __slots__ = ("group_name", "tensors", "is_flattened")
    GROUP_NAME_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    IS_FLATTENED_FIELD_NUMBER: _ClassVar[int]
    group_name: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorHeader]
    is_flattened: bool
    def __init__(self, group_name: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[TensorHeader, _Mapping]]] = ..., is_flattened: _Optional[bool] = ...) -> None: ...

class SharedTensors(_message.Message):
    __slots__ = ("tensors", "offsets", "size", "cuda_handle", "cuda_offset", "pid", "descriptor", "token")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CUDA_HANDLE_FIELD_NUMBER: _ClassVar[int]
    CUDA_OFFSET_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorHeader]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    size: int
    cuda_handle: bytes
    cuda_offset: int
    pid: int
    descriptor: int
    token: str
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorHeader, _Mapping]]] = ..., offsets: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., cuda_handle: _Optional[bytes] = ..., cuda_offset: _Optional[int] = ..., pid: _Optional[int] = ..., descriptor: _Optional[int] = ..., token: _Optional[str] = ...) -> None: ...

class TensorHeader(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class FilePiece(_message.Message):
    __slots__ = ("starts_file", "content")
    STARTS_FILE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    starts_file: bool
    content: bytes
    def __init__(self, starts_file: _Optional[bool] = ..., content: _Optional[bytes] = ...) -> None: ...

class StageReply(_message.Message):
    __slots__ = ("fingerprint", "sent_digest")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    sent_digest: str
    def __init__(self, fingerprint: _Optional[str] = ..., sent_digest: _Optional[str] = ...) -> None: ...

class CommitRequest(_message.Message):
    __slots__ = ("weights", "parent_id", "abort", "keep_state")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PARENT_ID_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    KEEP_STATE_FIELD_NUMBER: _ClassVar[int]
    weights: Revision
    parent_id: str
    abort: bool
    keep_state: bool
    def __init__(self, weights: _Optional[_Union[Revision, _Mapping]] = ..., parent_id: _Optional[str] = ..., abort: _Optional[bool] = ..., keep_state: _Optional[bool] = ...) -> None: ...

class CommitReply(_message.Message):
    __slots__ = ("sequences",)
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    def __init__(self, sequences: _Optional[int] = ...) -> None: ...

class DiscardRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class JoinGroupRequest(_message.Message):
    __slots__ = ("group_name", "master_address", "master_port", "backend", "world_size", "first_rank", "fleet_ranks")
    GROUP_NAME_FIELD_NUMBER: _ClassVar[int]
    MASTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MASTER_PORT_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    FLEET_RANKS_FIELD_NUMBER: _ClassVar[int]
    group_name: str
    master_address: str
    master_port: int
    backend: str
    world_size: int
    first_rank: int
    fleet_ranks: int
    def __init__(self, group_name: _Optional[str] = ..., master_address: _Optional[str] = ..., master_port: _Optional[int] = ..., backend: _Optional[str] = ..., world_size: _Optional[int] = ..., first_rank: _Optional[int] = ..., fleet_ranks: _Optional[int] = ...) -> None: ...

class LeaveGroupRequest(_message.Message):
    __slots__ = ("group_name",)
    GROUP_NAME_FIELD_NUMBER: _ClassVar[int]
    group_name: str
    def __init__(self, group_name: _Optional[str] = ...) -> None: ...

class CheckWeightsRequest(_message.Message):
    __slots__ = ("action",)
    ACTION_FIELD_NUMBER: _ClassVar[int]
    action: str
    def __init__(self, action: _Optional[str] = ...) -> None: ...
