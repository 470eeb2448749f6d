from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Image(_message.Message):
    __slots__ = ("start", "rows", "columns", "digest")
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    start: int
    rows: int
    columns: int
    digest: bytes
    def __init__(self, start: _Optional[int] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class ImageInput(_message.Message):
    __slots__ = ("token_id", "token_side")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SIDE_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    token_side: int
    def __init__(self, token_id: _Optional[int] = ..., token_side: _Optional[int] = ...) -> None: ...

class PixelsWanted(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    def __init__(self, digest: _Optional[bytes] = ...) -> None: ...

class PixelPiece(_message.Message):
    __slots__ = ("source", "digest", "content", "is_last", "error")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    source: str
    digest: bytes
    content: bytes
    is_last: bool
    error: str
    def __init__(self, source: _Optional[str] = ..., digest: _Optional[bytes] = ..., content: _Optional[bytes] = ..., is_last: _Optional[bool] = ..., error: _Optional[str] = ...) -> None: ...
