"""What every rank runs to update weights or load adapters. rollouts.proto explains the fields. No torch here."""

from collections.abc import Iterable

import msgspec

from trunkline.worker.step import WeightsTag


class StageDisk(msgspec.Struct, tag=True):
    model_path: str


class AddFileChunk(msgspec.Struct, tag=True):
    """Files come in chunks, since copying a whole one would keep the frontend from answering routers."""

    starts_file: bool
    content: bytes


class StageFiles(msgspec.Struct, tag=True):
    """Stages the files whose chunks were added just before."""


class StageBroadcast(msgspec.Struct, tag=True):
    group_name: str
    tensors: list[tuple[str, str, tuple[int, ...]]]  # Name, dtype and shape.
    is_flattened: bool = False


class StageShared(msgspec.Struct, tag=True):
    tensors: list[tuple[str, str, tuple[int, ...]]]
    offsets: list[int]
    size: int
    on_gpu: tuple[bytes, int] | None  # The handle and the offset.
    on_host: tuple[int, int, str]  # The pid, the descriptor and the token.


class Commit(msgspec.Struct, tag=True):
    weights: WeightsTag
    keeps_running_kv: bool


class Discard(msgspec.Struct, tag=True):
    pass


class JoinGroup(msgspec.Struct, tag=True):
    group_name: str
    master: tuple[str, int]
    backend: str
    world_size: int
    first_rank: int  # Of the replica.


class LeaveGroup(msgspec.Struct, tag=True):
    group_name: str


class SetReleased(msgspec.Struct, tag=True):
    """Releases the memory with these tags, and resumes the rest."""

    tags: list[str]


class CheckWeights(msgspec.Struct, tag=True):
    action: str


class LoadLora(msgspec.Struct, tag=True):
    """Reads a PEFT adapter into host memory, unless that id is loaded. If any rank refuses it, none keeps it."""

    id: str
    folder: str


class UnloadLora(msgspec.Struct, tag=True):
    """Sequences that still use the adapter are aborted."""

    id: str


Stage = StageDisk | StageFiles | StageBroadcast | StageShared
LoraChange = LoadLora | UnloadLora
RankOp = Stage | AddFileChunk | Commit | Discard | JoinGroup | LeaveGroup | SetReleased | CheckWeights | LoraChange


class ControlResult(msgspec.Struct):
    error: str = ""
    lost_group: bool = False  # The trainer's process group is broken.
    staged_names: list[str] = []  # The staged tensors that the model uses.
    total_tensors: int = 0  # How many tensors it uses in all.
    awaited_tensor: str = ""  # A tensor that is still missing before a layer can be repacked.


def worst_of(results: Iterable[ControlResult]) -> ControlResult:
    return max(results, key=lambda result: (result.lost_group, bool(result.error), bool(result.awaited_tensor)))
