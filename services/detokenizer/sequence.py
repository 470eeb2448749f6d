"""The detokenizer's state for one sequence: its decoder, stops, parser, logprobs and per-token outputs."""

import functools
from array import array
from collections.abc import Container, Iterator

from trunkline.common.captures import OWN_FIELDS, add_rows, requested_starts, rows_in
from trunkline.common.rpc.detokenizer_pb2 import Aside, SampleEnd, SampleUpdate, Submission
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, FINISH_KIND_STOP, Finish, SequenceUpdate
from trunkline.common.token_ids import ID_BYTES
from trunkline.detokenizer.captures import LogprobQueue, RowEncoder, TokenBytes
from trunkline.detokenizer.deltas import DeltaParser
from trunkline.detokenizer.stops import PatternBudget, StopMatcher
from trunkline.detokenizer.vocabulary import TextDecoder, Vocabulary

_MAX_UNPACKED_IDS = 64


@functools.lru_cache(64)
def _shared_set(ids: tuple[int, ...]) -> Container[int]:
    """The samples of a request share the result. A long list stays packed, as each prompt may have its own."""
    return frozenset(ids) if len(ids) <= _MAX_UNPACKED_IDS else array("I", ids)


class SequenceDetokenizer:
    def __init__(self, submission: Submission, vocabulary: Vocabulary | None, budget: PatternBudget | None) -> None:
        sequence, options = submission.sequence, submission.text
        self._handle = sequence.handle
        self._length = len(sequence.prompt_ids) // ID_BYTES
        trims_stop_token = not (options.keep_stop or sequence.sampling.ignore_eos)
        self._trimmed_ids = _shared_set(tuple(sequence.sampling.stop_token_ids if trims_stop_token else ()))
        self._parser = self._decoder = None
        if vocabulary:
            self._parser = DeltaParser(submission.markup, vocabulary) if submission.HasField("markup") else None
            kept_ids = self._parser.kept_ids if self._parser else frozenset()
            self._decoder = TextDecoder(vocabulary, options.skip_special_tokens, kept_ids, options.starts_reply)
        self._stops = None
        if options.stop_strings or options.stop_patterns:
            self._stops = StopMatcher(options.stop_strings, options.stop_patterns, options.keep_stop, budget)
        self._logprobs = LogprobQueue()
        tails = {name: getattr(submission, f"{name}_tail") for name in OWN_FIELDS}
        tails |= {rows.name: rows.base64 for rows in submission.capture_tails}
        self._rows = {name: RowEncoder(tails.get(name, b"")) for name in requested_starts(sequence)}
        self._token_bytes = None
        if vocabulary and self._decoder and options.spell_logprobs:
            self._token_bytes = TokenBytes(sequence, vocabulary.spell, self._decoder.skipped_ids)
        self.has_captures = bool(self._rows) or sequence.HasField("logprobs")
        # Set when the detokenizer ends the sequence. Later tokens are dropped until the worker confirms the abort.
        self.early_end: SampleEnd | None = None
        self.parsed_delta: Aside | None = None  # The latest token's reasoning and tool calls.

    def push(self, token_id: int) -> str:
        """Returns the text that is final after this token."""
        self._length += 1
        if self._token_bytes:
            self._token_bytes.mentioned.add(token_id)
        text = "" if self._decoder is None or token_id in self._trimmed_ids else self._decoder.push(token_id)
        if self._stops and text:
            text = self._stops.push(text)
            if self._stops.matched is not None:
                self.early_end = SampleEnd(finish=Finish(kind=FINISH_KIND_STOP), matched_text=self._stops.matched)
        if self._parser:
            text, self.parsed_delta = self._parser.push(token_id, text)
            if self._parser.is_complete and self.early_end is None:
                self.early_end = SampleEnd(finish=Finish(kind=FINISH_KIND_STOP))
        return text

    def fail(self, status_code: int, message: str) -> None:
        self._parser = self.parsed_delta = None
        self.early_end = SampleEnd(finish=Finish(kind=FINISH_KIND_ABORT, status_code=status_code, message=message))

    def capture(self, update: SequenceUpdate) -> None:
        for span in update.logprobs:
            self._logprobs.add(span)
        for name, encoder in self._rows.items():
            for rows in rows_in(update, name):
                encoder.add(rows)

    def take_captures(self) -> Iterator[SampleUpdate]:
        """The outputs for the tokens so far. The last token has had no forward pass, so it has no row."""
        spans = list(self._logprobs.take(self._length))
        spellings = []
        if self._token_bytes:
            self._token_bytes.mentioned.update(*(span.top_ids for span in spans))
            spellings = self._token_bytes.take()
        if spans or spellings:
            yield SampleUpdate(handle=self._handle, logprobs=spans, spellings=spellings)
        for name, encoder in self._rows.items():
            for rows in encoder.take(self._length - 1):
                add_rows(update := SampleUpdate(handle=self._handle), name, rows)
                yield update

    def end(self, finish: Finish) -> SampleEnd:
        if (end := self.early_end) is None:
            held = (self._stops.held if self._stops else "") + (self._decoder.flush() if self._decoder else "")
            end = SampleEnd(finish=finish, text=held)
        end.handle, end.finish.preemptions = self._handle, finish.preemptions
        if self._parser and not self._parser.is_complete:
            end.text, delta = self._parser.finish(end.text, was_cut=end.finish.kind != FINISH_KIND_STOP)
            end.aside.CopyFrom(delta or Aside())
        return end
