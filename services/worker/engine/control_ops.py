"""What a trainer has the ranks do. The calls of rollouts.proto explain the fields."""

import msgspec

from trunkline.worker.scheduling.messages import WeightsTag


class StageDisk(msgspec.Struct, tag=True):
    model_path: str


class AddPiece(msgspec.Struct, tag=True):
    """Files come in pieces, since copying a whole one would keep the front from answering routers."""

    starts_file: bool
    content: bytes


class StageFiles(msgspec.Struct, tag=True):
    """Those whose pieces were added just before."""


class StageBroadcast(msgspec.Struct, tag=True):
    group_name: str
    tensors: list[tuple[str, str, tuple[int, ...]]]  # Name, dtype and shape.


class Commit(msgspec.Struct, tag=True):
    weights: WeightsTag
    keeps_state: bool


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


class ReleaseOnly(msgspec.Struct, tag=True):
    tags: list[str]


class Pause(msgspec.Struct, tag=True):
    is_paused: bool
    retracts: bool = False


class Rename(msgspec.Struct, tag=True):
    weights: WeightsTag


# Every rank does these, one after another. Rank 0 alone does the rest of a `ControlCall`'s, at once.
ControlOp = StageDisk | AddPiece | StageFiles | StageBroadcast | Commit | Discard | JoinGroup | LeaveGroup | ReleaseOnly
Job = ControlOp | Pause | Rename


class ControlCall(msgspec.Struct, tag=True):
    number: int
    job: Job


class Outcome(msgspec.Struct):
    problem: str = ""
    lost_group: bool = False
    staged_names: list[str] = []  # Those that the model uses.
    model_names: int = 0  # How many it uses in all.
    awaited_tensor: str = ""


def worst_of(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: (outcome.lost_group, bool(outcome.problem), bool(outcome.awaited_tensor)))


class ControlReply(msgspec.Struct, tag=True):
    number: int
    outcome: Outcome
    weights: WeightsTag | None = None  # If they changed. All that the old ones made has been reported.
