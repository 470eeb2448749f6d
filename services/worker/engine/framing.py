"""Messages between a worker's processes are length-prefixed msgpack. Nothing is pickled."""

import struct
from typing import Any

import msgspec
import numpy as np

LENGTH = struct.Struct("<Q")


def _pack_array(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(kind: type, packed: Any) -> np.ndarray:
    dtype, shape, values = packed
    return np.frombuffer(values, dtype).reshape(shape)


_encoder = msgspec.msgpack.Encoder(enc_hook=_pack_array)


def frame(message: msgspec.Struct) -> bytes:
    body = _encoder.encode(message)
    return LENGTH.pack(len(body)) + body


def decoder(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds, dec_hook=_unpack_array)
