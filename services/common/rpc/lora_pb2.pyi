from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LoraAdapter(_message.Message):
    __slots__ = ("id", "path")
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    id: str
    path: str
    def __init__(self, id: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class LoadLoraRequest(_message.Message):
    __slots__ = ("path", "id")
    PATH_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    path: str
    id: str
    def __init__(self, path: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class UnloadLorasRequest(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class UnloadLorasReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerLoras(_message.Message):
    __slots__ = ("ids", "initial", "max_loaded")
    class InitialEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LoraAdapter
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LoraAdapter, _Mapping]] = ...) -> None: ...
    IDS_FIELD_NUMBER: _ClassVar[int]
    INITIAL_FIELD_NUMBER: _ClassVar[int]
    MAX_LOADED_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    initial: _containers.MessageMap[str, LoraAdapter]
    max_loaded: int
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., initial: _Optional[_Mapping[str, LoraAdapter]] = ..., max_loaded: _Optional[int] = ...) -> None: ...

class RouterLoras(_message.Message):
    __slots__ = ("serial", "unnamed_ids", "samples", "output_tokens")
    class SamplesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class OutputTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    UNNAMED_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    serial: int
    unnamed_ids: _containers.RepeatedScalarFieldContainer[str]
    samples: _containers.ScalarMap[str, int]
    output_tokens: _containers.ScalarMap[str, int]
    def __init__(self, serial: _Optional[int] = ..., unnamed_ids: _Optional[_Iterable[str]] = ..., samples: _Optional[_Mapping[str, int]] = ..., output_tokens: _Optional[_Mapping[str, int]] = ...) -> None: ...
