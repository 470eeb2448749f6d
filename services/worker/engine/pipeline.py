"""A replica of several pipeline stages. Every rank gets a step at once, and starts it when its activations arrive.

The first rank of each attention group, in each stage, sends a step's result as soon as it has it. If rank 0 asked for
it instead, the question would wait behind the later steps.
"""

import logging
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import msgspec
import numpy as np
from msgspec import structs

from trunkline.worker.engine import executor as calls
from trunkline.worker.engine.executor import Rank, RankCall, RankModel, Responders, StepFuture, T
from trunkline.worker.engine.ipc import Link, decode, frame
from trunkline.worker.engine.messages import Failed
from trunkline.worker.engine.rank_group import RESULT_TYPES, incoming_calls
from trunkline.worker.layout import RankInfo
from trunkline.worker.page_moves import MoveProgress
from trunkline.worker.step import Drafts, Rebalanced, StepPlan, StepResult

logger = logging.getLogger(__name__)


class _Message(msgspec.Struct, array_like=True):
    """From a follower: a step's result, or else its reply to the oldest call that it has not answered."""

    is_step: bool
    body: msgspec.Raw  # The sender passes an ordinary value, which the receiver decodes later.


class _Follower:
    def __init__(self, link: Link, rank_info: RankInfo) -> None:
        self.link, self.rank_info = link, rank_info
        self.steps: deque[msgspec.Raw] = deque()
        self.replies: deque[msgspec.Raw] = deque()

    def has(self, messages: deque[msgspec.Raw], seconds: float | None = 0) -> bool:
        while not messages and self.link.poll(seconds):
            message = self.link.receive(_Message)
            (self.steps if message.is_step else self.replies).append(message.body)
        return bool(messages)

    def take(self, messages: deque[msgspec.Raw], kind: Any) -> Any:
        self.has(messages, None)
        return decode(kind, messages.popleft())


@dataclass
class _PipelinedStep:
    """A `StepFuture` that is done when the step has left every stage. Only the oldest one may be asked."""

    first_stage: StepFuture
    leaders: list[_Follower]

    def is_done(self) -> bool:
        return all(leader.has(leader.steps) for leader in reversed(self.leaders)) and self.first_stage.is_done()

    def result(self) -> StepResult:
        return self.first_stage.result()


class _MovePolls:
    """Polls the followers' tiers without waiting. The last stage answers only after the steps in flight."""

    def __init__(self, followers: list[_Follower]) -> None:
        self._followers = followers
        self._latest: list[MoveProgress] = []
        self.growths = 0  # How often the tiers were told to grow.
        self._asked_at: int | None = None  # The value of `growths` when the pending poll was sent.
        self._answered_at = 0

    def latest(self, may_wait: bool) -> list[MoveProgress]:
        if self._asked_at is None:
            self._asked_at = self.growths
            for follower in self._followers:
                follower.link.send(calls.PollMoves())
        if may_wait or not self._latest or all(each.has(each.replies) for each in self._followers):
            self.finish()
        is_stale = self._answered_at != self.growths
        latest = [structs.replace(each, is_growing=each.is_growing or is_stale) for each in self._latest]
        for each in self._latest:
            each.file_jobs = {}  # Each is reported once.
        return latest

    def finish(self) -> None:
        if self._asked_at is not None:
            earlier, self._latest = self._latest, [each.take(each.replies, MoveProgress) for each in self._followers]
            for old, new in zip(earlier, self._latest, strict=False):
                new.file_jobs |= old.file_jobs
            self._answered_at, self._asked_at = self._asked_at, None


class PipelineGroup:
    """The `Executor` of rank 0. `links` go to ranks 1, 2, ... Results are by attention group, and then by stage."""

    def __init__(self, model: RankModel, links: list[Link]) -> None:
        self.rank, self._layout = Rank(model), model.rank_info.layout
        followers = [_Follower(link, RankInfo.at(self._layout, rank)) for rank, link in enumerate(links, 1)]
        self._followers = sorted(followers, key=lambda follower: follower.rank_info.attention_group)
        self._leaders = [follower for follower in self._followers if follower.rank_info.leads_group]
        self._plans: deque[list[StepPlan]] = deque()  # Of the steps in flight.
        self._polls = _MovePolls(self._followers)

    def call(self, *each_group: RankCall[T]) -> list[T]:
        match own := each_group[0]:
            case calls.Retire():
                return self._retire()  # type: ignore[return-value]
            case calls.GetDrafts():
                return list(map(_drafts_of, self._plans[-1]))  # type: ignore[arg-type]
            case calls.PollMoves():
                return [own.run(self.rank), *self._polls.latest(may_wait=not self._plans)]  # type: ignore[list-item]
            case calls.MovePages():
                self._polls.growths += any(call.moves.slabs for call in each_group)  # type: ignore[attr-defined]
            case calls.Forward(plans):
                self._plans.append(plans)
        assert own.responders is not Responders.GROUP_LEADERS
        frames = [frame(call) for call in each_group]
        for follower in self._followers:
            follower.link.send_frame(frames[follower.rank_info.attention_group % len(frames)])
        in_flight, earlier = self.rank.in_flight, len(self.rank.in_flight)
        results = [own.run(self.rank)]
        if len(in_flight) > earlier:
            in_flight[-1] = _PipelinedStep(in_flight[-1], self._leaders)
        if own.responders is Responders.ALL:
            self._polls.finish()
            results += [follower.take(follower.replies, RESULT_TYPES[type(own)]) for follower in self._followers]
        return results

    def _retire(self) -> list[StepResult]:
        results, stages = [self.rank.in_flight.popleft().result()], self._layout.pp
        results += [leader.take(leader.steps, StepResult) for leader in self._leaders]
        plans = enumerate(self._plans.popleft())
        return [join_stages(plan, results[group * stages :][:stages]) for group, plan in plans]


def join_stages(plan: StepPlan, stages: list[StepResult]) -> StepResult:
    """The last stage's result, with the captures and experts' statistics of every stage's layers."""
    last = stages[-1]
    parts: dict[str, list[np.ndarray]] = {}
    for result in stages:
        for name, rows in result.captured.items():
            if last.drafts and result is not last:
                asking = [last.drafts[row] for row in plan.captured_tokens.get(name, range(len(last.drafts)))]
                rows = rows[[number <= each.accepted for each in asking for number in range(1 + each.proposed)]]
            parts.setdefault(name, []).append(rows)
    counts = [result.expert_tokens for result in stages if result.expert_tokens is not None]
    captured = {name: np.concatenate(own, axis=1) for name, own in parts.items()}
    joined = replace(last, captured=captured, expert_tokens=np.concatenate(counts) if counts else None)
    if reports := [result.rebalanced for result in stages if result.rebalanced]:
        balance = {layer: value for report in reports for layer, value in report.balance.items()}
        joined.rebalanced = Rebalanced(balance, sum(report.moved_experts for report in reports))
    return joined


def _drafts_of(plan: StepPlan) -> Drafts:
    return {slot: each.drafts for slot, each in zip(plan.decode_slots, plan.decode_inputs, strict=True)}


def follow_in_pipeline(model: RankModel, leader: Link, frontend: Link) -> NoReturn:
    """The loop of a rank other than 0."""

    def report(step: StepFuture) -> None:
        try:
            result: Any = step.result()
            if model.rank_info.leads_group:
                leader.send(_Message(True, result))
        except Exception as error:
            logger.debug("A step failed", exc_info=True)
            frontend.send(Failed(f"Rank {model.rank_info.world_rank} could not end a step: {error}"))

    rank, reporter = Rank(model), ThreadPoolExecutor(1, "step-results", model.enter_thread)
    for call in incoming_calls(model, leader, frontend):
        result = call.run(rank)
        if call.responders is Responders.ALL:
            leader.send(_Message(False, result))
        if rank.in_flight:
            reporter.submit(report, rank.in_flight.popleft())
    raise AssertionError
