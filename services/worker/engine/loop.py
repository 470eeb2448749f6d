"""Rank 0's loop, which joins the schedulers of a replica's attention groups to its ranks."""

import logging
import time
from collections import deque
from typing import TYPE_CHECKING, NoReturn

from trunkline.worker.engine.control_ops import ControlCall
from trunkline.worker.engine.dp_group import DpGroup
from trunkline.worker.engine.link import Link
from trunkline.worker.engine.messages import (
    Command,
    EndHold,
    Flush,
    Heartbeat,
    ProfileEnded,
    Ready,
    Report,
    StartProfile,
    StopProfile,
    Work,
    heartbeat_seconds,
)
from trunkline.worker.engine.pause import PauseController
from trunkline.worker.engine.rank_calls import Reply
from trunkline.worker.engine.rank_group import RankGroup
from trunkline.worker.grammar.manager import GrammarManager, MaskRequest
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.speculation_policy import SpeculationPolicy
from trunkline.worker.state import ROUTED_EXPERTS, PagedState
from trunkline.worker.step import STEPS_IN_FLIGHT, StepPlan

if TYPE_CHECKING:
    from trunkline.worker.execution.loader import LoadedModel

logger = logging.getLogger(__name__)

_COMPILING_GLANCE_SECONDS = 0.001
_CHORE_GLANCE_SECONDS = 0.005
_COMMAND_SECONDS = 0.05  # Between two steps, so that a flood of new sequences does not pause the running ones.


class Engine:
    def __init__(
        self, executor: "LoadedModel", layout: CacheLayout, front: Link[Command], followers: list[Link[Reply]]
    ) -> None:
        settings, facts = executor.settings, executor.facts
        logger.info("The cache holds %d tokens in %.2f GiB", layout.token_capacity, layout.device_bytes / 2**30)
        if layout.max_sequence_length != settings.context_length:
            logger.warning("The cache limits a sequence to %d tokens", layout.max_sequence_length)
        self._grammars = grammars = GrammarManager.load(settings, facts.vocab_size, facts.eos_token_ids)
        self._groups = [
            DpGroup(Scheduler(layout, settings, facts.indexer_topk_shape), grammars, facts.vocab_size)
            for _ in range(settings.attn_dp_size)
        ]
        self._team = RankGroup(executor, followers)
        schedulers = [group.scheduler for group in self._groups]
        self.host_pages = [scheduler.host_pages for scheduler in schedulers]
        self._steward = PauseController(self._team, schedulers, settings.device == "cuda", self._settle, front.send)
        self._front = front
        self._pacer = SpeculationPolicy(settings)
        self._max_in_flight = 1 if settings.disable_overlap_schedule else STEPS_IN_FLIGHT
        self._in_flight: deque[list[StepPlan | None]] = deque()
        self._beat_seconds, self._next_beat = heartbeat_seconds(settings), 0.0
        self._profile: StartProfile | None = None
        self._profile_steps = 0  # Launched since it was asked for.
        paged = (entry for entry in executor.states if isinstance(entry, PagedState))
        self._ready = Ready(
            settings=settings,
            facts=facts,
            kernels=executor.kernel_choices,
            routed_experts=next((entry for entry in paged if entry.name == ROUTED_EXPERTS), None),
            max_sequence_length=layout.max_sequence_length,
            max_running=layout.max_running,
            token_capacity=layout.token_capacity,
            cache_bytes=layout.device_bytes,
            load=self._groups[0].scheduler.load(),
            pools=layout.pools,
        )

    def run(self) -> NoReturn:
        self._team.tick()
        self._front.send(self._ready)
        is_idle = True
        while True:
            self._take_commands(self._wait_seconds() if is_idle else 0)
            if self._steward.is_busy:
                self._steward.check_on_chore()
            if self._grammars.ready:
                self._grammars.deliver()
                self._report()
            is_idle = False
            if self._may_plan() and any(plans := [group.scheduler.plan(self._pacer.drafts) for group in self._groups]):
                self._launch(plans)
            elif self._in_flight:
                self._retire()
            elif any(group.scheduler.holds.has_news for group in self._groups):
                self._report()
            else:
                is_idle = True

    def _wait_seconds(self) -> float:
        if (now := time.monotonic()) >= self._next_beat:
            self._team.tick()
            self._front.send(Heartbeat())
            self._next_beat = now + self._beat_seconds
        if self._steward.is_busy:
            return _CHORE_GLANCE_SECONDS
        return _COMPILING_GLANCE_SECONDS if self._grammars.is_busy else self._next_beat - now

    def _take_commands(self, wait_seconds: float) -> None:
        if (command := self._front.poll(wait_seconds)) is None:
            return
        deadline = time.monotonic() + _COMMAND_SECONDS
        while command is not None:
            self._obey(command)
            command = self._front.poll(0) if time.monotonic() < deadline else None

    def _obey(self, command: Command) -> None:
        match command:
            case Work(submit, abort):
                for request in submit:
                    self._groups[request.group].submit(request)
                for group in self._groups:
                    for sequence_id in abort:
                        group.scheduler.abort(sequence_id)
                if abort or self._steward.forbids_steps:
                    self._report()
            case EndHold(sequence_id, index):
                self._groups[index].scheduler.end_hold(sequence_id)
                self._report()
            case ControlCall():
                self._steward.take(command)
            case Flush() if self._steward.is_paused:
                self._report(flushed=self._steward.flush_while_paused())
            case Flush():
                self._retire_all()
                is_idle = all(group.scheduler.idle for group in self._groups)
                self._report(flushed=is_idle and all(group.scheduler.flush() for group in self._groups))
            case StartProfile():
                self._profile, self._profile_steps = command, 0
            case StopProfile():
                self._end_profile()

    def _may_plan(self) -> bool:
        if self._steward.forbids_steps:
            return False
        # Tokens that are ready leave first. On a CPU they always are, so nothing is planned ahead there.
        return not self._in_flight or (len(self._in_flight) < self._max_in_flight and not self._team.is_oldest_done())

    def _launch(self, plans: list[StepPlan | None]) -> None:
        profile, groups = self._profile, self._groups
        if profile and self._profile_steps == profile.skip_steps:
            self._team.start_profile(profile)
        draws = [group.scheduler.constrained_draws() if plan else [] for group, plan in zip(groups, plans, strict=True)]
        self._team.forward([plan or StepPlan() for plan in plans], is_masked=any(draws))
        if any(draws):
            self._retire_all()  # Masks follow from the tokens before. The device has this forward pass to go on with.
            drafts = self._team.drafts() if any(plan and plan.drafts for plan in plans) else [{}] * len(groups)
            by_id = {
                sequence.id: MaskRequest(sequence.matcher, proposed.get(sequence.slot, ()))
                for sequences, proposed in zip(draws, drafts, strict=True)
                for sequence in sequences
                if sequence.matcher and not sequence.finished
            }
            self._grammars.fill(list(by_id.values()))
            self._team.sample([group.masks(each, by_id) for group, each in zip(groups, draws, strict=True)])
        self._in_flight.append(plans)
        self._profile_steps += 1
        if profile and profile.num_steps and self._profile_steps == profile.skip_steps + profile.num_steps:
            self._end_profile()

    def _end_profile(self) -> None:
        profile, self._profile = self._profile, None
        if profile and self._profile_steps > profile.skip_steps:
            self._retire_all()
            self._front.send(ProfileEnded(profile.files, self._team.stop_profile()))
        elif profile:
            self._front.send(ProfileEnded([]))

    def _settle(self) -> None:
        self._retire_all()
        self._report()

    def _retire_all(self) -> None:
        while self._in_flight:
            self._retire()

    def _retire(self) -> None:
        plans, results = self._in_flight.popleft(), self._team.retire()
        self._pacer.count([plan for plan in plans if plan], results, time.monotonic())
        for group, plan, result in zip(self._groups, plans, results, strict=True):
            if plan:
                group.retire(plan, result)
        self._report()

    def _report(self, flushed: bool | None = None) -> None:
        self._front.send(Report([group.report() for group in self._groups], flushed))
