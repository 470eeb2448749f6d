"""The frontend's side of profiling: one profile at a time, over every rank."""

import asyncio
import logging
import re
import tempfile
from datetime import datetime
from pathlib import Path

import grpc

from trunkline.common.grpc_support import Context
from trunkline.common.rpc.worker_pb2 import ProfileReply, StartProfileRequest, StopProfileRequest
from trunkline.common.rpc.worker_pb2_grpc import WorkerServicer
from trunkline.worker.engine.messages import ProfileEnded, StartProfile, StopProfile
from trunkline.worker.serving.engine_client import EngineClient

_REFUSED = grpc.StatusCode.FAILED_PRECONDITION

logger = logging.getLogger(__name__)


class ProfileService(WorkerServicer):
    """The profiling calls of `WorkerService`."""

    def __init__(self, client: EngineClient) -> None:
        self._client, self._replicas = client, range(client.settings.dp_size)
        client.subscribe(ProfileEnded, self._on_end)
        self._endings: list[asyncio.Future[ProfileEnded]] = []  # By replica.

    async def StartProfile(self, request: StartProfileRequest, context: Context) -> ProfileReply:
        if self._is_running():
            await context.abort(_REFUSED, "a profile is running already")
        if not re.fullmatch(r"[A-Za-z0-9._=+-]{0,128}", request.prefix):
            await context.abort(_REFUSED, "the prefix may have up to 128 letters, digits and characters of ._=+-")
        try:
            folder = Path(request.output_dir or tempfile.gettempdir()).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            await context.abort(_REFUSED, f"cannot write to output_dir: {error}")
        stem = folder / f"{request.prefix or 'trunkline'}-{datetime.now():%Y%m%d-%H%M%S-%f}"
        options = {name: getattr(request, name) for name in ("cpu", "gpu", "with_stack", "record_shapes")}
        settings, all_files = self._client.settings, []
        stages = [f"-PP-{stage}" for stage in range(settings.pp_size)] if settings.pp_size > 1 else [""]
        ranks = range(settings.tp_size)
        for replica in self._replicas:
            files = [f"{stem}-DP-{replica}{stage}-TP-{rank}.trace.json.gz" for stage in stages for rank in ranks]
            self._client.send(replica, StartProfile(files, request.skip_steps, request.num_steps, options))
            all_files += files
        self._endings = [asyncio.get_running_loop().create_future() for _ in self._replicas]
        return ProfileReply(files=all_files)

    async def StopProfile(self, request: StopProfileRequest, context: Context) -> ProfileReply:
        if not self._is_running():
            await context.abort(_REFUSED, "no profile is running")
        for replica in self._replicas:
            self._client.send(replica, StopProfile())
        endings = await asyncio.shield(asyncio.gather(*self._endings))
        if errors := [ending.error for ending in endings if ending.error]:
            await context.abort(_REFUSED, errors[0])
        return ProfileReply(files=[file for ending in endings for file in ending.files])

    def _on_end(self, replica: int, ending: ProfileEnded) -> None:
        if ending.error:
            logger.warning("The profile has failed: %r", ending.error)
        else:
            logger.info("The profile has ended, with the traces %r", ending.files)
        self._endings[replica].set_result(ending)

    def _is_running(self) -> bool:
        return not all(ending.done() for ending in self._endings)
