"""`/generate`, SGLang's native route."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta
from starlette.responses import Response

from trunkline.common.token_ids import unpack_ids
from trunkline.router.errors import MalformedError, RequestError
from trunkline.router.http.api import options, unsupported
from trunkline.router.http.api.constraints import GrammarFields, read_constraints
from trunkline.router.http.api.images import read_image_data
from trunkline.router.http.api.native.view import NativeView
from trunkline.router.http.declarations import PER_PROMPT, JsonList, TextOrList, json_types, schema
from trunkline.router.http.fields import INT64_MAX, Field, show
from trunkline.router.http.generate import (
    DONE,
    Dialect,
    Events,
    Parsed,
    Reply,
    error_type,
    event,
    event_pieces,
    json_response,
)
from trunkline.router.http.sliced_json import SAMPLE_VALUES, sliced_list
from trunkline.router.log.sample import Sample
from trunkline.router.requests import limits
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import DecodeParams, LogprobRequest, Model

_DEFAULT_MAX_NEW_TOKENS = 128


class NativeSamplingFields(options.SamplingFields, kw_only=True):
    UNSUPPORTED: ClassVar = unsupported.SAMPLING

    max_new_tokens: options.TokenCount
    min_new_tokens: options.TokenCount
    n: Annotated[int, Meta(ge=1, le=limits.NATIVE_N)] = 1
    sampling_seed: options.Seed


_SAMPLING_SCHEMA = schema(NativeSamplingFields, GrammarFields)
_SAMPLING_KEYS = {*_SAMPLING_SCHEMA["properties"], *unsupported.SAMPLING}
_SAMPLING_PARAMS = Meta(extra_json_schema={"anyOf": [_SAMPLING_SCHEMA, {"type": "array", "items": _SAMPLING_SCHEMA}]})
_Start = Annotated[int, Meta(ge=-1, le=INT64_MAX)]


class GenerateFields(options.RequestFields, kw_only=True):
    UNSUPPORTED: ClassVar = {
        key: each for key, each in options.RequestFields.UNSUPPORTED.items() if key != "image_data"
    }

    text: TextOrList
    image_data: Annotated[Field, json_types("string", "object", "array")]
    input_ids: JsonList
    sampling_params: Annotated[Field, _SAMPLING_PARAMS]
    return_logprob: bool | Annotated[list[bool | None], PER_PROMPT] = False
    logprob_start_len: _Start | Annotated[list[_Start | None], PER_PROMPT] = -1
    top_logprobs_num: options.TopCount | Annotated[list[options.TopCount | None], PER_PROMPT] = 0
    token_ids_logprob: JsonList
    return_text_in_logprobs: bool = False
    logprobs_mode: options.LogprobsMode = "raw"
    return_prompt_token_ids: bool = False

    @property
    def is_batch(self) -> bool:
        return self.text.is_list or options.is_id_batch(self.input_ids)


class UnknownSamplingKeyError(RequestError):
    pass


class NativeReply(Reply):
    def __init__(self, fields: GenerateFields, generation: RequestStream, is_cumulative: bool) -> None:
        self._samples = generation.samples
        self._views = [
            NativeView(sample, generation.model, cumulative=is_cumulative, sample_count=len(self._samples))
            for sample in self._samples
        ]
        self._is_array = fields.is_batch or generation.request.n > 1
        self._with_prompt_ids = fields.return_prompt_token_ids

    def whole(self) -> Any:
        if not self._is_array:
            return self._take(self._samples[0])
        return sliced_list(map(self._take, self._samples), len(self._samples), SAMPLE_VALUES)

    def events(self, sample: Sample) -> Events:
        output = self._take(sample)
        if self._is_array:
            output["index"] = sample.index
        return event(output) if sample.logprobs is None and sample.end is None else event_pieces(output)

    def failure(self, error: RequestError) -> bytes:
        return _failure(error)

    def _take(self, sample: Sample) -> dict[str, Any]:
        output = self._views[sample.index].take()
        if self._with_prompt_ids and sample.end is not None:
            output["prompt_token_ids"] = unpack_ids(sample.prompt.ids)
        return output


class NativeDialect(Dialect):
    fields = (GenerateFields,)
    checks_content_type = False
    reply_type = NativeReply

    def parse(self, body: Field, model: Model) -> Parsed:
        fields = GenerateFields.read(body)
        if fields.text.is_set == fields.input_ids.is_set:
            raise RequestError("exactly one of text and input_ids must be given")
        sources = (
            options.read_texts(fields.text) if fields.text.is_set else options.read_id_lists(fields.input_ids, model)
        )
        decodings, n = _read_decodings(fields.sampling_params, model, len(sources))
        images = read_image_data(fields.image_data, model, len(sources), fields.is_batch)
        prompts = [
            {"source": source.value, "field": source.name, "decoding": decoding, "logprobs": logprobs, "images": files}
            for source, decoding, logprobs, files in zip(
                sources, decodings, _read_logprobs(fields, model, len(sources)), images, strict=True
            )
        ]
        is_cumulative = fields.stream and not self._settings.incremental_streaming_output
        request = fields.request(model, prompts, n, fields.is_batch)
        return request, lambda generation: self.reply_type(fields, generation, is_cumulative)

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        if error.status >= 500 or isinstance(error, MalformedError):
            return super().refusal(error, body)
        if isinstance(error, UnknownSamplingKeyError):
            return json_response({"error": error.message}, error.status)
        if body and body["stream"].value is True:  # SGLang's clients look for this error in the stream.
            return Response(_failure(error), media_type="text/event-stream")
        code = {"code": error.code} if error.code else {}
        return json_response({"error": {"message": error.message, **code}}, error.status)


def _failure(error: RequestError) -> bytes:
    cause = {"message": error.message, "type": error_type(error), "code": error.code or error.status}
    return event({"error": cause | {"retryable": False}}) + DONE


def _read_decodings(field: Field, model: Model, count: int) -> tuple[list[DecodeParams], int]:
    """Each prompt's sampling parameters, and the n that they must share."""
    decodings, ns = zip(*field.for_prompts(count, field.is_list, lambda each: _read_decoding(each, model)), strict=True)
    if len(set(ns)) > 1:
        field.refuse("must have the same n for every prompt")
    return list(decodings), ns[0]


def _read_decoding(given: Field, model: Model) -> tuple[DecodeParams, int]:
    if unknown := given.mapping().keys() - _SAMPLING_KEYS:
        raise UnknownSamplingKeyError(f"{given.name} has the unknown key {show(min(unknown))}")
    fields = NativeSamplingFields.read(given)
    # Only here does a null differ from a missing key: it asks for the whole context.
    default = None if "max_new_tokens" in given.mapping() else _DEFAULT_MAX_NEW_TOKENS
    budget = options.read_budget(fields.max_new_tokens, fields.min_new_tokens, default)
    constraints = read_constraints(GrammarFields.read(given))
    return fields.decoding(model, budget, fields.sampling_seed, {}, constraints), fields.n


def _read_logprobs(fields: GenerateFields, model: Model, count: int) -> list[LogprobRequest | None]:
    probes = fields.token_ids_logprob
    is_nested = probes.is_list and any(isinstance(item, list) for item in probes.value[: count + 1])
    ids = probes.for_prompts(count, is_nested, lambda each: tuple(each.token_ids(model.vocab_size, limits.PROBE_IDS)))
    columns = [fields.per_prompt(name, count) for name in ("return_logprob", "logprob_start_len", "top_logprobs_num")]
    return [
        LogprobRequest(
            prompt_start=None if start == -1 else start,
            top_count=top_count,
            probe_ids=probed,
            with_text=fields.return_text_in_logprobs and model.has_tokenizer,
            as_sampled=fields.logprobs_mode == "sampled",
        )
        if is_wanted
        else None
        for is_wanted, start, top_count, probed in zip(*columns, ids, strict=True)
    ]
