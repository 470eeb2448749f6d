"""The engine of one replica: a scheduler for each attention group, over an executor. It does no I/O of its own."""

import logging
import math
import time
from collections import deque

from trunkline.worker.engine import executor as calls
from trunkline.worker.engine import messages
from trunkline.worker.engine.disaggregation import DisaggregationConnector
from trunkline.worker.engine.dp_group import DpGroup
from trunkline.worker.engine.messages import Command, Event, ProfileEnded, Ready, Report
from trunkline.worker.engine.pause import PauseController
from trunkline.worker.engine.peers import PeerConnector
from trunkline.worker.engine.tiers import TierController
from trunkline.worker.grammar.manager import GrammarManager, MaskRequest
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.lora_slots import LoraSlots
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.scheduling.microbatches import steps_in_flight
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.scheduling.speculation_policy import SpeculationPolicy
from trunkline.worker.scheduling.step_budget import StepTimer
from trunkline.worker.step import Rebalanced, StepPlan

logger = logging.getLogger(__name__)

_BACKGROUND_POLL_SECONDS = 0.001
_CONTROL_POLL_SECONDS = 0.005


class EngineCore:
    """`add` sequences, then call `step` until `is_idle`. All calls must come from one thread."""

    def __init__(self, executor: calls.Executor, layout: CacheLayout) -> None:
        """The executor's ranks have allocated the pools of `layout`."""
        settings, metadata = executor.rank.model.settings, executor.rank.model.metadata
        logger.info("The cache holds %d tokens in %.2f GiB", layout.token_capacity, layout.device_bytes / 2**30)
        if layout.max_sequence_length != settings.context_length:
            logger.warning("The cache limits a sequence to %d tokens", layout.max_sequence_length)
        self.executor, self._layout = executor, layout
        self.wait_seconds = math.inf  # How long the next `step` can wait, unless there is a command before then.
        self._events: list[Event] = []
        self._is_report_due = False
        self.timer = StepTimer(settings)
        self._peers = PeerConnector(self._events.append, layout, settings, self.timer.cost_model)
        connectors = [DisaggregationConnector(self._events.append)] if settings.disaggregation_mode == "decode" else []
        connectors += [self._peers] if settings.shares_cache else []
        groups, captures = range(settings.attn_dp_size), metadata.captures.values()
        loras = LoraSlots(settings.max_loras_per_batch, layout.max_running)
        shared = captures, connectors, self.timer, loras, metadata.images
        self.schedulers = [Scheduler(layout, settings, *shared) for _ in groups]
        self._tiers = TierController.open(executor, self.schedulers, layout)
        self._grammars = GrammarManager.load(settings, metadata.vocab_size, metadata.eos_token_ids)
        self._groups = [DpGroup(scheduler, self._grammars, metadata.vocab_size) for scheduler in self.schedulers]
        self._pause = PauseController(executor, self.schedulers, self._drain, self._events.append)
        self._speculation = SpeculationPolicy(settings)
        self._max_in_flight = steps_in_flight(settings)
        self._is_pipeline = settings.pp_size > 1
        self._in_flight: deque[list[StepPlan | None]] = deque()
        self._profile: messages.StartProfile | None = None
        self._profile_steps = 0  # Launched since the profile was asked for.

    @property
    def is_idle(self) -> bool:
        """Every sequence has finished, `step` has returned its output, and no page is moving between tiers."""
        is_busy = self._events or self._is_report_due or (self._tiers and self._tiers.is_busy)
        return not is_busy and all(scheduler.idle for scheduler in self.schedulers)

    def describe(self) -> Ready:
        model, load = self.executor.rank.model, self.schedulers[0].stats()
        disk_entries = self._tiers.disk_entries if self._tiers else None
        return Ready(model.settings, model.metadata, model.kernel_choices, self._layout, load, disk_entries)

    def add(self, request: SequenceRequest) -> None:
        """The request must have passed `checked_request`."""
        self._groups[request.group].submit(request)
        if request.lora_id and request.lora_id not in self._pause.loras and not request.is_pin_only:
            self.schedulers[request.group].abort(request.id, "Its LoRA adapter is not loaded", 404)
            self._is_report_due = True
        self._is_report_due |= self._pause.forbids_steps or request.is_pin_only  # No step may follow to report it.

    def abort(self, sequence_id: int) -> None:
        for scheduler in self.schedulers:
            scheduler.abort(sequence_id)
        self._is_report_due = True

    def handle(self, command: Command) -> None:
        match command:
            case messages.Work(submit, abort):
                for request in submit:
                    self.add(request)
                for sequence_id in abort:
                    self.abort(sequence_id)
            case messages.ControlCall():
                self._pause.handle(command)
            case messages.LoadedRows(group, load_id, name, rows):
                self.schedulers[group].take_loaded_rows(load_id, name, rows)
                self._is_report_due = True
            case messages.KVAvailable(group, load_id):
                self.schedulers[group].kv_is_available(load_id)
            case messages.EndKVLoad(group, load_id, weights_id, cached_tokens, bytes_per_second):
                self._peers.note_speed(bytes_per_second)
                self.schedulers[group].end_kv_load(load_id, weights_id, cached_tokens)
                self._is_report_due = True
            case messages.FetchedPixels():
                self._take_pixels(command)
            case messages.StartProfile():
                self._profile, self._profile_steps = command, 0
            case messages.StopProfile():
                self._end_profile()

    def step(self) -> list[Event]:
        """Launches a step, or waits for the oldest one in flight. Tokens and finishes come in the `Report` events."""
        self.wait_seconds = 0
        if self._pause.is_busy and self._pause.poll():
            return self.take_events()
        if self._grammars.ready:
            self._grammars.deliver()
            self._is_report_due = True
        if self._tiers:
            self._is_report_due |= self._tiers.advance()
        plans = [each.plan(self._speculation.drafts) for each in self.schedulers] if self._may_plan() else []
        if self._tiers and plans:
            self._tiers.store_evicted()
        for group, scheduler in enumerate(self.schedulers):
            if scheduler.images:
                self._events += (messages.FetchPixels(group, each) for each in scheduler.images.take_requests())
        if any(plans):
            self._launch(plans)
        elif self._in_flight:
            self._retire()
        elif self._grammars.is_busy or (self._tiers and self._tiers.is_busy):
            self.wait_seconds = _BACKGROUND_POLL_SECONDS
        else:
            self.wait_seconds = _CONTROL_POLL_SECONDS if self._pause.is_busy else math.inf
        return self.take_events()

    def take_events(self) -> list[Event]:
        """The events that no `step` has returned yet."""
        if self._is_report_due:
            self._report()
        events = self._events.copy()
        self._events.clear()
        return events

    def _take_pixels(self, fetched: messages.FetchedPixels) -> None:
        scheduler = self.schedulers[fetched.group]
        assert scheduler.images
        scheduler.images.take_pixels(fetched.request.key, fetched.pixels)
        if fetched.error:
            scheduler.abort(fetched.request.sequence_id, fetched.error, 503)
            self._is_report_due = True

    def _may_plan(self) -> bool:
        if self._pause.forbids_steps:
            return False
        # Tokens that are ready are reported first. On a CPU they always are, so nothing is planned ahead there.
        in_flight = self.executor.rank.in_flight
        return not in_flight or (len(in_flight) < self._max_in_flight and not in_flight[0].is_done())

    def _launch(self, plans: list[StepPlan | None]) -> None:
        profile = self._profile
        if profile and self._profile_steps == profile.skip_steps:
            self.executor.call(calls.StartProfiler(profile.files, profile.options))
        pairs = zip(self.schedulers, plans, strict=True)
        constrained = [scheduler.constrained_sequences() if plan else [] for scheduler, plan in pairs]
        self.timer.launched()
        self.executor.call(calls.Forward([plan or StepPlan() for plan in plans], is_masked=any(constrained)))
        if any(constrained):
            self._sample_with_masks(constrained, has_drafts=any(plan and plan.drafts for plan in plans))
        self._in_flight.append(plans)
        self._profile_steps += 1
        if profile and profile.num_steps and self._profile_steps == profile.skip_steps + profile.num_steps:
            self._end_profile()

    def _sample_with_masks(self, constrained: list[list[Sequence]], has_drafts: bool) -> None:
        """The masks depend on the previous step's tokens. They are computed while the device runs the forward pass."""
        if not self._is_pipeline:  # In a pipeline, a sequence's previous step has retired already.
            self._retire_all()
        drafts = self.executor.call(calls.GetDrafts()) if has_drafts else [{}] * len(constrained)
        requests = {
            sequence.id: MaskRequest(sequence.matcher, proposed.get(sequence.slot, ()))
            for sequences, proposed in zip(constrained, drafts, strict=True)
            for sequence in sequences
            if sequence.matcher and not sequence.finished
        }
        self._grammars.fill(list(requests.values()))
        masks = [group.masks(sequences, requests) for group, sequences in zip(self._groups, constrained, strict=True)]
        self.executor.call(*map(calls.SampleMasked, masks))

    def _end_profile(self) -> None:
        profile, self._profile = self._profile, None
        if profile and self._profile_steps > profile.skip_steps:
            self._retire_all()
            errors = filter(None, self.executor.call(calls.StopProfiler()))
            self._events.append(ProfileEnded(profile.files, next(errors, "")))
        elif profile:
            self._events.append(ProfileEnded([]))

    def _drain(self) -> None:
        self._retire_all()
        self._report()

    def _retire_all(self) -> None:
        while self._in_flight:
            self._retire()

    def _retire(self) -> None:
        plans, results = self._in_flight.popleft(), self.executor.call(calls.Retire())
        self.timer.retired()
        self._speculation.count([plan for plan in plans if plan], results, time.monotonic())
        for group, plan, result in zip(self._groups, plans, results, strict=True):
            if plan:
                group.retire(plan, result)
        self._report(results[0].rebalanced)

    def _report(self, rebalanced: Rebalanced | None = None) -> None:
        self._is_report_due = False
        self._events.append(Report([group.report() for group in self._groups], rebalanced))
