"""What rank 0 and the other ranks of its replica say to each other, over a TCP connection each."""

from typing import Any

import msgspec

from trunkline.worker.engine.control_ops import ControlOp, Outcome
from trunkline.worker.engine.messages import StartProfile, StopProfile
from trunkline.worker.step import Drafts, StepPlan, StepResult, TokenMasks


class Hello(msgspec.Struct, tag=True):
    rank: int
    version: str
    settings: dict[str, Any]  # Those that must be the same on every node.


class Welcome(msgspec.Struct, tag=True):
    store_port: int = 0  # Of torch.distributed's store, on rank 0's host.
    refusal: str = ""


class Forward(msgspec.Struct, tag=True):
    plans: list[StepPlan]  # By attention group.
    is_masked: bool  # A `SampleCall` will follow. Otherwise the step samples at once.


class ShowDrafts(msgspec.Struct, tag=True):
    """Before `SampleCall`. The first rank of each attention group answers."""


class SampleCall(msgspec.Struct, tag=True):
    masks: TokenMasks | None


class Retire(msgspec.Struct, tag=True):
    """Await the oldest step. The first rank of each attention group answers with its result."""


class Ping(msgspec.Struct, tag=True):
    """Sent while there is no work, and answered, so that a hung rank or a vanished node is noticed then too."""


class BeginControlOp(msgspec.Struct, tag=True):
    chore: ControlOp


class AskOutcome(msgspec.Struct, tag=True):
    """Answered at once, with no outcome while the chore goes on."""


class Answer(msgspec.Struct, tag=True):
    """To `Retire`, `ShowDrafts`, `Ping`, `AskOutcome` and `StopProfile`."""

    result: StepResult | None = None
    drafts: Drafts = {}
    problem: str = ""
    outcome: Outcome | None = None


RankCall = (
    Welcome
    | Forward
    | ShowDrafts
    | SampleCall
    | Retire
    | Ping
    | StartProfile
    | StopProfile
    | BeginControlOp
    | AskOutcome
)
Reply = Hello | Answer
