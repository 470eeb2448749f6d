"""Continuous batching. Each step decodes every sequence that can, and fills a token budget with prompt chunks.

`plan` may run ahead of `retire`: by one step, or in a pipeline by one for each stage. A sequence keeps its slot and
pages until its last step has retired.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterable

from trunkline.common.captures import CaptureSpec
from trunkline.common.settings import Settings
from trunkline.worker.grammar.matcher import Matcher
from trunkline.worker.scheduling.captures import Captures
from trunkline.worker.scheduling.chunk_planner import ChunkPlanner
from trunkline.worker.scheduling.decode_planner import plan_decodes, plan_drafts
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.kv_connector import KVConnector, KVLoad, KVLoads
from trunkline.worker.scheduling.lora_slots import LoraSlots
from trunkline.worker.scheduling.messages import Finish, SchedulerStats, SequenceRequest, StepOutput
from trunkline.worker.scheduling.microbatches import Microbatches
from trunkline.worker.scheduling.output_processor import OutputProcessor, Step
from trunkline.worker.scheduling.queue import WaitingQueue
from trunkline.worker.scheduling.sequence import Sequence, SequenceStatus
from trunkline.worker.scheduling.step_budget import StepTimer
from trunkline.worker.step import ImageLimits, NewSequence, RowRange, StepPlan, StepResult


class Scheduler:
    def __init__(
        self,
        layout: CacheLayout,
        settings: Settings,
        captures: Iterable[CaptureSpec] = (),
        connectors: Iterable[KVConnector] = (),
        timer: StepTimer | None = None,
        loras: LoraSlots | None = None,
        images: ImageLimits | None = None,
    ) -> None:
        self._loras = loras or LoraSlots(settings.max_loras_per_batch, layout.max_running)
        self._max_drafting_batch = settings.speculative_max_batch_size if settings.drafts else 0
        self._microbatches = Microbatches(settings, layout.chunk_tokens) if settings.pp_size > 1 else None
        is_balanced_by_prefix = bool(settings.redis_url) or settings.dp_size * settings.attn_dp_size > 1
        self._cache = KVCacheManager(layout, not settings.disable_radix_cache, publishes_prefixes=is_balanced_by_prefix)
        self._captures = Captures(captures, layout.pools)
        self._waiting = WaitingQueue(settings.schedule_policy, self._cache, layout.max_running)
        self._skipped: dict[int, Sequence] = {}  # Neither running nor queued. Each one's status says why.
        self._running: dict[int, Sequence] = {}  # In order of admission.
        timer = timer or StepTimer(settings)
        timer.running.append(self._running.values())
        self._chunks = ChunkPlanner(self, self._waiting, self._cache, self._captures, timer, layout, images)
        self.images = self._chunks.images
        self._ending: list[Sequence] = []  # No longer running, but part of a step in flight.
        self._unreported_pins: list[tuple[int, Sequence]] = []  # Each with the last step that may write its pages.
        self._loads = KVLoads(connectors, self._cache)
        self.host_pages = {name: rows.pages for name, rows in self._captures.cached.items()}
        self._free_slots = list(reversed(range(layout.max_running)))
        self._in_flight: deque[Step] = deque()
        self._steps_planned = 0
        self._preemptions = 0
        self._num_pinned = 0
        # The first waiting sequence, if it did not fit. It is not tried again before room has been made.
        self._blocked: Sequence | None = None
        page_size = layout.page_sizes.tokens_per_hash
        self._output_processor = OutputProcessor(self._cache, self._captures, page_size, self._finish, self._pin)
        self.weights_id = ""

    @property
    def idle(self) -> bool:
        return not (self._running or self._waiting or self._skipped or self._in_flight)

    @property
    def cache(self) -> KVCacheManager:
        return self._cache

    @property
    def captures(self) -> Captures:
        return self._captures

    def sequences(self) -> list[Sequence]:
        return [*self._running.values(), *self._waiting, *self._skipped.values()]

    def add_tier(self, connector: KVConnector) -> None:
        """It is asked before the connectors that are there already."""
        self._loads.connectors.insert(0, connector)

    def submit(self, request: SequenceRequest, matcher: Matcher | None = None, awaits_mask: bool = False) -> Sequence:
        sequence = Sequence(request, matcher)
        sequence.awaits_mask = awaits_mask
        if sequence.replayed and request.replayed_weights_id != self.weights_id:
            sequence.skip_prefix_cache()
        if not self._wait_for_kv(sequence):
            self._enqueue(sequence)
        return sequence

    def abort(self, sequence_id: int, message: str = "Aborted", status_code: int = 0) -> None:
        sequence = self._running.get(sequence_id) or self._skipped.pop(sequence_id, None)
        if not (sequence := sequence or self._waiting.remove(sequence_id)):
            return
        if sequence.status is SequenceStatus.PINNED:
            self._num_pinned -= 1
            self._ending.append(sequence)
        self._finish(sequence, Finish("abort", message=message, status_code=status_code))
        if load := self._loads.leave(sequence_id):
            self._queue_for_pages(load)
        if sequence.slot >= 0 or sequence.request.is_pin_only:
            self._release_ended()

    def wait_for_mask(self, sequence: Sequence, drops_token: bool) -> None:
        """Keeps a sequence of the step last planned out of later steps.

        If it has no mask in that step, its token is dropped. The step still changes its state, so it is preempted.
        """
        sequence.awaits_mask, sequence.decode_until = True, 0
        if drops_token:
            self._stop_running(sequence)
            self._set_aside(sequence, SequenceStatus.PREEMPTING)
            self._ending.append(sequence)

    def mask_is_ready(self, sequence: Sequence) -> None:
        sequence.awaits_mask = False
        if sequence.status is SequenceStatus.RUNNING:
            sequence.decode_until = sequence.max_length - 1
        elif sequence.status is SequenceStatus.WAITING_FOR_GRAMMAR:
            self.resume(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Puts a sequence that was set aside back in the queue."""
        self._enqueue(self._skipped.pop(sequence.id))

    def kv_is_available(self, load_id: int) -> None:
        self._loads.by_id[load_id].is_available = True
        self._queue_for_pages(self._loads.by_id[load_id])

    def end_kv_load(self, load_id: int, weights_id: str | None = None, cached_tokens: int = 0) -> None:
        """`weights_id` names the weights that computed the loaded KV cache, and is None if the load failed.

        `cached_tokens` is how much of the prefix its source had cached, and did not compute for this load.
        """
        load = self._loads.end(load_id)
        is_loaded = weights_id == self.weights_id and not load.is_stale
        if owner := load.owner:
            if is_loaded and not owner.skips_prefix_cache:
                self._cache.cache_loaded(owner, load.end)
                if load.sequences:  # For the other samples, the first one has brought the prefix into the cache.
                    load.first.max_cached_tokens = max(owner.num_scheduled, cached_tokens)
                    load.first.loads.append((load.connector.tier, owner.num_scheduled, load.end))
            self._release(owner)
        for sequence in load.sequences.values():
            if not self._skipped.pop(sequence.id, None):
                self._waiting.remove(sequence.id)
            self._enqueue(sequence, is_loaded and sequence is load.first)

    def report_rows(self, sequences: Iterable[Sequence], name: str, rows: RowRange) -> None:
        """For sequences that wait for a KV load: a large capture's rows, which they then need not compute."""
        for sequence in sequences:
            self._captures.report_rows(sequence, name, rows, self._output_processor.output)

    def take_loaded_rows(self, load_id: int, name: str, rows: RowRange) -> None:
        """Rows that another worker has computed for a load's sequences."""
        if not (load := self._loads.by_id[load_id]).predates_reset:
            self.report_rows(load.sequences.values(), name, rows)

    def retract(self) -> None:
        """Preempts every running sequence. No step may be in flight."""
        while self._running:
            self._preempt(self._victim())

    def reset_prefix_cache(self, weights_id: str) -> None:
        """If the weights changed, running sequences stop adding to the prefix cache. No step may be in flight."""
        is_changed, self.weights_id, self._blocked = weights_id != self.weights_id, weights_id, None
        self._cache.flush()
        self._loads.reset(weights_id)
        if self.images:
            self.images.clear()
        for sequence in self.sequences() if is_changed else ():
            if sequence.replayed or sequence.status in (SequenceStatus.RUNNING, SequenceStatus.PINNED):
                sequence.skip_prefix_cache()

    def take_output(self) -> StepOutput:
        output, self._output_processor.output = self._output_processor.output, StepOutput()
        output.prefixes = self._cache.take_prefix_changes()
        return output

    def stats(self) -> SchedulerStats:
        waiting = len(self._waiting) + len(self._skipped) - self._num_pinned
        pools, host_pools = self._cache.counts(), self._cache.host_counts()
        return SchedulerStats(pools, len(self._running), waiting, self._preemptions, host_pools)

    def plan(self, drafts: int = 0) -> StepPlan | None:
        """The next step, with up to that many drafts for each sequence.

        None if nothing can run until a step retires, a mask is ready or a KV load ends.
        """
        while self._running or self._waiting or self._chunks.has_work:
            if self._loads.connectors:
                self.first_waiting()  # Loads start even if other prompts use the whole token budget.
            if not (should_preempt := self._should_preempt()) and (step := self._try_plan(drafts)):
                self._steps_planned = step.number
                self._in_flight.append(step)
                self._captures.request_rows(step.decodes, step.chunks, step.plan)
                if self._microbatches:
                    self._microbatches.add_inputs(step)
                return step.plan
            # Retiring may make room. If not, every sequence's tokens are then known, so any can be preempted.
            if self._in_flight or (
                not should_preempt and all(map(self._chunks.awaits_mask_or_encoder, self._running.values()))
            ):
                break
            self._preempt(self._victim())
        if self._loads.unstarted:
            self._start_loads()
        return None

    def constrained_sequences(self) -> list[Sequence]:
        """The sequences with a grammar that sample a token in the step last planned."""
        step = self._in_flight[-1]
        prompts = [sequence for sequence, _, _ in step.chunks if sequence.decode_until]
        return [sequence for sequence in step.decodes + prompts if sequence.matcher]

    def retire(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        step = self._in_flight.popleft()
        if step.plan.drafts:
            self._output_processor.take_drafts(step, result)
            if self._microbatches:
                self._microbatches.take_drafts(step, result)
        else:
            self._output_processor.take_non_speculative(step, result)
        if step.chunks and not self._should_preempt():
            self._blocked = None  # Sliding windows have freed pages, and there are new prefixes to hit.
        if self._unreported_pins:
            self._report_pins()
        if self._ending:
            self._release_ended()
        if self._loads.unstarted:
            self._start_loads()

    def _enqueue(self, sequence: Sequence, is_loaded: bool = False) -> None:
        if sequence.awaits_mask:
            self._set_aside(sequence, SequenceStatus.WAITING_FOR_GRAMMAR)
        elif sequence.request.is_pin_only:
            sequence.slot = -1  # It has had a slot if it queued for a load.
            if not self._wait_for_kv(sequence):
                self._pin_cached(sequence)
        else:
            sequence.status = SequenceStatus.WAITING
            self._waiting.push(sequence, is_loaded)

    def _set_aside(self, sequence: Sequence, status: SequenceStatus) -> None:
        sequence.status, self._skipped[sequence.id] = status, sequence

    def _wait_for_lora(self, sequence: Sequence) -> bool:
        if waits := not self._loras.may_run(sequence):
            self._waiting.remove(sequence.id)
            self._set_aside(sequence, SequenceStatus.WAITING_FOR_LORA)
            self._loras.wait(sequence, self.resume)
        return waits

    # KV loads

    def _wait_for_kv(self, sequence: Sequence) -> bool:
        if load := self._loads.join(sequence):
            self._waiting.remove(sequence.id)
            self._set_aside(sequence, SequenceStatus.WAITING_FOR_KV)
            self._queue_for_pages(load)
        return load is not None

    def _queue_for_pages(self, load: KVLoad) -> None:
        """Once the data is available, the load's first sequence waits in the queue for a slot and pages."""
        if load.is_available and load.sequences and not load.owner and load.first.id in self._skipped:
            skips_queue = load.first.request.is_pin_only and not load.connector.is_busy
            if not (skips_queue and self._loads.reserve(load, len(self._running), self._steps_planned)):
                self._waiting.push(self._skipped.pop(load.first.id))

    def first_waiting(self) -> Sequence | None:
        """The next sequence to admit, unless it is blocked. Loads that are ahead of it get their pages."""
        while (first := self._waiting.first()) and first is not self._blocked:
            if not (load := self._loads.by_sequence.get(first.id)):
                if not (self._wait_for_kv(first) or self._wait_for_lora(first)):
                    return first
            elif load.connector.is_busy:
                break
            # The next step may be half planned already.
            elif self._free_slots and self._loads.reserve(load, len(self._running), self._steps_planned + 1):
                self._waiting.remove(first.id)
                self._skipped[first.id], first.slot = first, self._free_slots.pop()
            else:
                self._blocked = first
        return None

    def _start_loads(self) -> None:
        self._loads.start_safe_loads(self._in_flight[0].number - 1 if self._in_flight else math.inf, self.weights_id)

    # Planning

    @property
    def _has_prompts(self) -> bool:
        return self._chunks.has_work or self._waiting.first() not in (None, self._blocked)

    def _try_plan(self, drafts: int) -> Step | None:
        decodes = [sequence for sequence in self._running.values() if sequence.num_scheduled < sequence.decode_until]
        if self._microbatches:
            retired = self._steps_planned - len(self._in_flight)
            decodes = self._microbatches.decodes(decodes, self._running.values(), retired)
        if self._max_drafting_batch:
            decodes = [sequence for sequence in decodes if not self._cache.awaits_verification(sequence)]
        step = self._try_drafting(decodes, drafts) if drafts else None
        if not (step := step or plan_decodes(self._steps_planned + 1, decodes, self._cache)):
            return None
        if self._has_prompts:
            self._chunks.plan(step, self._prompt_tokens(self._microbatches, step) if self._microbatches else None)
        return step if decodes or step.chunks or step.plan.encoder_chunks else None

    def _prompt_tokens(self, microbatches: Microbatches, step: Step) -> int:
        room = 0 if self._waiting.first() is self._blocked else len(self._free_slots)
        return microbatches.prompt_tokens(step, self._chunks.prefilling, itertools.islice(self._waiting, room))

    def _try_drafting(self, decodes: list[Sequence], drafts: int) -> Step | None:
        """A speculative step. No sequence is preempted to make room for drafts. In a pipeline, prompts come first."""
        if (self._microbatches and self._has_prompts) or len(decodes) > self._max_drafting_batch:
            return None
        return plan_drafts(self._steps_planned + 1, decodes, drafts, self._cache, self._microbatches)

    def admit(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Starts a waiting sequence if it fits. Its first chunk must be planned next."""
        if not (self._free_slots and self._loras.may_run(sequence) and self._find_room(sequence)):
            if sequence is self._waiting.first():
                self._blocked = sequence
            return False
        if self.images and not self.images.is_ready(sequence):
            self._cache.release(sequence, has_run=False)
            if self.images.wait(sequence):
                self._waiting.remove(sequence.id)
                self._set_aside(sequence, SequenceStatus.WAITING_FOR_IMAGES)
            return False
        self._waiting.start(sequence)
        sequence.status = SequenceStatus.RUNNING
        self._running[sequence.id] = sequence
        sequence.slot = self._free_slots.pop()
        sequence.admitted_at = time.monotonic()
        request, known = sequence.request, sequence.tokens.tolist()
        admission = NewSequence(sequence.slot, request.sampling, request.logprobs, known, request.prompt_length)
        admission.lora_id, admission.lora_slot = request.lora_id, self._loras.take(sequence)
        plan.admissions.append(admission)
        return True

    def _find_room(self, sequence: Sequence) -> bool:
        fits = self._cache.admit(sequence, len(self._running))
        if fits and sequence.replayed:
            agreed = self._captures.replay_consistent_hit(sequence, [*self._running.values(), *self._ending])
            if agreed < sequence.num_computed:
                self._cache.release(sequence, has_run=False)
                return self._cache.admit(sequence, len(self._running), hit_limit=agreed)
        return fits

    # Preemption

    def _should_preempt(self) -> bool:
        """Whether a running sequence should make way: for a higher priority, or for a request below its fair share."""
        blocked = self._blocked
        if blocked is None or blocked is not self._waiting.first():
            return False
        is_higher = any(sequence.priority < blocked.priority for sequence in self._running.values())
        return is_higher or self._waiting.is_below_fair_share(blocked)

    def _victim(self) -> Sequence:
        """Preempts by lowest priority, then by highest usage in the fair queue, then by latest admission.

        The earliest sequence of the highest priority thus always runs to its end.
        """
        usage = self._waiting.usage
        return min(reversed(self._running.values()), key=lambda sequence: (sequence.priority, -max(1, usage(sequence))))

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self._release(sequence)
        self._requeue(sequence)
        if self._running and not sequence.awaits_mask:
            self._blocked = sequence  # Otherwise it would at once take back the pages that it has just freed.

    def _requeue(self, sequence: Sequence) -> None:
        sequence.skips_prefix_cache &= bool(sequence.replayed)  # Old weights' KV is freed; replayed rows are not.
        sequence.preemptions += 1
        sequence.has_tried_kv_load = False
        self._preemptions += 1
        self._enqueue(sequence)

    # Ending

    def _finish(self, sequence: Sequence, finish: Finish) -> None:
        finish.preemptions = sequence.preemptions
        self._output_processor.output.update(sequence.id).finish = finish
        sequence.status = SequenceStatus.FINISHED
        self._loras.release(sequence)
        if sequence.matcher:
            sequence.matcher.close()
        if sequence.id in self._running:
            self._stop_running(sequence)
            self._ending.append(sequence)

    def _pin(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self._set_aside(sequence, SequenceStatus.PINNED)
        self._num_pinned += 1
        self._output_processor.output.update(sequence.id).pinned = sequence.pinned_pages(self.weights_id)

    def _pin_cached(self, sequence: Sequence) -> None:
        """It takes no slot and skips the queue, since a peer asks most often when this worker is full."""
        if not self._cache.share(sequence, len(sequence.tokens) - 1):
            self._finish(sequence, Finish("abort", message="it no longer has that prefix"))
            return
        self._set_aside(sequence, SequenceStatus.PINNED)
        self._num_pinned += 1
        self._unreported_pins.append((self._steps_planned, sequence))  # Pages are cached before they are written.
        self._report_pins()

    def _report_pins(self) -> None:
        while self._unreported_pins and self._unreported_pins[0][0] <= self._steps_planned - len(self._in_flight):
            if not (sequence := self._unreported_pins.pop(0)[1]).finished:
                self._output_processor.output.update(sequence.id).pinned = sequence.pinned_pages(self.weights_id)

    def _stop_running(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        self._waiting.stop(sequence)
        self._loras.release(sequence)
        sequence.decode_until = 0
        if sequence in self._chunks.prefilling:
            self._chunks.prefilling.remove(sequence)

    def _release_ended(self) -> None:
        retired = self._steps_planned - len(self._in_flight)
        for sequence in self._ending:
            if sequence.last_step <= retired:
                self._release(sequence)
                if sequence.status is SequenceStatus.PREEMPTING:
                    self._requeue(self._skipped.pop(sequence.id))
        self._ending = [sequence for sequence in self._ending if sequence.last_step > retired]
        if not (self._running or self._ending or self._num_pinned or self._loads.by_id):
            self._cache.check_idle()

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        if sequence.slot >= 0:
            self._free_slots.append(sequence.slot)
        self._blocked = None
