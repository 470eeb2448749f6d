from trunkline.common.rpc import rollouts_pb2 as _rollouts_pb2
from trunkline.common.rpc import tokenizer_pb2 as _tokenizer_pb2
from trunkline.common.rpc import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DetokenizerInput(_message.Message):
    __slots__ = ("worker_address", "worker_id", "submit", "abort")
    WORKER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    worker_address: str
    worker_id: str
    submit: _containers.RepeatedCompositeFieldContainer[Submission]
    abort: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, worker_address: _Optional[str] = ..., worker_id: _Optional[str] = ..., submit: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., abort: _Optional[_Iterable[int]] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("sequence", "text", "group", "routed_experts_tail", "markup", "indexer_topk_tail", "capture_tails")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_TAIL_FIELD_NUMBER: _ClassVar[int]
    MARKUP_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_TAIL_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_TAILS_FIELD_NUMBER: _ClassVar[int]
    sequence: _worker_pb2.Sequence
    text: TextOptions
    group: int
    routed_experts_tail: bytes
    markup: Markup
    indexer_topk_tail: bytes
    capture_tails: _containers.RepeatedCompositeFieldContainer[EncodedRows]
    def __init__(self, sequence: _Optional[_Union[_worker_pb2.Sequence, _Mapping]] = ..., text: _Optional[_Union[TextOptions, _Mapping]] = ..., group: _Optional[int] = ..., routed_experts_tail: _Optional[bytes] = ..., markup: _Optional[_Union[Markup, _Mapping]] = ..., indexer_topk_tail: _Optional[bytes] = ..., capture_tails: _Optional[_Iterable[_Union[EncodedRows, _Mapping]]] = ...) -> None: ...

class Markup(_message.Message):
    __slots__ = ("reasoning_parser", "tool_call_parser", "opening", "separates_reasoning", "parameter_types_json", "single_call")
    REASONING_PARSER_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_PARSER_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    SEPARATES_REASONING_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_TYPES_JSON_FIELD_NUMBER: _ClassVar[int]
    SINGLE_CALL_FIELD_NUMBER: _ClassVar[int]
    reasoning_parser: str
    tool_call_parser: str
    opening: _tokenizer_pb2.Opening
    separates_reasoning: bool
    parameter_types_json: bytes
    single_call: bool
    def __init__(self, reasoning_parser: _Optional[str] = ..., tool_call_parser: _Optional[str] = ..., opening: _Optional[_Union[_tokenizer_pb2.Opening, str]] = ..., separates_reasoning: _Optional[bool] = ..., parameter_types_json: _Optional[bytes] = ..., single_call: _Optional[bool] = ...) -> None: ...

class TextOptions(_message.Message):
    __slots__ = ("stop_strings", "stop_patterns", "keep_stop", "skip_special_tokens", "spell_logprobs", "starts_reply")
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    STOP_PATTERNS_FIELD_NUMBER: _ClassVar[int]
    KEEP_STOP_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPELL_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    STARTS_REPLY_FIELD_NUMBER: _ClassVar[int]
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    stop_patterns: _containers.RepeatedScalarFieldContainer[str]
    keep_stop: bool
    skip_special_tokens: bool
    spell_logprobs: bool
    starts_reply: bool
    def __init__(self, stop_strings: _Optional[_Iterable[str]] = ..., stop_patterns: _Optional[_Iterable[str]] = ..., keep_stop: _Optional[bool] = ..., skip_special_tokens: _Optional[bool] = ..., spell_logprobs: _Optional[bool] = ..., starts_reply: _Optional[bool] = ...) -> None: ...

class DetokenizerOutput(_message.Message):
    __slots__ = ("handles", "token_ids", "texts", "updates", "ends", "asides")
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    ASIDES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    updates: _containers.RepeatedCompositeFieldContainer[SampleUpdate]
    ends: _containers.RepeatedCompositeFieldContainer[SampleEnd]
    asides: _containers.RepeatedCompositeFieldContainer[Aside]
    def __init__(self, handles: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[str]] = ..., updates: _Optional[_Iterable[_Union[SampleUpdate, _Mapping]]] = ..., ends: _Optional[_Iterable[_Union[SampleEnd, _Mapping]]] = ..., asides: _Optional[_Iterable[_Union[Aside, _Mapping]]] = ...) -> None: ...

class Aside(_message.Message):
    __slots__ = ("row", "reasoning", "calls", "reasoning_tokens")
    ROW_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    row: int
    reasoning: str
    calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    reasoning_tokens: int
    def __init__(self, row: _Optional[int] = ..., reasoning: _Optional[str] = ..., calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., reasoning_tokens: _Optional[int] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("name", "arguments")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    arguments: str
    def __init__(self, name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class SampleUpdate(_message.Message):
    __slots__ = ("handle", "cached_tokens", "logprobs", "spellings", "routed_experts", "queue_seconds", "loaded_tokens", "dp_rank", "indexer_topk", "weights", "drafts", "captures")
    class LoadedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SPELLINGS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOADED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    handle: int
    cached_tokens: int
    logprobs: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Logprobs]
    spellings: _containers.RepeatedCompositeFieldContainer[Spelling]
    routed_experts: EncodedRows
    queue_seconds: float
    loaded_tokens: _containers.ScalarMap[str, int]
    dp_rank: int
    indexer_topk: EncodedRows
    weights: _rollouts_pb2.WeightsTag
    drafts: _worker_pb2.DraftOutcome
    captures: _containers.RepeatedCompositeFieldContainer[EncodedRows]
    def __init__(self, handle: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., logprobs: _Optional[_Iterable[_Union[_worker_pb2.Logprobs, _Mapping]]] = ..., spellings: _Optional[_Iterable[_Union[Spelling, _Mapping]]] = ..., routed_experts: _Optional[_Union[EncodedRows, _Mapping]] = ..., queue_seconds: _Optional[float] = ..., loaded_tokens: _Optional[_Mapping[str, int]] = ..., dp_rank: _Optional[int] = ..., indexer_topk: _Optional[_Union[EncodedRows, _Mapping]] = ..., weights: _Optional[_Union[_rollouts_pb2.WeightsTag, _Mapping]] = ..., drafts: _Optional[_Union[_worker_pb2.DraftOutcome, _Mapping]] = ..., captures: _Optional[_Iterable[_Union[EncodedRows, _Mapping]]] = ...) -> None: ...

class Spelling(_message.Message):
    __slots__ = ("token_id", "utf8", "skipped")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    UTF8_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    utf8: bytes
    skipped: bool
    def __init__(self, token_id: _Optional[int] = ..., utf8: _Optional[bytes] = ..., skipped: _Optional[bool] = ...) -> None: ...

class EncodedRows(_message.Message):
    __slots__ = ("count", "base64", "name")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    BASE64_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    count: int
    base64: bytes
    name: str
    def __init__(self, count: _Optional[int] = ..., base64: _Optional[bytes] = ..., name: _Optional[str] = ...) -> None: ...

class SampleEnd(_message.Message):
    __slots__ = ("handle", "finish", "matched_text", "text", "aside")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    MATCHED_TEXT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    finish: _worker_pb2.Finish
    matched_text: str
    text: str
    aside: Aside
    def __init__(self, handle: _Optional[int] = ..., finish: _Optional[_Union[_worker_pb2.Finish, _Mapping]] = ..., matched_text: _Optional[str] = ..., text: _Optional[str] = ..., aside: _Optional[_Union[Aside, _Mapping]] = ...) -> None: ...
