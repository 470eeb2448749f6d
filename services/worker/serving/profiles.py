"""The front's side of profiling: one profile at a time, over every rank."""

import asyncio
import logging
import re
import tempfile
from datetime import datetime
from pathlib import Path

from trunkline.common.rpc.worker_pb2 import StartProfileRequest
from trunkline.worker.engine.messages import ProfileEnded, StartProfile, StopProfile
from trunkline.worker.serving.supervisor import Supervisor

logger = logging.getLogger(__name__)


class ProfileError(Exception):
    pass


class Profiles:
    def __init__(self, node: Supervisor) -> None:
        self._node = node
        self._endings: list[asyncio.Future[ProfileEnded]] = []  # By replica.

    def start(self, request: StartProfileRequest) -> list[str]:
        if self._is_running():
            raise ProfileError("a profile is running already")
        if not re.fullmatch(r"[A-Za-z0-9._=+-]{0,128}", request.prefix):
            raise ProfileError("the prefix may have up to 128 letters, digits and characters of ._=+-")
        stem = _writable(request.output_dir) / f"{request.prefix or 'trunkline'}-{datetime.now():%Y%m%d-%H%M%S-%f}"
        options = request.skip_steps, request.num_steps, request.cpu, request.gpu
        everyone = []
        for replica, leader in enumerate(self._node.leaders):
            files = [f"{stem}-DP-{replica}-TP-{rank}.trace.json.gz" for rank in range(self._node.settings.tp_size)]
            leader.send(StartProfile(files, *options, request.with_stack, request.record_shapes))
            everyone += files
        self._endings = [asyncio.get_running_loop().create_future() for _ in self._node.leaders]
        return everyone

    async def stop(self) -> list[str]:
        if not self._is_running():
            raise ProfileError("no profile is running")
        for leader in self._node.leaders:
            leader.send(StopProfile())
        endings = await asyncio.shield(asyncio.gather(*self._endings))
        if problems := [ending.problem for ending in endings if ending.problem]:
            raise ProfileError(problems[0])
        return [file for ending in endings for file in ending.files]

    def note_end(self, replica: int, ending: ProfileEnded) -> None:
        if ending.problem:
            logger.warning("The profile has failed: %r", ending.problem)
        else:
            logger.info("The profile has ended, with the traces %r", ending.files)
        self._endings[replica].set_result(ending)

    def _is_running(self) -> bool:
        return not all(ending.done() for ending in self._endings)


def _writable(output_dir: str) -> Path:
    try:
        folder = Path(output_dir or tempfile.gettempdir()).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise ProfileError(f"cannot write to output_dir: {error}") from error
    return folder
