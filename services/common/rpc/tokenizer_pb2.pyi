from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Opening(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPENING_ANSWER: _ClassVar[Opening]
    OPENING_UNDECIDED: _ClassVar[Opening]
    OPENING_REASONING: _ClassVar[Opening]
OPENING_ANSWER: Opening
OPENING_UNDECIDED: Opening
OPENING_REASONING: Opening

class EncodeRequest(_message.Message):
    __slots__ = ("texts", "conversation", "prompt_ends", "max_tokens", "request_id", "omit_special_tokens", "keep_last_tokens", "traceparent")
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_ENDS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    OMIT_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEEP_LAST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    texts: Texts
    conversation: Conversation
    prompt_ends: PromptEnds
    max_tokens: int
    request_id: str
    omit_special_tokens: bool
    keep_last_tokens: int
    traceparent: str
    def __init__(self, texts: _Optional[_Union[Texts, _Mapping]] = ..., conversation: _Optional[_Union[Conversation, _Mapping]] = ..., prompt_ends: _Optional[_Union[PromptEnds, _Mapping]] = ..., max_tokens: _Optional[int] = ..., request_id: _Optional[str] = ..., omit_special_tokens: _Optional[bool] = ..., keep_last_tokens: _Optional[int] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Texts(_message.Message):
    __slots__ = ("texts",)
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, texts: _Optional[_Iterable[str]] = ...) -> None: ...

class PromptEnds(_message.Message):
    __slots__ = ("ids", "start_turns")
    IDS_FIELD_NUMBER: _ClassVar[int]
    START_TURNS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[bytes]
    start_turns: bool
    def __init__(self, ids: _Optional[_Iterable[bytes]] = ..., start_turns: _Optional[bool] = ...) -> None: ...

class Conversation(_message.Message):
    __slots__ = ("messages_json", "template_arguments_json", "continue_final_message", "tools_json", "omit_generation_prompt", "add_special_tokens", "image_marker", "image_token_id", "task", "wants_json_object", "response_schema_json")
    MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_ARGUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    OMIT_GENERATION_PROMPT_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_MARKER_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    WANTS_JSON_OBJECT_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_SCHEMA_JSON_FIELD_NUMBER: _ClassVar[int]
    messages_json: bytes
    template_arguments_json: bytes
    continue_final_message: bool
    tools_json: bytes
    omit_generation_prompt: bool
    add_special_tokens: bool
    image_marker: str
    image_token_id: int
    task: str
    wants_json_object: bool
    response_schema_json: bytes
    def __init__(self, messages_json: _Optional[bytes] = ..., template_arguments_json: _Optional[bytes] = ..., continue_final_message: _Optional[bool] = ..., tools_json: _Optional[bytes] = ..., omit_generation_prompt: _Optional[bool] = ..., add_special_tokens: _Optional[bool] = ..., image_marker: _Optional[str] = ..., image_token_id: _Optional[int] = ..., task: _Optional[str] = ..., wants_json_object: _Optional[bool] = ..., response_schema_json: _Optional[bytes] = ...) -> None: ...

class EncodeReply(_message.Message):
    __slots__ = ("prompts",)
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[EncodedPrompt]
    def __init__(self, prompts: _Optional[_Iterable[_Union[EncodedPrompt, _Mapping]]] = ...) -> None: ...

class EncodedPrompt(_message.Message):
    __slots__ = ("ids", "length", "opening", "image_order")
    IDS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ORDER_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    length: int
    opening: Opening
    image_order: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[bytes] = ..., length: _Optional[int] = ..., opening: _Optional[_Union[Opening, str]] = ..., image_order: _Optional[_Iterable[int]] = ...) -> None: ...

class FetchImageRequest(_message.Message):
    __slots__ = ("url",)
    URL_FIELD_NUMBER: _ClassVar[int]
    url: str
    def __init__(self, url: _Optional[str] = ...) -> None: ...

class FetchedImage(_message.Message):
    __slots__ = ("base64",)
    BASE64_FIELD_NUMBER: _ClassVar[int]
    base64: bytes
    def __init__(self, base64: _Optional[bytes] = ...) -> None: ...

class DecodeImageRequest(_message.Message):
    __slots__ = ("base64", "token_side", "rows", "columns")
    BASE64_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SIDE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    base64: bytes
    token_side: int
    rows: int
    columns: int
    def __init__(self, base64: _Optional[bytes] = ..., token_side: _Optional[int] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class DecodedImage(_message.Message):
    __slots__ = ("rows", "columns", "digest", "pixels")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    digest: bytes
    pixels: bytes
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ..., digest: _Optional[bytes] = ..., pixels: _Optional[bytes] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("ids", "skip_special_tokens")
    IDS_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[bytes]
    skip_special_tokens: bool
    def __init__(self, ids: _Optional[_Iterable[bytes]] = ..., skip_special_tokens: _Optional[bool] = ...) -> None: ...

class DecodeReply(_message.Message):
    __slots__ = ("texts",)
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, texts: _Optional[_Iterable[str]] = ...) -> None: ...

class Demands(_message.Message):
    __slots__ = ("field", "kind", "constraint", "tools_json", "requires_call", "required_function", "single_call", "opening")
    FIELD_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINT_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_CALL_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_FUNCTION_FIELD_NUMBER: _ClassVar[int]
    SINGLE_CALL_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    field: str
    kind: str
    constraint: str
    tools_json: bytes
    requires_call: bool
    required_function: str
    single_call: bool
    opening: Opening
    def __init__(self, field: _Optional[str] = ..., kind: _Optional[str] = ..., constraint: _Optional[str] = ..., tools_json: _Optional[bytes] = ..., requires_call: _Optional[bool] = ..., required_function: _Optional[str] = ..., single_call: _Optional[bool] = ..., opening: _Optional[_Union[Opening, str]] = ...) -> None: ...

class OutputPlan(_message.Message):
    __slots__ = ("grammar", "tool_call_parser", "parameter_types_json")
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_PARSER_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_TYPES_JSON_FIELD_NUMBER: _ClassVar[int]
    grammar: str
    tool_call_parser: str
    parameter_types_json: bytes
    def __init__(self, grammar: _Optional[str] = ..., tool_call_parser: _Optional[str] = ..., parameter_types_json: _Optional[bytes] = ...) -> None: ...

class DescribeTokenizerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TokenizerDescription(_message.Message):
    __slots__ = ("eos_token_ids", "bos_token_id", "reasoning_parser", "tool_call_parser")
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BOS_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    REASONING_PARSER_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_PARSER_FIELD_NUMBER: _ClassVar[int]
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bos_token_id: int
    reasoning_parser: str
    tool_call_parser: str
    def __init__(self, eos_token_ids: _Optional[_Iterable[int]] = ..., bos_token_id: _Optional[int] = ..., reasoning_parser: _Optional[str] = ..., tool_call_parser: _Optional[str] = ...) -> None: ...
