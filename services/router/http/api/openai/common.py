"""Request fields and reply rendering shared by chat and completions."""

import itertools
import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from trunkline.common.rpc.worker_pb2 import FINISH_KIND_LENGTH, FINISH_KIND_STOP
from trunkline.common.settings import Settings
from trunkline.common.token_ids import unpack_ids
from trunkline.router.errors import RequestError
from trunkline.router.http.api import options
from trunkline.router.http.api.native.view import cached_tokens_details, captured_fields
from trunkline.router.http.declarations import Fields, object_of
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import DONE, Events, Reply, event, event_pieces, flat_error
from trunkline.router.http.sliced_json import SAMPLE_VALUES, sliced_list
from trunkline.router.log.sample import Cursor, Sample
from trunkline.router.requests import limits
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import LogprobRequest

Choice = dict[str, Any]


class ChoiceFields(Fields, kw_only=True):
    """The number of choices, their length, and the form of their logprobs."""

    n: Annotated[int, Meta(ge=1, le=limits.OPENAI_N)] = 1
    max_tokens: options.TokenCount
    min_tokens: options.TokenCount
    logprobs_mode: options.LogprobsMode = "raw"
    return_tokens_as_token_ids: bool = False

    def logprob_request(self, top_count: int, with_prompt: bool = False) -> LogprobRequest:
        return LogprobRequest(
            prompt_start=0 if with_prompt else None,
            top_count=top_count,
            with_text=not self.return_tokens_as_token_ids,
            as_sampled=self.logprobs_mode == "sampled",
        )


class StreamOptions(Fields, kw_only=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ReplyFields(Fields, kw_only=True):
    stream_options: Annotated[Field, object_of(StreamOptions)]
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_cached_tokens_details: bool = False
    return_meta_info: bool = False

    def __post_init__(self) -> None:
        StreamOptions.read(self.stream_options)


def finish_reason(sample: Sample) -> str:
    assert sample.end is not None
    reasons = {FINISH_KIND_STOP: "tool_calls" if sample.call_count else "stop", FINISH_KIND_LENGTH: "length"}
    return reasons.get(sample.end.finish.kind, "abort")


def token_text(utf8: bytes) -> str:
    """A token's text. A partial UTF-8 character is escaped as OpenAI does, so that such tokens stay distinct."""
    try:
        return utf8.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


class OpenAIReply(Reply):
    """Subclasses write the part of a choice that differs between chat and completions."""

    kinds: ClassVar[tuple[str, str]]  # The values of `object` in a whole reply and in a chunk.
    _with_meta_info = False  # Each choice has /generate's `meta_info`, which holds its captures.

    def __init__(self, fields: ReplyFields, generation: RequestStream, settings: Settings) -> None:
        self._stream_options = StreamOptions.read(fields.stream_options)
        self._with_cache_details = fields.return_cached_tokens_details
        self._with_output_ids = fields.return_token_ids
        self._with_prompt_ids = fields.return_token_ids or fields.return_prompt_token_ids
        self._model = generation.model
        self._samples = generation.samples
        self._weight_version = generation.weight_version
        self._cursors = [Cursor(sample) for sample in generation.samples]
        self._reports_cache = settings.enable_cache_report
        self._head = {
            "id": generation.request.id,
            "object": self.kinds[generation.request.stream],
            "created": int(time.time()),
            "model": generation.request.model_name,
        }

    @abstractmethod
    def _content(self, sample: Sample, ids: list[int], text: str) -> Choice: ...

    @abstractmethod
    def _deltas(self, sample: Sample, ids: list[int], text: str, must_send: bool) -> list[Choice]:
        """Returns at least one delta if `must_send` is set or the sample has ended."""

    def whole(self) -> Any:
        choices = sliced_list(map(self._whole_choice, self._samples), len(self._samples), SAMPLE_VALUES)
        reply = {**self._head, "choices": choices, "usage": self._total_usage()}
        return reply | self._metadata(self._samples[0]) | self._extensions()

    def events(self, sample: Sample) -> Events:
        if sample.end is not None and (error := sample.error):
            raise error
        cursor = self._cursors[sample.index]
        is_first = not cursor.has_started
        ids, text = cursor.advance()
        must_send = bool(ids) and (self._with_prompt_ids or sample.logprobs is not None)
        choices = [self._choice(sample, part) for part in self._deltas(sample, ids, text, must_send)]
        if self._with_output_ids and choices:
            choices[0]["token_ids"] = ids
        if is_first and self._with_prompt_ids and choices:
            choices[0]["prompt_token_ids"] = unpack_ids(sample.prompt.ids)
        if sample.end is not None:
            choices[-1] |= self._ending(sample)
        chunks = [self._chunk(sample, choice) for choice in choices]
        if sample.end is not None:
            chunks[-1] |= self._metadata(sample)
        if sample.logprobs is None:
            return b"".join(map(event, chunks))
        return itertools.chain.from_iterable(map(event_pieces, chunks))

    def closing(self) -> Events:
        tails = [self._extensions(), {"usage": self._total_usage()} if self._stream_options.include_usage else {}]
        return itertools.chain(*(event_pieces({**self._head, "choices": [], **tail}) for tail in tails if tail), [DONE])

    def failure(self, error: RequestError) -> bytes:
        return event({"error": flat_error(error) | {"code": error.code or error.status}}) + DONE

    def _whole_choice(self, sample: Sample) -> Choice:
        ids, text = self._cursors[sample.index].advance()
        choice = self._choice(sample, self._content(sample, ids, text)) | self._ending(sample)
        name, name_in_metadata = self._weight_version(sample), self._weight_version(self._samples[0])
        if name != name_in_metadata:
            choice.setdefault("weight_versions", [{"version": name, "start": 0, "end": len(ids)}])
        if self._with_output_ids:
            choice["token_ids"] = ids
        if self._with_prompt_ids:
            choice["prompt_token_ids"] = unpack_ids(sample.prompt.ids)
        return choice

    def _chunk(self, sample: Sample, choice: Choice) -> dict[str, Any]:
        usage = self._usage([sample], [sample]) if self._stream_options.continuous_usage_stats else None
        return {**self._head, "choices": [choice], "usage": usage}

    def _choice(self, sample: Sample, part: Choice) -> Choice:
        return {"index": sample.index, "logprobs": None, **part, "finish_reason": None, "matched_stop": None}

    def _metadata(self, sample: Sample) -> dict[str, Any]:
        return {"metadata": {"weight_version": self._weight_version(sample)}}

    def _ending(self, sample: Sample) -> Choice:
        spans = sample.weights.fields(len(sample.output_ids))
        return {"finish_reason": finish_reason(sample), "matched_stop": sample.matched_stop, **spans}

    def _total_usage(self) -> dict[str, Any]:
        firsts = [sample for sample in self._samples if sample.sample_index == 0]
        return self._usage(firsts, self._samples)

    def _usage(self, one_per_prompt: list[Sample], samples: list[Sample]) -> dict[str, Any]:
        completion_tokens = sum(len(sample.output_ids) for sample in samples)
        reasoning_tokens = sum(sample.reasoning_tokens for sample in samples)
        prompt_tokens = sum(sample.prompt.length for sample in one_per_prompt)
        cached_tokens = sum(sample.cached_tokens for sample in one_per_prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens} if self._reports_cache else None,
            "reasoning_tokens": reasoning_tokens,
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }

    def _extensions(self) -> dict[str, Any]:
        first = self._samples[0]
        fields = {} if self._with_meta_info else captured_fields(first, self._model)
        if self._with_cache_details:
            fields["cached_tokens_details"] = cached_tokens_details(first)
        return {"sglext": fields} if fields else {}
