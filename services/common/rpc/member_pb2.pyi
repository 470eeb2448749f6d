from trunkline.common.rpc import lora_pb2 as _lora_pb2
from trunkline.common.rpc import rollouts_pb2 as _rollouts_pb2
from trunkline.common.rpc import tokenizer_pb2 as _tokenizer_pb2
from trunkline.common.rpc import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetLeaseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetStandingRequest(_message.Message):
    __slots__ = ("router_id", "reason")
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    reason: str
    def __init__(self, router_id: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class SetStandingReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Lease(_message.Message):
    __slots__ = ("id", "role", "address", "started_at", "serial", "draining", "model_path", "served_model_name", "model_fingerprint", "legacy_model_fingerprint", "tokenizer_fingerprint", "vocabulary_fingerprint", "worker", "tokenizer", "router", "transfers")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    SERVED_MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LEGACY_MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    ROUTER_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    address: str
    started_at: float
    serial: int
    draining: bool
    model_path: str
    served_model_name: str
    model_fingerprint: str
    legacy_model_fingerprint: str
    tokenizer_fingerprint: str
    vocabulary_fingerprint: str
    worker: _worker_pb2.WorkerDescription
    tokenizer: _tokenizer_pb2.TokenizerDescription
    router: RouterState
    transfers: TransferState
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., address: _Optional[str] = ..., started_at: _Optional[float] = ..., serial: _Optional[int] = ..., draining: _Optional[bool] = ..., model_path: _Optional[str] = ..., served_model_name: _Optional[str] = ..., model_fingerprint: _Optional[str] = ..., legacy_model_fingerprint: _Optional[str] = ..., tokenizer_fingerprint: _Optional[str] = ..., vocabulary_fingerprint: _Optional[str] = ..., worker: _Optional[_Union[_worker_pb2.WorkerDescription, _Mapping]] = ..., tokenizer: _Optional[_Union[_tokenizer_pb2.TokenizerDescription, _Mapping]] = ..., router: _Optional[_Union[RouterState, _Mapping]] = ..., transfers: _Optional[_Union[TransferState, _Mapping]] = ...) -> None: ...

class TransferState(_message.Message):
    __slots__ = ("computing", "awaiting_room", "moving", "completed", "failed", "tokens", "bytes", "milliseconds", "gigabytes_per_second")
    COMPUTING_FIELD_NUMBER: _ClassVar[int]
    AWAITING_ROOM_FIELD_NUMBER: _ClassVar[int]
    MOVING_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MILLISECONDS_FIELD_NUMBER: _ClassVar[int]
    GIGABYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    computing: int
    awaiting_room: int
    moving: int
    completed: int
    failed: int
    tokens: int
    bytes: int
    milliseconds: Histogram
    gigabytes_per_second: Histogram
    def __init__(self, computing: _Optional[int] = ..., awaiting_room: _Optional[int] = ..., moving: _Optional[int] = ..., completed: _Optional[int] = ..., failed: _Optional[int] = ..., tokens: _Optional[int] = ..., bytes: _Optional[int] = ..., milliseconds: _Optional[_Union[Histogram, _Mapping]] = ..., gigabytes_per_second: _Optional[_Union[Histogram, _Mapping]] = ...) -> None: ...

class RouterState(_message.Message):
    __slots__ = ("shares", "counters", "histograms", "rollout", "replies", "pools")
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Share
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Share, _Mapping]] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class HistogramsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Histogram
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Histogram, _Mapping]] = ...) -> None: ...
    SHARES_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAMS_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    shares: _containers.MessageMap[str, Share]
    counters: _containers.ScalarMap[str, int]
    histograms: _containers.MessageMap[str, Histogram]
    rollout: _rollouts_pb2.RolloutState
    replies: _containers.RepeatedCompositeFieldContainer[ReplyCount]
    pools: _containers.RepeatedCompositeFieldContainer[ModelPoolState]
    def __init__(self, shares: _Optional[_Mapping[str, Share]] = ..., counters: _Optional[_Mapping[str, int]] = ..., histograms: _Optional[_Mapping[str, Histogram]] = ..., rollout: _Optional[_Union[_rollouts_pb2.RolloutState, _Mapping]] = ..., replies: _Optional[_Iterable[_Union[ReplyCount, _Mapping]]] = ..., pools: _Optional[_Iterable[_Union[ModelPoolState, _Mapping]]] = ...) -> None: ...

class ModelPoolState(_message.Message):
    __slots__ = ("keys", "hold", "weights", "requests_by_size", "counters", "histograms", "loras")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _rollouts_pb2.Revision
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_rollouts_pb2.Revision, _Mapping]] = ...) -> None: ...
    class RequestsBySizeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class HistogramsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Histogram
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Histogram, _Mapping]] = ...) -> None: ...
    KEYS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_BY_SIZE_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAMS_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    hold: _rollouts_pb2.Hold
    weights: _containers.MessageMap[str, _rollouts_pb2.Revision]
    requests_by_size: _containers.ScalarMap[int, int]
    counters: _containers.ScalarMap[str, int]
    histograms: _containers.MessageMap[str, Histogram]
    loras: _lora_pb2.RouterLoras
    def __init__(self, keys: _Optional[_Iterable[str]] = ..., hold: _Optional[_Union[_rollouts_pb2.Hold, _Mapping]] = ..., weights: _Optional[_Mapping[str, _rollouts_pb2.Revision]] = ..., requests_by_size: _Optional[_Mapping[int, int]] = ..., counters: _Optional[_Mapping[str, int]] = ..., histograms: _Optional[_Mapping[str, Histogram]] = ..., loras: _Optional[_Union[_lora_pb2.RouterLoras, _Mapping]] = ...) -> None: ...

class ReplyCount(_message.Message):
    __slots__ = ("method", "route", "status", "count")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    method: str
    route: str
    status: int
    count: int
    def __init__(self, method: _Optional[str] = ..., route: _Optional[str] = ..., status: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("samples", "prompt_tokens")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    samples: int
    prompt_tokens: int
    def __init__(self, samples: _Optional[int] = ..., prompt_tokens: _Optional[int] = ...) -> None: ...

class Histogram(_message.Message):
    __slots__ = ("bounds", "counts", "sum")
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    bounds: _containers.RepeatedScalarFieldContainer[float]
    counts: _containers.RepeatedScalarFieldContainer[int]
    sum: float
    def __init__(self, bounds: _Optional[_Iterable[float]] = ..., counts: _Optional[_Iterable[int]] = ..., sum: _Optional[float] = ...) -> None: ...
