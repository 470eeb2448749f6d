"""The LoRA adapters that this worker holds: the gRPC service of lora.proto."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
from xxhash import xxh3_128

from trunkline.common.errors import StartupError
from trunkline.common.grpc_support import Context
from trunkline.common.model_files import LORA_FILES, locate_lora
from trunkline.common.rpc import lora_pb2 as pb
from trunkline.common.rpc.lora_pb2_grpc import LorasServicer
from trunkline.worker.execution.control_ops import LoadLora, UnloadLora
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.sequence_table import SequenceTable

logger = logging.getLogger(__name__)


class LoraService(LorasServicer):
    def __init__(self, client: EngineClient, sequences: SequenceTable) -> None:
        self._client, self._sequences = client, sequences
        self._held = sequences.lora_ids
        self._initial: dict[str, pb.LoraAdapter] = {}
        self._lock = asyncio.Lock()

    async def load_initial(self) -> None:
        for name, path in self._client.settings.initial_loras.items():
            try:
                self._initial[name] = await self._load(path)
            except StartupError as error:
                raise StartupError(f"--lora-paths cannot load {name!r}: {error}") from None

    def describe(self) -> pb.WorkerLoras | None:
        if not (settings := self._client.settings).serves_lora:
            return None
        return pb.WorkerLoras(ids=sorted(self._held), initial=self._initial, max_loaded=settings.max_loaded_loras)

    async def LoadLora(self, request: pb.LoadLoraRequest, context: Context) -> pb.LoraAdapter:
        """This and the next finish even if the caller goes, or the frontend would lose track of its ranks."""
        try:
            return await asyncio.shield(self._load(request.path, request.id))
        except StartupError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:1000])

    async def UnloadLoras(self, request: pb.UnloadLorasRequest, context: Context) -> pb.UnloadLorasReply:
        await asyncio.shield(self._unload(list(request.ids)))
        return pb.UnloadLorasReply()

    async def _load(self, path: str, wanted_id: str = "") -> pb.LoraAdapter:
        if wanted_id in self._held:
            return pb.LoraAdapter(id=wanted_id, path=path)
        folder = await asyncio.to_thread(locate_lora, path)
        lora_id = await asyncio.to_thread(content_id, folder)
        if wanted_id not in ("", lora_id):
            raise StartupError(f"the files in {path!r} have changed since the fleet loaded them")
        async with self._lock:
            if lora_id not in self._held:
                try:
                    await self._read(lora_id, folder)
                except StartupError:
                    await self._client.call(UnloadLora(lora_id))  # Some ranks may have it.
                    raise
                self._held.add(lora_id)
                logger.info("Loaded the adapter %s from %r", lora_id, path)
        return pb.LoraAdapter(id=lora_id, path=path)

    async def _read(self, lora_id: str, folder: Path) -> None:
        if error := (await self._client.call(LoadLora(lora_id, str(folder)))).error:
            raise StartupError(error)
        # Other weights under this id would be served with the KV cache of these.
        if await asyncio.to_thread(content_id, folder) != lora_id:
            raise StartupError(f"the files in {str(folder)!r} changed while they were read")

    async def _unload(self, ids: list[str]) -> None:
        async with self._lock:
            for lora_id in ids:
                if lora_id in self._held and not self._sequences.uses_lora(lora_id):
                    self._held.remove(lora_id)
                    await self._client.call(UnloadLora(lora_id))
                    logger.info("Freed the adapter %s", lora_id)


def content_id(folder: Path) -> str:
    """Covers every byte, since one step of training may change few of them."""
    digest = xxh3_128()
    new_digest: Callable[[], Any] = xxh3_128
    for path in (folder / name for name in LORA_FILES):
        try:
            if path.is_file():  # Dummy weights need no file.
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, new_digest).digest())
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()
