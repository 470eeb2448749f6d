"""`/generate`, SGLang's own route."""

from typing import Any

from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.common.token_ids import unpack_ids
from trunkline.router.errors import MalformedError, RequestError
from trunkline.router.http.admin.sessions import read_session_turn
from trunkline.router.http.api import options
from trunkline.router.http.api.constraints import GRAMMARS, read_demands
from trunkline.router.http.api.native.view import NativeView
from trunkline.router.http.fields import Field, show
from trunkline.router.http.generate import DONE, error_type, event, flat_error, json_response
from trunkline.router.log.sample import Sample
from trunkline.router.requests import limits
from trunkline.router.requests.stream import Generation
from trunkline.router.requests.types import Decoding, GenerationRequest, LogprobRequest, Model, Prompt

_DEFAULT_MAX_NEW_TOKENS = 128
_SAMPLING_KEYS = {
    *("max_new_tokens", "min_new_tokens", "n", "temperature", "top_p", "top_k", "min_p", "frequency_penalty"),
    *("presence_penalty", "repetition_penalty", "logit_bias", "sampling_seed", "stop", "stop_regex", "stop_token_ids"),
    *("ignore_eos", "no_stop_trim", "skip_special_tokens", "spaces_between_special_tokens", "stream_interval"),
    *("custom_params", *GRAMMARS),
}


class UnknownSamplingKeyError(RequestError):
    pass


class NativeDialect:
    def __init__(self, settings: Settings) -> None:
        self._is_cumulative = not settings.incremental_streaming_output

    def parse(self, body: Field, model: Model, content_type: str) -> GenerationRequest:
        body.refuse_features(options.UNSUPPORTED)
        body["return_prompt_token_ids"].boolean()
        sources = _read_sources(body, model)
        count = len(sources)
        request_id, ids = options.read_ids(body["rid"], count, _is_batch(body))
        decodings, n = _read_decodings(body["sampling_params"], model, count)
        logprobs = _read_logprobs(body, model, count)
        salts = options.read_cache_salts(body, count)
        rows_start = options.read_routed_experts_start(body, model)
        indexer_topk = options.read_indexer_topk(body, model)
        priority, dp_rank = options.read_priority(body), options.read_dp_rank(body)
        prompts = [
            Prompt(
                source=source.content,
                field=source.field,
                id=ids[index],
                decoding=decodings[index],
                logprobs=logprobs[index],
                routed_experts_start=rows_start,
                indexer_topk=indexer_topk,
                cache_salt=salts[index],
                priority=priority,
                dp_rank=dp_rank,
            )
            for index, source in enumerate(sources)
        ]
        return GenerationRequest(
            id=request_id, prompts=prompts, n=n, stream=body["stream"].boolean(), session=read_session_turn(body)
        )

    def reply(self, body: Field, generation: Generation) -> "NativeReply":
        return NativeReply(
            generation,
            is_array=_is_batch(body) or generation.request.n > 1,
            is_cumulative=self._is_cumulative and generation.request.stream,
            with_prompt_ids=body["return_prompt_token_ids"].boolean(),
        )

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        if error.status >= 500:
            return json_response(flat_error(error, str(error.status)), error.status)
        if isinstance(error, MalformedError):
            return json_response(flat_error(error, "Bad Request"), error.status)
        if isinstance(error, UnknownSamplingKeyError):
            return json_response({"error": error.message}, error.status)
        if body and body["stream"].value is True:  # SGLang's clients look for this error in the stream.
            return Response(_failure(error), media_type="text/event-stream")
        code = {"code": error.code} if error.code else {}
        return json_response({"error": {"message": error.message, **code}}, error.status)


class NativeReply:
    def __init__(self, generation: Generation, *, is_array: bool, is_cumulative: bool, with_prompt_ids: bool) -> None:
        self._samples = generation.samples
        self._views = [NativeView(sample, generation.model, cumulative=is_cumulative) for sample in self._samples]
        self._is_array = is_array
        self._with_prompt_ids = with_prompt_ids

    def whole(self) -> Any:
        outputs = [self._take(sample) for sample in self._samples]
        return outputs if self._is_array else outputs[0]

    def opening(self) -> bytes:
        return b""

    def events(self, sample: Sample) -> bytes:
        output = self._take(sample)
        if self._is_array:
            output["index"] = sample.index
        return event(output)

    def closing(self) -> bytes:
        return DONE

    def failure(self, error: RequestError) -> bytes:
        return _failure(error)

    def _take(self, sample: Sample) -> dict[str, Any]:
        output = self._views[sample.index].take()
        if self._with_prompt_ids and sample.end is not None:
            output["prompt_token_ids"] = unpack_ids(sample.prompt.ids)
        return output


def _failure(error: RequestError) -> bytes:
    cause = {"message": error.message, "type": error_type(error), "code": error.code or error.status}
    return event({"error": cause | {"retryable": False}}) + DONE


def _is_batch(body: Field) -> bool:
    return isinstance(body["text"].value, list) or options.is_id_batch(body["input_ids"])


def _read_sources(body: Field, model: Model) -> list[options.Source]:
    if body["text"].is_set == body["input_ids"].is_set:
        raise RequestError("exactly one of text and input_ids must be given")
    return options.read_texts(body["text"]) if body["text"].is_set else options.read_id_lists(body["input_ids"], model)


def _read_decodings(field: Field, model: Model, count: int) -> tuple[list[Decoding], int]:
    """Each prompt's settings, and their common n."""
    items = options.per_prompt(field, count) if isinstance(field.value, list) else [field]
    decodings = [_read_decoding(item, model) for item in items]
    options.check_stop_patterns(decodings)
    n, *other_ns = {item["n"].integer(1, 1, limits.NATIVE_N) for item in items}
    if other_ns:
        field.refuse("must have the same n for every prompt")
    return decodings * (count // len(decodings)), n


def _read_decoding(fields: Field, model: Model) -> Decoding:
    if unknown := fields.mapping().keys() - _SAMPLING_KEYS:
        raise UnknownSamplingKeyError(f"{fields.name} has the unknown key {show(min(unknown))}")
    fields["custom_params"].mapping()
    # Here alone, a null differs from a missing key: it asks for the whole context.
    default = None if "max_new_tokens" in fields.mapping() else _DEFAULT_MAX_NEW_TOKENS
    budget = options.read_budget(fields["max_new_tokens"], fields["min_new_tokens"], default)
    return options.read_decoding(fields, model, budget, fields["sampling_seed"], {}, read_demands(fields))


def _read_logprobs(body: Field, model: Model, count: int) -> list[LogprobRequest | None]:
    spelled = body["return_text_in_logprobs"].boolean() and model.has_tokenizer
    probes = body["token_ids_logprob"]
    is_per_prompt = isinstance(probes.value, list) and any(isinstance(item, list) for item in probes.value)
    probe_ids = [
        tuple(item.token_ids(model.vocab_size, limits.PROBE_IDS))
        for item in (options.per_prompt(probes, count) if is_per_prompt else [probes])
    ]
    columns = [
        options.per_prompt(body[key], count) for key in ("return_logprob", "logprob_start_len", "top_logprobs_num")
    ]
    requests: list[LogprobRequest | None] = []
    for wanted, start, top, probed in zip(*columns, probe_ids * (count // len(probe_ids)), strict=True):
        prompt_start = start.integer(-1, -1)
        request = LogprobRequest(
            prompt_start=None if prompt_start == -1 else prompt_start,
            top_count=top.integer(0, 0, min(limits.TOP_LOGPROBS, model.vocab_size)),
            probe_ids=probed,
            spelled=spelled,
            as_sampled=options.read_as_sampled(body),
        )
        requests.append(request if wanted.boolean() else None)
    return requests
