"""Stages and commits weight updates on one rank. It runs in the rank's control thread."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate
from trunkline.common.models.config import Config, read_config
from trunkline.common.models.families import changed_keys, read_vision
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.checker import WeightChecker, tensor_digest
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.checkpoints.shared_memory import map_gpu_memory, map_host_memory, tensors_in
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.execution import control_ops
from trunkline.worker.execution.control_ops import ControlResult, RankOp
from trunkline.worker.execution.memory_saver import WEIGHTS, MemorySaver
from trunkline.worker.models.vision.tower import PREFIX, VisionTower
from trunkline.worker.parallel.trainer_group import TrainerGroup
from trunkline.worker.quantization.registry import Quantization, read_quantization

_RELEASED = "The weights' memory is released; resume it first"

logger = logging.getLogger(__name__)


class _GroupLost(StartupError):
    pass


class WeightUpdater:
    def __init__(
        self,
        settings: Settings,
        config: Config,
        quantization: Quantization,
        weights: Weights,
        meta_weights: Weights,
        tower: VisionTower | None,
        memory_saver: MemorySaver,
        rank: int,
    ) -> None:
        self._settings, self._config, self._quantization = settings, config, quantization
        self._weights, self._memory_saver, self._rank = weights, memory_saver, rank
        self._reloader = Reloader(weights, meta_weights, head_is_optional=settings.drafts_are_optional)
        self._tower_names = frozenset(name for name in weights.expected_names if name.startswith(PREFIX))
        self._tower_weights = [*tower.weights.values()] if tower else []
        self._first_tower: list[bytes] | None = None  # Its digests, taken before an update first writes it.
        self._checker = WeightChecker(weights, optional=self._tower_names)
        self._total_tensors = len(weights.units(weights.expected_names))
        self._staged_names: list[str] = []
        self._files: list[list[bytes]] = []
        self._groups: dict[str, TrainerGroup] = {}
        self._device = weights.device
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # The current device is set per thread.

    def run(self, op: RankOp) -> ControlResult:
        """Raises only if an update fails halfway."""
        if isinstance(op, control_ops.Commit):
            return self._commit()
        try:
            names = self._prepare(op)
            if isinstance(op, control_ops.Stage):
                self._staged_names = names
            return ControlResult(staged_names=names, total_tensors=self._total_tensors)
        except StartupError as error:
            return ControlResult(str(error), lost_group=isinstance(error, _GroupLost))
        except Exception as error:
            logger.debug("%s failed", type(op).__name__, exc_info=True)
            return ControlResult(_first_line(error))

    def _commit(self) -> ControlResult:
        if not self._reloader.is_staged:
            return ControlResult("No update is staged")
        if WEIGHTS in self._memory_saver.released:
            return ControlResult(_RELEASED)
        self._checker.note_written(self._staged_names)
        if self._first_tower is None and not self._tower_names.isdisjoint(self._staged_names):
            self._first_tower = self._tower_digests()
        try:
            return ControlResult(awaited_tensor=self._reloader.commit())
        except Exception as error:
            raise StartupError(f"A weight update failed halfway: {_first_line(error)}") from error

    def _prepare(self, op: RankOp) -> list[str]:
        if not isinstance(op, control_ops.JoinGroup | control_ops.LeaveGroup | control_ops.CheckWeights):
            self._reloader.discard()
        match op:
            case control_ops.StageDisk(model_path):
                return self._stage_disk(locate(model_path, None, weights=True))
            case control_ops.AddFileChunk(starts_file, content):
                if starts_file or not self._files:
                    self._files.append([])
                self._files[-1].append(content)
            case control_ops.StageFiles():
                files, self._files = self._files, []
                return self._reloader.stage_tensors(_tensors_of(files))
            case control_ops.StageBroadcast():
                return self._reloader.stage_tensors(self._received(op))
            case control_ops.StageShared(headers, offsets, size, on_gpu, on_host):
                memory = map_gpu_memory(*on_gpu, size, self._device) if on_gpu else map_host_memory(*on_host, size)
                return self._reloader.stage_tensors(tensors_in(memory, headers, offsets), is_borrowed=True)
            case control_ops.JoinGroup():
                self._join(op)
            case control_ops.LeaveGroup(name):
                self._leave(name)
            case control_ops.CheckWeights(action):
                if WEIGHTS in self._memory_saver.released:
                    raise StartupError(_RELEASED)
                self._checker.run(action)
        return []

    def _stage_disk(self, folder: Path) -> list[str]:
        """A trainer of text may save no vision tower. A worker that joins late then keeps its own."""
        stored = list_tensors(folder)
        has_tower = not self._tower_names.isdisjoint(stored)
        self._require_same_model(folder, has_tower)
        if not has_tower and self._first_tower and self._first_tower != self._tower_digests():
            raise StartupError("The checkpoint lacks the vision tower, which it needs since an update has changed that")
        return self._reloader.stage_checkpoint(stored, kept=() if has_tower else self._tower_names)

    def _tower_digests(self) -> list[bytes]:
        if WEIGHTS in self._memory_saver.released:
            raise StartupError(_RELEASED)
        return [*map(tensor_digest, self._tower_weights)]

    def _require_same_model(self, folder: Path, has_tower: bool) -> None:
        """An update replaces only the weights, so it must give what a start from that checkpoint would."""
        settings = self._settings
        config = read_config(folder, json.loads(settings.json_model_override_args))
        keys = changed_keys(self._config, config)
        if not keys and has_tower and read_vision(config) != read_vision(self._config):
            keys = ["vision_config or mrope_section"]
        if not keys and read_quantization(folder, config, settings.quantization) != self._quantization:
            keys = ["quantization_config"]
        if keys:
            raise StartupError(f"The checkpoint's config has another {', '.join(keys)} than the model that is served")

    def _join(self, op: control_ops.JoinGroup) -> None:
        if op.backend == "nccl" and self._device.type != "cuda":
            raise StartupError("The backend nccl needs GPUs, and this worker runs on a CPU; use gloo")
        self._leave(name := op.group_name)
        place = op.first_rank + self._rank, op.world_size
        wait = self._settings.weight_update_timeout
        try:
            self._groups[name] = TrainerGroup(name, op.master, op.backend, *place, self._device, wait)
        except (RuntimeError, OSError) as error:
            raise StartupError(
                f"The group did not meet (--weight-update-timeout {wait:g}): {_first_line(error)}"
            ) from None

    def _leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _received(self, op: control_ops.StageBroadcast) -> Iterator[tuple[str, Tensor]]:
        def receive(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
            try:
                return self._groups[op.group_name].receive(dtype, shape)
            except Exception as error:
                raise _GroupLost(f"{name} did not arrive, and the group is ended: {_first_line(error)}") from None

        headers = [(name, getattr(torch, dtype), shape) for name, dtype, shape in op.tensors]
        if not op.is_flattened:
            yield from ((header[0], receive(*header)) for header in headers)
            return
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in headers]
        pieces = receive("The bucket", torch.uint8, (sum(sizes),)).split(sizes)
        for (name, dtype, shape), piece in zip(headers, pieces, strict=True):
            yield name, piece.clone().view(dtype).view(shape)  # The copy is aligned for its dtype.


def _tensors_of(files: list[list[bytes]]) -> Iterator[tuple[str, Tensor]]:
    seen: set[str] = set()
    for pieces in files:
        try:
            tensors = safetensors.torch.load(b"".join(pieces))
        except (safetensors.SafetensorError, KeyError) as error:
            raise StartupError(f"The tensors are not in the safetensors format, the only one read: {error}") from None
        if twice := seen & tensors.keys():
            raise StartupError(f"{min(twice)} is given twice")
        seen |= tensors.keys()
        yield from tensors.items()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
