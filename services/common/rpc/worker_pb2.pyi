from trunkline.common.rpc import images_pb2 as _images_pb2
from trunkline.common.rpc import lora_pb2 as _lora_pb2
from trunkline.common.rpc import rollouts_pb2 as _rollouts_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FinishKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_KIND_UNSPECIFIED: _ClassVar[FinishKind]
    FINISH_KIND_STOP: _ClassVar[FinishKind]
    FINISH_KIND_LENGTH: _ClassVar[FinishKind]
    FINISH_KIND_ABORT: _ClassVar[FinishKind]
FINISH_KIND_UNSPECIFIED: FinishKind
FINISH_KIND_STOP: FinishKind
FINISH_KIND_LENGTH: FinishKind
FINISH_KIND_ABORT: FinishKind

class WorkerInput(_message.Message):
    __slots__ = ("submit", "abort")
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    submit: _containers.RepeatedCompositeFieldContainer[Sequence]
    abort: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, submit: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., abort: _Optional[_Iterable[int]] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("handle", "request_id", "prompt_ids", "output_ids", "sampling", "logprobs", "routed_experts_start", "cache_salt", "lora_id", "priority", "grammar", "dp_rank", "reported_routed_experts", "indexer_topk_start", "routes_weights_id", "prefill", "peer", "request_key", "request_size", "captures", "traceparent", "images", "image_source")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_START_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LORA_ID_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    REPORTED_ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_START_FIELD_NUMBER: _ClassVar[int]
    ROUTES_WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_SIZE_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    request_id: str
    prompt_ids: bytes
    output_ids: bytes
    sampling: Sampling
    logprobs: LogprobOptions
    routed_experts_start: int
    cache_salt: str
    lora_id: str
    priority: int
    grammar: str
    dp_rank: int
    reported_routed_experts: bytes
    indexer_topk_start: int
    routes_weights_id: str
    prefill: PrefillPartner
    peer: PeerPrefix
    request_key: int
    request_size: int
    captures: _containers.RepeatedCompositeFieldContainer[Rows]
    traceparent: str
    images: _containers.RepeatedCompositeFieldContainer[_images_pb2.Image]
    image_source: str
    def __init__(self, handle: _Optional[int] = ..., request_id: _Optional[str] = ..., prompt_ids: _Optional[bytes] = ..., output_ids: _Optional[bytes] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., logprobs: _Optional[_Union[LogprobOptions, _Mapping]] = ..., routed_experts_start: _Optional[int] = ..., cache_salt: _Optional[str] = ..., lora_id: _Optional[str] = ..., priority: _Optional[int] = ..., grammar: _Optional[str] = ..., dp_rank: _Optional[int] = ..., reported_routed_experts: _Optional[bytes] = ..., indexer_topk_start: _Optional[int] = ..., routes_weights_id: _Optional[str] = ..., prefill: _Optional[_Union[PrefillPartner, _Mapping]] = ..., peer: _Optional[_Union[PeerPrefix, _Mapping]] = ..., request_key: _Optional[int] = ..., request_size: _Optional[int] = ..., captures: _Optional[_Iterable[_Union[Rows, _Mapping]]] = ..., traceparent: _Optional[str] = ..., images: _Optional[_Iterable[_Union[_images_pb2.Image, _Mapping]]] = ..., image_source: _Optional[str] = ...) -> None: ...

class PeerPrefix(_message.Message):
    __slots__ = ("worker_id", "address", "tokens")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    address: str
    tokens: int
    def __init__(self, worker_id: _Optional[str] = ..., address: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class PrefillPartner(_message.Message):
    __slots__ = ("worker_id", "address", "threshold")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    address: str
    threshold: int
    def __init__(self, worker_id: _Optional[str] = ..., address: _Optional[str] = ..., threshold: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "seed", "sample_index", "stop_token_ids", "ignore_eos")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_INDEX_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    seed: int
    sample_index: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    ignore_eos: bool
    def __init__(self, max_new_tokens: _Optional[int] = ..., min_new_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., seed: _Optional[int] = ..., sample_index: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: _Optional[bool] = ...) -> None: ...

class LogprobOptions(_message.Message):
    __slots__ = ("prompt_start", "top_count", "probe_ids", "as_sampled", "with_support")
    PROMPT_START_FIELD_NUMBER: _ClassVar[int]
    TOP_COUNT_FIELD_NUMBER: _ClassVar[int]
    PROBE_IDS_FIELD_NUMBER: _ClassVar[int]
    AS_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    WITH_SUPPORT_FIELD_NUMBER: _ClassVar[int]
    prompt_start: int
    top_count: int
    probe_ids: _containers.RepeatedScalarFieldContainer[int]
    as_sampled: bool
    with_support: bool
    def __init__(self, prompt_start: _Optional[int] = ..., top_count: _Optional[int] = ..., probe_ids: _Optional[_Iterable[int]] = ..., as_sampled: _Optional[bool] = ..., with_support: _Optional[bool] = ...) -> None: ...

class WorkerOutput(_message.Message):
    __slots__ = ("handles", "token_ids", "updates")
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    updates: _containers.RepeatedCompositeFieldContainer[SequenceUpdate]
    def __init__(self, handles: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., updates: _Optional[_Iterable[_Union[SequenceUpdate, _Mapping]]] = ...) -> None: ...

class SequenceUpdate(_message.Message):
    __slots__ = ("handle", "cached_tokens", "loaded_tokens", "logprobs", "routed_experts", "finish", "queue_seconds", "dp_rank", "indexer_topk", "weights", "drafts", "captures")
    class LoadedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOADED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    handle: int
    cached_tokens: int
    loaded_tokens: _containers.ScalarMap[str, int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    routed_experts: Rows
    finish: Finish
    queue_seconds: float
    dp_rank: int
    indexer_topk: Rows
    weights: _rollouts_pb2.WeightsTag
    drafts: DraftOutcome
    captures: _containers.RepeatedCompositeFieldContainer[Rows]
    def __init__(self, handle: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., loaded_tokens: _Optional[_Mapping[str, int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., routed_experts: _Optional[_Union[Rows, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., queue_seconds: _Optional[float] = ..., dp_rank: _Optional[int] = ..., indexer_topk: _Optional[_Union[Rows, _Mapping]] = ..., weights: _Optional[_Union[_rollouts_pb2.WeightsTag, _Mapping]] = ..., drafts: _Optional[_Union[DraftOutcome, _Mapping]] = ..., captures: _Optional[_Iterable[_Union[Rows, _Mapping]]] = ...) -> None: ...

class DraftOutcome(_message.Message):
    __slots__ = ("proposed", "accepted")
    PROPOSED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    proposed: int
    accepted: int
    def __init__(self, proposed: _Optional[int] = ..., accepted: _Optional[int] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("start", "chosen", "top_ids", "top", "probed", "support")
    START_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    PROBED_FIELD_NUMBER: _ClassVar[int]
    SUPPORT_FIELD_NUMBER: _ClassVar[int]
    start: int
    chosen: _containers.RepeatedScalarFieldContainer[float]
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top: _containers.RepeatedScalarFieldContainer[float]
    probed: _containers.RepeatedScalarFieldContainer[float]
    support: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, start: _Optional[int] = ..., chosen: _Optional[_Iterable[float]] = ..., top_ids: _Optional[_Iterable[int]] = ..., top: _Optional[_Iterable[float]] = ..., probed: _Optional[_Iterable[float]] = ..., support: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("start", "count", "row_shape", "value_bytes", "values", "name")
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ROW_SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    start: int
    count: int
    row_shape: _containers.RepeatedScalarFieldContainer[int]
    value_bytes: int
    values: bytes
    name: str
    def __init__(self, start: _Optional[int] = ..., count: _Optional[int] = ..., row_shape: _Optional[_Iterable[int]] = ..., value_bytes: _Optional[int] = ..., values: _Optional[bytes] = ..., name: _Optional[str] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("kind", "matched_token", "message", "status_code", "preemptions")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MATCHED_TOKEN_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STATUS_CODE_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    kind: FinishKind
    matched_token: int
    message: str
    status_code: int
    preemptions: int
    def __init__(self, kind: _Optional[_Union[FinishKind, str]] = ..., matched_token: _Optional[int] = ..., message: _Optional[str] = ..., status_code: _Optional[int] = ..., preemptions: _Optional[int] = ...) -> None: ...

class DescribeWorkerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerDescription(_message.Message):
    __slots__ = ("worker_id", "model", "settings_json", "kernels", "engines", "max_queued", "rollout", "disaggregation_mode", "peer_cache_key", "device_name", "expert_balance", "moved_experts", "loras")
    class KernelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ExpertBalanceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    DISAGGREGATION_MODE_FIELD_NUMBER: _ClassVar[int]
    PEER_CACHE_KEY_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    EXPERT_BALANCE_FIELD_NUMBER: _ClassVar[int]
    MOVED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    model: ModelDescription
    settings_json: str
    kernels: _containers.ScalarMap[str, str]
    engines: _containers.RepeatedCompositeFieldContainer[EngineState]
    max_queued: int
    rollout: _rollouts_pb2.WorkerRollout
    disaggregation_mode: str
    peer_cache_key: str
    device_name: str
    expert_balance: _containers.ScalarMap[int, float]
    moved_experts: int
    loras: _lora_pb2.WorkerLoras
    def __init__(self, worker_id: _Optional[str] = ..., model: _Optional[_Union[ModelDescription, _Mapping]] = ..., settings_json: _Optional[str] = ..., kernels: _Optional[_Mapping[str, str]] = ..., engines: _Optional[_Iterable[_Union[EngineState, _Mapping]]] = ..., max_queued: _Optional[int] = ..., rollout: _Optional[_Union[_rollouts_pb2.WorkerRollout, _Mapping]] = ..., disaggregation_mode: _Optional[str] = ..., peer_cache_key: _Optional[str] = ..., device_name: _Optional[str] = ..., expert_balance: _Optional[_Mapping[int, float]] = ..., moved_experts: _Optional[int] = ..., loras: _Optional[_Union[_lora_pb2.WorkerLoras, _Mapping]] = ...) -> None: ...

class ModelDescription(_message.Message):
    __slots__ = ("model_type", "architectures", "vocab_size", "max_sequence_length", "eos_token_ids", "sampling_defaults", "routed_experts_row_shape", "weight_version", "page_size", "indexer_topk_row_shape", "captures", "image_input")
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MODEL_TYPE_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURES_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_ROW_SHAPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_ROW_SHAPE_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_INPUT_FIELD_NUMBER: _ClassVar[int]
    model_type: str
    architectures: _containers.RepeatedScalarFieldContainer[str]
    vocab_size: int
    max_sequence_length: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling_defaults: _containers.ScalarMap[str, float]
    routed_experts_row_shape: _containers.RepeatedScalarFieldContainer[int]
    weight_version: str
    page_size: int
    indexer_topk_row_shape: _containers.RepeatedScalarFieldContainer[int]
    captures: _containers.RepeatedCompositeFieldContainer[Rows]
    image_input: _images_pb2.ImageInput
    def __init__(self, model_type: _Optional[str] = ..., architectures: _Optional[_Iterable[str]] = ..., vocab_size: _Optional[int] = ..., max_sequence_length: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., routed_experts_row_shape: _Optional[_Iterable[int]] = ..., weight_version: _Optional[str] = ..., page_size: _Optional[int] = ..., indexer_topk_row_shape: _Optional[_Iterable[int]] = ..., captures: _Optional[_Iterable[_Union[Rows, _Mapping]]] = ..., image_input: _Optional[_Union[_images_pb2.ImageInput, _Mapping]] = ...) -> None: ...

class EngineState(_message.Message):
    __slots__ = ("pools", "running", "waiting", "max_running", "token_capacity", "weight_bytes", "cache_bytes", "generation_throughput", "preemptions", "decode_steps", "decode_tokens", "decode_distinct_experts", "steps", "verifications", "proposed_drafts", "accepted_drafts", "host_pools", "decode_selected_entries", "decode_missed_entries")
    POOLS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    TOKEN_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_THROUGHPUT_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    DECODE_STEPS_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODE_DISTINCT_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    VERIFICATIONS_FIELD_NUMBER: _ClassVar[int]
    PROPOSED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    HOST_POOLS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SELECTED_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    DECODE_MISSED_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.RepeatedCompositeFieldContainer[PoolState]
    running: int
    waiting: int
    max_running: int
    token_capacity: int
    weight_bytes: int
    cache_bytes: int
    generation_throughput: float
    preemptions: int
    decode_steps: int
    decode_tokens: int
    decode_distinct_experts: float
    steps: int
    verifications: int
    proposed_drafts: int
    accepted_drafts: int
    host_pools: _containers.RepeatedCompositeFieldContainer[PoolState]
    decode_selected_entries: int
    decode_missed_entries: int
    def __init__(self, pools: _Optional[_Iterable[_Union[PoolState, _Mapping]]] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., max_running: _Optional[int] = ..., token_capacity: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., generation_throughput: _Optional[float] = ..., preemptions: _Optional[int] = ..., decode_steps: _Optional[int] = ..., decode_tokens: _Optional[int] = ..., decode_distinct_experts: _Optional[float] = ..., steps: _Optional[int] = ..., verifications: _Optional[int] = ..., proposed_drafts: _Optional[int] = ..., accepted_drafts: _Optional[int] = ..., host_pools: _Optional[_Iterable[_Union[PoolState, _Mapping]]] = ..., decode_selected_entries: _Optional[int] = ..., decode_missed_entries: _Optional[int] = ...) -> None: ...

class PoolState(_message.Message):
    __slots__ = ("name", "page_tokens", "total", "free", "cached", "in_use")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    name: str
    page_tokens: int
    total: int
    free: int
    cached: int
    in_use: int
    def __init__(self, name: _Optional[str] = ..., page_tokens: _Optional[int] = ..., total: _Optional[int] = ..., free: _Optional[int] = ..., cached: _Optional[int] = ..., in_use: _Optional[int] = ...) -> None: ...

class GetExpertLoadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExpertLoad(_message.Message):
    __slots__ = ("layers", "experts", "tokens")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedScalarFieldContainer[int]
    experts: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, layers: _Optional[_Iterable[int]] = ..., experts: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class FlushCacheRequest(_message.Message):
    __slots__ = ("timeout_seconds",)
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    timeout_seconds: float
    def __init__(self, timeout_seconds: _Optional[float] = ...) -> None: ...

class FlushCacheReply(_message.Message):
    __slots__ = ("flushed",)
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    flushed: bool
    def __init__(self, flushed: _Optional[bool] = ...) -> None: ...

class StartProfileRequest(_message.Message):
    __slots__ = ("output_dir", "prefix", "skip_steps", "num_steps", "cpu", "gpu", "with_stack", "record_shapes")
    OUTPUT_DIR_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    SKIP_STEPS_FIELD_NUMBER: _ClassVar[int]
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    WITH_STACK_FIELD_NUMBER: _ClassVar[int]
    RECORD_SHAPES_FIELD_NUMBER: _ClassVar[int]
    output_dir: str
    prefix: str
    skip_steps: int
    num_steps: int
    cpu: bool
    gpu: bool
    with_stack: bool
    record_shapes: bool
    def __init__(self, output_dir: _Optional[str] = ..., prefix: _Optional[str] = ..., skip_steps: _Optional[int] = ..., num_steps: _Optional[int] = ..., cpu: _Optional[bool] = ..., gpu: _Optional[bool] = ..., with_stack: _Optional[bool] = ..., record_shapes: _Optional[bool] = ...) -> None: ...

class StopProfileRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ProfileReply(_message.Message):
    __slots__ = ("files",)
    FILES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, files: _Optional[_Iterable[str]] = ...) -> None: ...
