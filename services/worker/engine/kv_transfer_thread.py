"""A thread of each rank, which packs and unpacks state for the front while the rank's steps go on."""

import contextlib
import socket
import threading
from typing import TYPE_CHECKING

from trunkline.worker.engine.framing import LENGTH, decoder, frame
from trunkline.worker.execution.kv_transfer.messages import CopyResult, Pack, Unpack

if TYPE_CHECKING:
    from trunkline.worker.execution.kv_transfer.copier import KVCopier


def start_mover(kv_copier: "KVCopier", front: socket.socket) -> None:
    threading.Thread(target=_serve, args=(kv_copier, front), name="mover", daemon=True).start()


def _serve(kv_copier: "KVCopier", front: socket.socket) -> None:
    orders = decoder(Pack | Unpack)
    with front, contextlib.suppress(ConnectionError):
        while True:
            [length] = LENGTH.unpack(_receive(front, LENGTH.size))
            front.sendall(frame(_obey(kv_copier, orders.decode(_receive(front, length)))))


def _obey(kv_copier: "KVCopier", order: Pack | Unpack) -> CopyResult:
    try:
        if isinstance(order, Pack):
            return CopyResult(kv_copier.pack(order))
        kv_copier.unpack(order)
        return CopyResult()
    except Exception as error:  # It fails one transfer, and no request.
        return CopyResult(problem=f"{type(error).__name__}: {error}")


def _receive(front: socket.socket, size: int) -> bytes:
    """In one call where it can, since each takes the interpreter lock from the engine."""
    data = b""
    while len(data) < size:
        if not (more := front.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data
