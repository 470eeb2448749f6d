"""A sample's log: its request, and every output received so far."""

import base64
import bisect
import copy
import itertools
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import xxhash

from trunkline.common.captures import CAPTURES, OWN_FIELDS, ROUTED_EXPERTS, rows_in
from trunkline.common.images import PromptImage, image_messages
from trunkline.common.rpc.detokenizer_pb2 import Aside, EncodedRows, Markup, SampleEnd, SampleUpdate, Submission
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, LogprobOptions, Logprobs, Sequence
from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.router.errors import RequestError
from trunkline.router.log.speculation import Acceptance
from trunkline.router.log.weight_versions import WeightSpans
from trunkline.router.requests.types import Prompt

_JOINED_BYTES = 64 * 1024  # Shorter pieces of rows are joined, so that a reply needs few writes.
_LARGE_RUN_VALUES = 4096
_REPLAYED_BYTES = 32 * 2**20  # Of routed experts. They must fit in one gRPC message with the rest of a sequence.


@dataclass(frozen=True, kw_only=True)
class AdmittedPrompt:
    """A tokenized and validated prompt, shared by its n samples."""

    params: Prompt
    ids: bytes  # Packed.
    max_new_tokens: int
    seed: int
    captures: dict[str, int]  # The first position of each.
    echo: str
    arrived_at: float
    spellings: dict[int, bytes]  # The bytes of each token in the request's logprobs. All its prompts share one.
    grammar: str = ""
    markup: Markup | None = None
    images: tuple[PromptImage, ...] = ()
    image_files: dict[bytes, bytes] = field(default_factory=dict, repr=False)  # In base64, by the images' digests.

    @property
    def length(self) -> int:
        return len(self.ids) // ID_BYTES

    @property
    def first_reported_position(self) -> int:
        """Where the prompt's logprobs begin. That position itself is listed without a logprob."""
        start = self.params.logprobs.prompt_start if self.params.logprobs else None
        return self.length if start is None else start


class _JoinedRanges:
    """Consecutive short ranges of logprobs, with the columns of a `Logprobs` message."""

    def __init__(self) -> None:
        self.top_ids, self.top, self.probed = array("I"), array("f"), array("f")


class LogprobLog:
    """Logprobs by position, kept packed.

    A long range stays a message, as a prompt's ranges are recorded together and converting them would block the loop.
    """

    def __init__(self, top_count: int, probe_ids: tuple[int, ...], spellings: dict[int, bytes]) -> None:
        self.top_count = top_count
        self.spellings = spellings
        self.skipped_ids: set[int] = set()
        self.support: list[bytes] = []  # Packed ids for each output token, if the request asks for them.
        self._probe_ids = probe_ids
        self._chosen = array("f")
        self._spans: list[Logprobs | _JoinedRanges] = []
        self._run_starts: list[int] = []

    @property
    def end(self) -> int:
        return self._run_starts[0] + len(self._chosen) if self._spans else 0

    def extend(self, span: Logprobs) -> None:
        self._chosen.extend(span.chosen)
        self.support += span.support
        if len(span.top) + len(span.probed) > _LARGE_RUN_VALUES:
            self._spans.append(copy.deepcopy(span))  # The original would keep other requests' outputs alive.
            self._run_starts.append(span.start)
            return
        if not (self._spans and isinstance(self._spans[-1], _JoinedRanges)):
            self._spans.append(_JoinedRanges())
            self._run_starts.append(span.start)
        last = self._spans[-1]
        last.top_ids.extend(span.top_ids)
        last.top.extend(span.top)
        last.probed.extend(span.probed)

    def token_bytes(self, token_id: int) -> bytes:
        """Without a tokenizer, or if the request asks for ids, this is `token_id:N`."""
        utf8 = self.spellings.get(token_id)
        return b"token_id:%d" % token_id if utf8 is None else utf8

    def chosen(self, position: int) -> float:
        return self._chosen[position - self._run_starts[0]]

    def top(self, position: int) -> list[tuple[float, int]]:
        span, row = self._row(position, self.top_count)
        return list(zip(span.top[row], span.top_ids[row], strict=True))

    def probed(self, position: int) -> list[tuple[float, int]]:
        span, row = self._row(position, len(self._probe_ids))
        return list(zip(span.probed[row], self._probe_ids, strict=True))

    def _row(self, position: int, width: int) -> tuple[Logprobs | _JoinedRanges, slice]:
        index = bisect.bisect(self._run_starts, position) - 1
        first = (position - self._run_starts[index]) * width
        return self._spans[index], slice(first, first + width)


class RowLog:
    """Captured rows as one base64 text, kept in pieces. One growing buffer would be copied again and again."""

    def __init__(self, joins: bool) -> None:
        """Unless it `joins` short pieces, it keeps the gRPC messages: a prompt's large rows take seconds to copy."""
        self.count, self._joins = 0, joins
        self._pieces: list[bytes | EncodedRows] = [b""]

    @property
    def tail(self) -> bytes:
        return _text(self._pieces[-1])[-4:]

    def extend(self, rows: EncodedRows) -> None:
        self.count += rows.count
        piece, last = rows.base64 if self._joins else rows, self._pieces[-1]
        if isinstance(piece, bytes) and isinstance(last, bytes) and len(last) + len(piece) <= _JOINED_BYTES:
            self._pieces[-1] = _unpadded(last) + piece
        else:
            self._pieces.append(piece)

    def pieces(self) -> Iterator[bytes]:
        yield from filter(None, map(_unpadded, map(_text, self._pieces[:-1])))
        yield _text(self._pieces[-1])

    def last_rows(self, max_bytes: int) -> bytes:
        """The last whole rows that fit in `max_bytes`, decoded."""
        if not self.count:
            return b""
        pieces = list(self.pieces())
        size = sum(map(len, pieces)) // 4 * 3 - self.tail.count(b"=")
        wanted = missing = min(size, max_bytes - max_bytes % (size // self.count))
        decoded = []
        for piece in reversed(pieces):
            if missing <= 0:
                break
            decoded.append(base64.b64decode(piece))
            missing -= len(decoded[-1])
        return b"".join(reversed(decoded))[-wanted:]


def _text(piece: bytes | EncodedRows) -> bytes:
    return piece if isinstance(piece, bytes) else piece.base64


def _unpadded(text: bytes) -> bytes:
    """The next piece encodes a padded last group again."""
    return text[:-4] if text.endswith(b"=") else text


class OutputPart(NamedTuple):
    """A stretch of reasoning or of content, or one whole tool call, whose text is its arguments."""

    kind: Literal["reasoning", "content", "call"]
    text: str
    name: str = ""
    number: int = 0  # Among the sample's calls.


class Sample:
    def __init__(self, sample_id: str, index: int, prompt: AdmittedPrompt, sample_index: int) -> None:
        self.id = sample_id
        self.index = index  # Among all the samples of its request.
        self.prompt = prompt
        self.sample_index = sample_index  # Among the samples of its prompt.
        self.output_ids: list[int] = []
        self.texts: list[str] = []  # One for each output id, plus any text released at the end.
        self._reasonings: dict[int, str] = {}  # This and `_calls` are keyed by the index in `texts`.
        self._calls: dict[int, list[OutputPart]] = {}
        self.call_count = self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.cached_by_tier: dict[str, int] = {}  # Of "device", "host", "storage" and "peer", those that had some.
        self.queue_seconds: float | None = None  # None until it has run.
        self.worker_id: str | None = None  # Of the latest attempt.
        self.dp_rank: int | None = None
        self.weights = WeightSpans()
        self.acceptance = Acceptance()
        wanted = prompt.params.logprobs
        self.logprobs = LogprobLog(wanted.top_count, wanted.probe_ids, prompt.spellings) if wanted else None
        self.captures = {name: RowLog(joins=not CAPTURES[name].large) for name in prompt.captures}
        self.reserved_captures = [name for name in prompt.captures if CAPTURES[name].large]  # See `CaptureBudget`.
        self.end: SampleEnd | None = None
        self.finish_kind: int = FINISH_KIND_ABORT  # A copy from `end`, since a protobuf's fields are slow to read.
        self.first_token_at = self.ended_at = 0.0

    @property
    def required_length(self) -> int:
        """The sequence length that a worker must support. Without max_tokens, the output shrinks to fit the worker."""
        budget, prompt = self.prompt.params.decoding.budget, self.prompt
        least = max(len(self.output_ids) + 1, budget.min_tokens) if budget.max_tokens is None else budget.max_tokens
        return prompt.length + min(least, prompt.max_new_tokens)

    def submission(self, handle: int, request_key: int, longest_sequence: int) -> Submission:
        """The request for a worker. After a failover, it resumes from the end of the log."""
        prompt, params = self.prompt, self.prompt.params
        sequence = Sequence(
            handle=handle,
            request_key=request_key,
            request_id=self.id,
            prompt_ids=prompt.ids,
            images=image_messages(prompt.images),
            output_ids=pack_ids(self.output_ids),
            sampling=params.decoding.sampling,
            cache_salt=params.cache_salt,
            lora_id=params.lora.id if params.lora else "",
            priority=params.priority,
            grammar=prompt.grammar,
            dp_rank=params.dp_rank,
        )
        sequence.sampling.max_new_tokens = min(prompt.max_new_tokens, longest_sequence - prompt.length)
        sequence.sampling.min_new_tokens = min(params.decoding.budget.min_tokens, prompt.max_new_tokens)
        sequence.sampling.seed = prompt.seed
        sequence.sampling.sample_index = self.sample_index
        submission = Submission(sequence=sequence, text=params.decoding.text, group=request_key, markup=prompt.markup)
        if wanted := params.logprobs:
            logprobs_end = self.logprobs.end if self.logprobs is not None else 0
            start = max(prompt.first_reported_position, logprobs_end - 1)
            submission.text.spell_logprobs = wanted.with_text
            submission.sequence.logprobs.CopyFrom(
                LogprobOptions(
                    prompt_start=start if start < prompt.length else None,
                    top_count=wanted.top_count,
                    probe_ids=wanted.probe_ids,
                    as_sampled=wanted.as_sampled,
                    with_support=wanted.with_support,
                )
            )
        for name, rows in self.captures.items():
            start = prompt.captures[name] + rows.count
            if name in OWN_FIELDS:
                setattr(submission.sequence, f"{name}_start", start)
                setattr(submission, f"{name}_tail", rows.tail)
            else:
                submission.sequence.captures.add(name=name, start=start)
                submission.capture_tails.add(name=name, base64=rows.tail)
        if routes := self.captures.get(ROUTED_EXPERTS):
            submission.sequence.reported_routed_experts = routes.last_rows(_REPLAYED_BYTES)
            submission.sequence.routes_weights_id = self.weights.only_id
        return submission

    def record(self, update: SampleUpdate) -> None:
        if update.HasField("cached_tokens") and self.queue_seconds is None:  # Keeps the first attempt's.
            self.cached_tokens, self.queue_seconds = update.cached_tokens, update.queue_seconds
            by_tier = {"device": update.cached_tokens - sum(update.loaded_tokens.values()), **update.loaded_tokens}
            self.cached_by_tier = {tier: tokens for tier, tokens in by_tier.items() if tokens}
        if update.HasField("dp_rank"):
            self.dp_rank = update.dp_rank
        if update.HasField("weights"):
            self.weights.note(update.weights, len(self.output_ids))
        if update.HasField("drafts"):
            self.acceptance.add(update.drafts)
        if self.logprobs is not None:
            for span in update.logprobs:
                self.logprobs.extend(span)
            for spelling in update.spellings:
                self.logprobs.spellings[spelling.token_id] = spelling.utf8
                if spelling.skipped:
                    self.logprobs.skipped_ids.add(spelling.token_id)
        for name, log in self.captures.items():
            for rows in rows_in(update, name):
                log.extend(rows)

    def add_parsed_delta(self, aside: Aside) -> None:
        """Records parsed reasoning and calls. Call it before appending the same token's text."""
        self.reasoning_tokens = max(self.reasoning_tokens, aside.reasoning_tokens)
        if aside.reasoning:
            self._reasonings[len(self.texts)] = aside.reasoning
        for call in aside.calls:
            self._calls.setdefault(len(self.texts), []).append(
                OutputPart("call", call.arguments, call.name, self.call_count)
            )
            self.call_count += 1

    def parts(self, start: int = 0) -> list[OutputPart]:
        """The reasoning, content and calls from output token `start` on, in order."""
        if not (self._reasonings or self._calls):
            return [OutputPart("content", text)] if (text := "".join(self.texts[start:])) else []
        pieces: list[OutputPart] = []
        for index, text in enumerate(self.texts[start:], start):
            pieces += (OutputPart("reasoning", self._reasonings.get(index, "")), OutputPart("content", text))
            pieces += self._calls.get(index, ())
        spans = itertools.groupby((piece for piece in pieces if piece.text), lambda piece: (piece.kind, *piece[2:]))
        return [OutputPart(kind, "".join(piece.text for piece in span), *call) for (kind, *call), span in spans]

    def derived_id(self, prefix: str, number: int) -> str:
        """An id for one of its calls or items. The length keeps it unique if a client reuses a rid."""
        return f"{prefix}_{xxhash.xxh3_128_hexdigest(f'{self.prompt.length} {number} {self.id}'.encode())[:24]}"

    def close(self, end: SampleEnd) -> None:
        self.add_parsed_delta(end.aside)
        self.texts.append(end.text)
        self.end, self.finish_kind = end, end.finish.kind
        self.ended_at = time.monotonic()

    @property
    def error(self) -> RequestError | None:
        """Why the sample failed. An abort by the client is not a failure."""
        if self.finish_kind == FINISH_KIND_ABORT and self.end and self.end.finish.status_code:
            return RequestError(self.end.finish.message, self.end.finish.status_code)
        return None

    @property
    def matched_stop(self) -> str | int | None:
        if self.end is None:
            return None
        if self.end.HasField("matched_text"):
            return self.end.matched_text
        return self.end.finish.matched_token if self.end.finish.HasField("matched_token") else None

    def prompt_logprob_range(self) -> range:
        """The prompt positions to report logprobs for. After an early abort, only those that were computed."""
        start, length = self.prompt.first_reported_position, self.prompt.length
        return range(start, min(length, max(start + 1, self.logprobs.end if self.logprobs is not None else 0)))


class Cursor:
    """Tracks how much of a sample's output a reply has sent."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.tokens = 0
        self.has_started = False

    def advance(self) -> tuple[list[int], str]:
        """Returns the ids and the text since the last call."""
        start, sample = self.tokens, self.sample
        self.tokens = len(sample.output_ids)
        self.has_started = True
        return sample.output_ids[start:], "".join(sample.texts[start:])
