"""One lane, the stream between a router and a worker: forwards submissions, and detokenizes what comes back."""

import logging
from collections.abc import Callable, Iterator
from weakref import WeakValueDictionary

from trunkline.common.fleet import tracing
from trunkline.common.rpc.detokenizer_pb2 import (
    DetokenizerInput,
    DetokenizerOutput,
    SampleEnd,
    SampleUpdate,
    Submission,
)
from trunkline.common.rpc.worker_pb2 import Finish, WorkerInput, WorkerOutput
from trunkline.common.tasks import time_sliced
from trunkline.common.token_ids import unpack_ids
from trunkline.detokenizer.sequence import SequenceDetokenizer
from trunkline.detokenizer.stops import PatternBudget, SlowPatternError
from trunkline.detokenizer.vocabulary import Vocabulary

MESSAGE_BYTES = 2**20
_SLICE_SECONDS = 0.001  # Relaying one decode step takes several turns of the event loop.

logger = logging.getLogger(__name__)


class Relay:
    def __init__(self, vocabulary: Vocabulary | None, send_to_worker: Callable[[WorkerInput], None]) -> None:
        self._vocabulary = vocabulary
        self._send_to_worker = send_to_worker
        self._sequences: dict[int, SequenceDetokenizer] = {}
        self._pattern_budgets: WeakValueDictionary[int, PatternBudget] = WeakValueDictionary()
        self._spans: dict[int, tracing.TraceSpan] = {}  # By handle.

    @property
    def is_busy(self) -> bool:
        return bool(self._sequences)

    def close(self) -> None:
        for span in self._spans.values():
            span.end(error="the stream to the worker or the router broke")

    async def accept(self, message: DetokenizerInput) -> None:
        """Other streams go on meanwhile, since a failover can bring many long outputs at once."""
        aborts = list(message.abort)
        async for submission in time_sliced(message.submit, _SLICE_SECONDS):
            sequence = submission.sequence
            if span := tracing.child_span("detokenize", sequence.traceparent):
                self._spans[sequence.handle] = span
            budget = None
            if submission.text.stop_patterns:
                budget = self._pattern_budgets.get(submission.group) or PatternBudget()
                self._pattern_budgets[submission.group] = budget
            state = self._sequences[sequence.handle] = self._open(submission, budget)
            sent_ids = unpack_ids(sequence.output_ids)
            logger.debug("Request %r goes on from output token %d", sequence.request_id, len(sent_ids))
            # After a failover, this rebuilds the state of the stops and the parser.
            async for token_id in time_sliced(sent_ids, _SLICE_SECONDS):
                if state.early_end is None:
                    _push(state, token_id)
                if budget:
                    budget.start_step(is_replay=True)
            if state.early_end is not None:
                aborts.append(sequence.handle)
        self._send_to_worker(WorkerInput(submit=[each.sequence for each in message.submit], abort=aborts))

    def translate(self, output: WorkerOutput) -> Iterator[DetokenizerOutput]:
        """Usually yields one message. Large logprobs and per-token outputs go ahead of it in messages of their own."""
        for budget in self._pattern_budgets.values():
            budget.start_step()
        capturing: dict[int, SequenceDetokenizer] = {}
        last = self._detokenize(output, capturing)
        updates: list[SampleUpdate] = []
        ends: list[SampleEnd] = []
        for update in output.updates:
            if (state := self._sequences.get(update.handle)) is None:
                continue
            if update.HasField("cached_tokens"):
                updates.append(
                    SampleUpdate(
                        handle=update.handle, cached_tokens=update.cached_tokens, queue_seconds=update.queue_seconds
                    )
                )
                updates[-1].loaded_tokens.update(update.loaded_tokens)
                if update.HasField("dp_rank"):
                    updates[-1].dp_rank = update.dp_rank
            if update.HasField("weights"):
                updates.append(SampleUpdate(handle=update.handle, weights=update.weights))
            if update.HasField("drafts"):
                updates.append(SampleUpdate(handle=update.handle, drafts=update.drafts))
            if state.has_captures:
                state.capture(update)
                capturing[update.handle] = state
            if update.HasField("finish"):
                ends.append(_end(self._sequences.pop(update.handle), update.finish))
                if span := self._spans.pop(update.handle, None):
                    span.end()

        size = 0
        for capture in (each for state in capturing.values() for each in state.take_captures()):
            added = capture.ByteSize()
            if size and size + added > MESSAGE_BYTES:
                yield DetokenizerOutput(updates=updates)
                updates, size = [], 0
            updates.append(capture)
            size += added
        if updates or ends or last.handles:
            last.updates.extend(updates)
            last.ends.extend(ends)
            yield last

    def _open(self, submission: Submission, budget: PatternBudget | None) -> SequenceDetokenizer:
        try:
            return SequenceDetokenizer(submission, self._vocabulary, budget)
        except Exception:
            logger.exception("cannot begin request %r", submission.sequence.request_id)
        state = SequenceDetokenizer(Submission(sequence=submission.sequence), None, None)
        state.fail(500, "the detokenizer failed at the start of the output")
        return state

    def _detokenize(self, output: WorkerOutput, capturing: dict[int, SequenceDetokenizer]) -> DetokenizerOutput:
        """Also adds to `capturing` the sequences whose logprobs or per-token outputs may now be sent."""
        handles, token_ids, texts, deltas = [], [], [], []
        stopped: list[int] = []
        for handle, token_id in zip(output.handles, output.token_ids, strict=True):
            state = self._sequences.get(handle)
            if state is None or state.early_end is not None:
                continue
            handles.append(handle)
            token_ids.append(token_id)
            texts.append(_push(state, token_id))
            if state.parsed_delta is not None:
                state.parsed_delta.row = len(handles) - 1
                deltas.append(state.parsed_delta)
            if state.has_captures:
                capturing[handle] = state
            if state.early_end is not None:
                stopped.append(handle)
        if stopped:
            self._send_to_worker(WorkerInput(abort=stopped))
        return DetokenizerOutput(handles=handles, token_ids=token_ids, texts=texts, asides=deltas)


def _push(state: SequenceDetokenizer, token_id: int) -> str:
    try:
        return state.push(token_id)
    except SlowPatternError:
        state.fail(400, "stop_regex takes too long to match; use simpler or fewer patterns")
    except Exception:
        logger.exception("cannot detokenize token %d", token_id)
        state.fail(500, f"the detokenizer failed on token {token_id}")
    return ""


def _end(state: SequenceDetokenizer, finish: Finish) -> SampleEnd:
    try:
        return state.end(finish)
    except Exception:
        logger.exception("cannot end an output")
    state.fail(500, "the detokenizer failed at the end of the output")
    return state.end(finish)
