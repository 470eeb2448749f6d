from trunkline.common.rpc import images_pb2 as _images_pb2
from trunkline.common.rpc import rollouts_pb2 as _rollouts_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PullInput(_message.Message):
    __slots__ = ("prefix", "piece")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    piece: PieceRequest
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., piece: _Optional[_Union[PieceRequest, _Mapping]] = ...) -> None: ...

class PullOutput(_message.Message):
    __slots__ = ("layout", "computed", "piece", "rows")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    layout: StateLayout
    computed: Computed
    piece: Piece
    rows: CapturedRows
    def __init__(self, layout: _Optional[_Union[StateLayout, _Mapping]] = ..., computed: _Optional[_Union[Computed, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., rows: _Optional[_Union[CapturedRows, _Mapping]] = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("worker_id", "weights", "request_id", "token_ids", "cache_salt", "lora_id", "priority", "takes_nixl", "request_key", "captures", "peer_cache_key", "traceparent", "images", "image_source")
    class CapturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LORA_ID_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TAKES_NIXL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_KEY_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    PEER_CACHE_KEY_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    weights: _rollouts_pb2.WeightsTag
    request_id: str
    token_ids: bytes
    cache_salt: str
    lora_id: str
    priority: int
    takes_nixl: bool
    request_key: int
    captures: _containers.ScalarMap[str, int]
    peer_cache_key: str
    traceparent: str
    images: _containers.RepeatedCompositeFieldContainer[_images_pb2.Image]
    image_source: str
    def __init__(self, worker_id: _Optional[str] = ..., weights: _Optional[_Union[_rollouts_pb2.WeightsTag, _Mapping]] = ..., request_id: _Optional[str] = ..., token_ids: _Optional[bytes] = ..., cache_salt: _Optional[str] = ..., lora_id: _Optional[str] = ..., priority: _Optional[int] = ..., takes_nixl: _Optional[bool] = ..., request_key: _Optional[int] = ..., captures: _Optional[_Mapping[str, int]] = ..., peer_cache_key: _Optional[str] = ..., traceparent: _Optional[str] = ..., images: _Optional[_Iterable[_Union[_images_pb2.Image, _Mapping]]] = ..., image_source: _Optional[str] = ...) -> None: ...

class StateLayout(_message.Message):
    __slots__ = ("entries", "ranks", "sends_nixl", "stages", "numerics")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    SENDS_NIXL_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    NUMERICS_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[EntryLayout]
    ranks: int
    sends_nixl: bool
    stages: _containers.RepeatedScalarFieldContainer[int]
    numerics: str
    def __init__(self, entries: _Optional[_Iterable[_Union[EntryLayout, _Mapping]]] = ..., ranks: _Optional[int] = ..., sends_nixl: _Optional[bool] = ..., stages: _Optional[_Iterable[int]] = ..., numerics: _Optional[str] = ...) -> None: ...

class EntryLayout(_message.Message):
    __slots__ = ("name", "dtype", "shape", "value_bytes", "shares", "share_axis", "page_tokens", "window", "on_host")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SHARE_AXIS_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    ON_HOST_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    value_bytes: int
    shares: int
    share_axis: int
    page_tokens: int
    window: int
    on_host: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., value_bytes: _Optional[int] = ..., shares: _Optional[int] = ..., share_axis: _Optional[int] = ..., page_tokens: _Optional[int] = ..., window: _Optional[int] = ..., on_host: _Optional[bool] = ...) -> None: ...

class CapturedRows(_message.Message):
    __slots__ = ("name", "start", "count", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: int
    count: int
    values: bytes
    def __init__(self, name: _Optional[str] = ..., start: _Optional[int] = ..., count: _Optional[int] = ..., values: _Optional[bytes] = ...) -> None: ...

class Computed(_message.Message):
    __slots__ = ("cached_tokens", "weights_id")
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    weights_id: str
    def __init__(self, cached_tokens: _Optional[int] = ..., weights_id: _Optional[str] = ...) -> None: ...

class PieceRequest(_message.Message):
    __slots__ = ("rank", "spans")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    def __init__(self, rank: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("entry", "first_page", "pages", "first_share", "shares")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    FIRST_SHARE_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    entry: str
    first_page: int
    pages: int
    first_share: int
    shares: int
    def __init__(self, entry: _Optional[str] = ..., first_page: _Optional[int] = ..., pages: _Optional[int] = ..., first_share: _Optional[int] = ..., shares: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("values", "place")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    place: NixlPlace
    def __init__(self, values: _Optional[bytes] = ..., place: _Optional[_Union[NixlPlace, _Mapping]] = ...) -> None: ...

class NixlPlace(_message.Message):
    __slots__ = ("agent_metadata", "address", "gpu")
    AGENT_METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    agent_metadata: bytes
    address: int
    gpu: int
    def __init__(self, agent_metadata: _Optional[bytes] = ..., address: _Optional[int] = ..., gpu: _Optional[int] = ...) -> None: ...
