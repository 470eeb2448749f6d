"""The state of one lane: turns the router's messages into the worker's, and the worker's into the router's."""

import logging
from collections.abc import Callable, Iterable, Iterator
from weakref import WeakValueDictionary

from trunkline.common.rpc.detokenizer_pb2 import (
    DetokenizerInput,
    DetokenizerOutput,
    SampleEnd,
    SampleUpdate,
    Submission,
)
from trunkline.common.rpc.worker_pb2 import Finish, WorkerInput, WorkerOutput
from trunkline.common.token_ids import unpack_ids
from trunkline.detokenizer.stops import PatternBudget, SlowPatternError
from trunkline.detokenizer.transcript import Transcript
from trunkline.detokenizer.vocabulary import Vocabulary

MESSAGE_BYTES = 2**20

logger = logging.getLogger(__name__)


class Relay:
    def __init__(self, vocabulary: Vocabulary | None, send_to_worker: Callable[[WorkerInput], None]) -> None:
        self._vocabulary = vocabulary
        self._send_to_worker = send_to_worker
        self._transcripts: dict[int, Transcript] = {}
        self._pattern_budgets: WeakValueDictionary[int, PatternBudget] = WeakValueDictionary()

    @property
    def is_busy(self) -> bool:
        return bool(self._transcripts)

    def accept(self, message: DetokenizerInput) -> None:
        aborts = list(message.abort)
        for submission in message.submit:
            sequence = submission.sequence
            budget = None
            if submission.text.stop_patterns:
                budget = self._pattern_budgets.get(submission.group) or PatternBudget()
                self._pattern_budgets[submission.group] = budget
            transcript = self._transcripts[sequence.handle] = self._open(submission, budget)
            sent_ids = unpack_ids(sequence.output_ids)
            logger.debug("Request %r goes on from output token %d", sequence.request_id, len(sent_ids))
            for token_id in sent_ids:  # Brings stop matching and all else to where an earlier attempt was.
                if transcript.early_end is None:
                    _push(transcript, token_id)
                if budget:
                    budget.start_step(is_replay=True)
            if transcript.early_end is not None:
                aborts.append(sequence.handle)
        self._send_to_worker(WorkerInput(submit=[each.sequence for each in message.submit], abort=aborts))

    def translate(self, output: WorkerOutput) -> Iterator[DetokenizerOutput]:
        """One message, after any that it takes to keep the updates within the size bound."""
        for budget in self._pattern_budgets.values():
            budget.start_step()
        capturing: dict[int, Transcript] = {}
        last = self._transcribe(output, capturing)
        updates: list[SampleUpdate] = []
        ends: list[SampleEnd] = []
        for update in output.updates:
            if (transcript := self._transcripts.get(update.handle)) is None:
                continue
            if update.HasField("cached_tokens"):
                updates.append(
                    SampleUpdate(
                        handle=update.handle, cached_tokens=update.cached_tokens, queue_seconds=update.queue_seconds
                    )
                )
                if update.HasField("dp_rank"):
                    updates[-1].dp_rank = update.dp_rank
            if update.HasField("weights"):
                updates.append(SampleUpdate(handle=update.handle, weights=update.weights))
            if update.HasField("drafts"):
                updates.append(SampleUpdate(handle=update.handle, drafts=update.drafts))
            if transcript.has_captures:
                transcript.capture(update)
                capturing[update.handle] = transcript
            if update.HasField("finish"):
                ends.append(_end(self._transcripts.pop(update.handle), update.finish))

        size = 0
        for capture in _captures(capturing.values()):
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

    def _open(self, submission: Submission, budget: PatternBudget | None) -> Transcript:
        try:
            return Transcript(submission, self._vocabulary, budget)
        except Exception:
            logger.exception("cannot begin request %r", submission.sequence.request_id)
        transcript = Transcript(Submission(sequence=submission.sequence), None, None)
        transcript.fail(500, "the detokenizer failed at the start of the output")
        return transcript

    def _transcribe(self, output: WorkerOutput, capturing: dict[int, Transcript]) -> DetokenizerOutput:
        """Turns the tokens into text, and adds to `capturing` the sequences that may now have captures to send."""
        handles, token_ids, texts, asides = [], [], [], []
        stopped: list[int] = []
        for handle, token_id in zip(output.handles, output.token_ids, strict=True):
            transcript = self._transcripts.get(handle)
            if transcript is None or transcript.early_end is not None:
                continue
            handles.append(handle)
            token_ids.append(token_id)
            texts.append(_push(transcript, token_id))
            if transcript.aside is not None:
                transcript.aside.row = len(handles) - 1
                asides.append(transcript.aside)
            if transcript.has_captures:
                capturing[handle] = transcript
            if transcript.early_end is not None:
                stopped.append(handle)
        if stopped:
            self._send_to_worker(WorkerInput(abort=stopped))
        return DetokenizerOutput(handles=handles, token_ids=token_ids, texts=texts, asides=asides)


def _push(transcript: Transcript, token_id: int) -> str:
    try:
        return transcript.push(token_id)
    except SlowPatternError:
        transcript.fail(400, "stop_regex takes too long to match; use simpler or fewer patterns")
    except Exception:
        logger.exception("cannot detokenize token %d", token_id)
        transcript.fail(500, f"the detokenizer failed on token {token_id}")
    return ""


def _end(transcript: Transcript, finish: Finish) -> SampleEnd:
    try:
        return transcript.end(finish)
    except Exception:
        logger.exception("cannot end an output")
    transcript.fail(500, "the detokenizer failed at the end of the output")
    return transcript.end(finish)


def _captures(transcripts: Iterable[Transcript]) -> Iterator[SampleUpdate]:
    for transcript in transcripts:
        yield from transcript.take_captures()
