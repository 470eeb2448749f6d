"""Does a rank's chores. It is called from one thread, beside the rank's loop."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate
from trunkline.common.models.config import read_config
from trunkline.common.models.families import changed_keys
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.engine import control_ops
from trunkline.worker.engine.control_ops import ControlOp, Outcome
from trunkline.worker.execution.memory_saver import WEIGHTS
from trunkline.worker.parallel.trainer_group import TrainerGroup
from trunkline.worker.quantization.registry import read_quantization

if TYPE_CHECKING:
    from trunkline.worker.execution.loader import LoadedModel

logger = logging.getLogger(__name__)


class _GroupLost(StartupError):
    pass


class WeightUpdater:
    def __init__(self, executor: "LoadedModel", rank: int) -> None:
        self._executor, self._rank = executor, rank
        self._reloader = Reloader(executor.weights, executor.outline)
        self._files: list[list[bytes]] = []
        self._groups: dict[str, TrainerGroup] = {}
        self._device = executor.weights.device
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Each thread has its own.

    def do(self, chore: ControlOp) -> Outcome:
        """Raises only if the weights or the memory are left in a state that must not serve."""
        if isinstance(chore, control_ops.ReleaseOnly):
            self._executor.memory_saver.release_only(set(chore.tags), self._executor.cache)
            return Outcome()
        if isinstance(chore, control_ops.Commit):
            return self._commit()
        try:
            return Outcome(staged_names=self._prepare(chore), model_names=len(self._executor.weights.expected_names))
        except StartupError as error:
            return Outcome(str(error), lost_group=isinstance(error, _GroupLost))
        except Exception as error:
            logger.debug("%s failed", type(chore).__name__, exc_info=True)
            return Outcome(_brief(error))

    def _commit(self) -> Outcome:
        if not self._reloader.is_staged:
            return Outcome("No update is staged")
        if WEIGHTS in self._executor.memory_saver.released:
            return Outcome("The weights' memory is released; resume it first")
        try:
            return Outcome(awaited_tensor=self._reloader.commit())
        except Exception as error:
            raise StartupError(f"A weight update failed halfway: {_brief(error)}") from error

    def _prepare(self, chore: ControlOp) -> list[str]:
        if not isinstance(chore, control_ops.JoinGroup | control_ops.LeaveGroup):
            self._reloader.discard()
        match chore:
            case control_ops.StageDisk(model_path):
                folder = locate(model_path, None, weights=True)
                self._require_same_model(folder)
                return self._reloader.stage_checkpoint(list_tensors(folder))
            case control_ops.AddPiece(starts_file, content):
                if starts_file or not self._files:
                    self._files.append([])
                self._files[-1].append(content)
            case control_ops.StageFiles():
                files, self._files = self._files, []
                return self._reloader.stage_tensors(_tensors_of(files))
            case control_ops.StageBroadcast():
                return self._reloader.stage_tensors(self._received(chore))
            case control_ops.JoinGroup():
                self._join(chore)
            case control_ops.LeaveGroup(name):
                self._leave(name)
        return []

    def _require_same_model(self, folder: Path) -> None:
        """An update replaces only the weights, so it must give what a start from that checkpoint would."""
        settings = self._executor.settings
        config = read_config(folder, json.loads(settings.json_model_override_args))
        keys = changed_keys(self._executor.config, config)
        if not keys and read_quantization(folder, config, settings.quantization) != self._executor.quantization:
            keys = ["quantization_config"]
        if keys:
            raise StartupError(f"The checkpoint's config has another {', '.join(keys)} than the model that is served")

    def _join(self, chore: control_ops.JoinGroup) -> None:
        if chore.backend == "nccl" and self._device.type != "cuda":
            raise StartupError("The backend nccl needs GPUs, and this worker runs on a CPU; use gloo")
        self._leave(name := chore.group_name)
        place = chore.first_rank + self._rank, chore.world_size
        wait = self._executor.settings.weight_update_timeout
        try:
            self._groups[name] = TrainerGroup(name, chore.master, chore.backend, *place, self._device, wait)
        except (RuntimeError, OSError) as error:
            raise StartupError(f"The group did not meet (--weight-update-timeout {wait:g}): {_brief(error)}") from None

    def _leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _received(self, chore: control_ops.StageBroadcast) -> Iterator[tuple[str, Tensor]]:
        for name, dtype, shape in chore.tensors:
            try:
                tensor = self._groups[chore.group_name].receive(getattr(torch, dtype), shape)
            except Exception as error:
                raise _GroupLost(f"{name} did not arrive, and the group is ended: {_brief(error)}") from None
            yield name, tensor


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


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
