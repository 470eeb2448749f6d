"""`/v1/score`, as in SGLang: for each item, the probabilities of given tokens coming next after the query and it."""

import math
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from trunkline.common.rpc.worker_pb2 import Sampling
from trunkline.common.token_ids import ID_BYTES
from trunkline.router.errors import RequestError
from trunkline.router.http.api import options
from trunkline.router.http.declarations import Fields, JsonList, TextOrList
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import Dialect, Parsed, Reply
from trunkline.router.http.sliced_json import sliced_list
from trunkline.router.log.sample import Sample
from trunkline.router.requests import limits
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import DecodeParams, LogprobRequest, Model, TokenBudget

_ONE_TOKEN = DecodeParams(
    budget=TokenBudget(field="scoring", max_tokens=1), sampling=Sampling(top_p=1, repetition_penalty=1)
)


class ScoreFields(Fields, kw_only=True):
    UNSUPPORTED: ClassVar = {
        "stream": "streamed scores",
        "session_params": "scores in a session",
        **dict.fromkeys(("query_embed_overrides", "item_embed_overrides"), "embeddings as input"),
        "return_pooled_hidden_states": "hidden states",
        "score_extraction_token": "scores at several positions; use token_ids_logprob on /generate",
    }

    query: TextOrList
    items: TextOrList
    label_token_ids: JsonList
    apply_softmax: bool = False
    temperature: Annotated[float, Meta(gt=0, le=3.4e38)] = 1.0
    item_first: bool = False
    return_token_logprobs: bool = False


class ScoreDialect(Dialect):
    fields = (ScoreFields, options.RequestFields)

    def parse(self, body: Field, model: Model) -> Parsed:
        fields = ScoreFields.read(body)
        if fields.temperature != 1 and not fields.apply_softmax:
            fields.field("temperature").refuse("needs apply_softmax")
        sources, ids = _read_sources(fields, model), fields.label_token_ids
        all_labels = ids.for_prompts(len(sources), options.is_id_batch(ids), lambda each: _read_labels(each, model))
        prompts = [
            {"source": source, "field": "query with items", "decoding": _ONE_TOKEN, "logprobs": labels}
            for source, labels in zip(sources, all_labels, strict=True)
        ]
        request = options.RequestFields.read(body).request(model, prompts, 1, True)
        return request, lambda generation: ScoreReply(fields, generation)


class ScoreReply(Reply):
    def __init__(self, fields: ScoreFields, generation: RequestStream) -> None:
        self._temperature = fields.temperature if fields.apply_softmax else None
        self._with_logprobs = fields.return_token_logprobs
        self._samples, self._model_name = generation.samples, generation.request.model_name
        self._weight_version = generation.weight_version

    def whole(self) -> Any:
        samples = self._samples
        if not all(sample.output_ids for sample in samples):
            raise RequestError("the request was aborted")
        tokens, width = sum(sample.prompt.length for sample in samples), len(_label_logprobs(samples[0]))
        logprobs = sliced_list(map(_label_logprobs, samples), len(samples), width) if self._with_logprobs else None
        names = list(map(self._weight_version, samples))
        by_item = {"item_weight_versions": names} if len(set(names)) > 1 else {}
        return {
            "object": "scoring",
            "model": self._model_name,
            "metadata": {"weight_version": names[0], **by_item},
            "scores": sliced_list(map(self._scores, samples), len(samples), width),
            "token_logprobs": logprobs,
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }

    def events(self, sample: Sample) -> bytes:
        raise AssertionError("scores are never streamed")

    def failure(self, error: RequestError) -> bytes:
        raise AssertionError("scores are never streamed")

    def _scores(self, sample: Sample) -> list[float]:
        logprobs = _label_logprobs(sample)
        if self._temperature is None:
            return list(map(math.exp, logprobs))
        highest = max(logprobs)
        weights = [math.exp((logprob - highest) / self._temperature) for logprob in logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]


def _label_logprobs(sample: Sample) -> list[float]:
    assert sample.logprobs is not None
    return [logprob for logprob, _ in sample.logprobs.probed(sample.prompt.length)]


def _read_sources(fields: ScoreFields, model: Model) -> list[Any]:
    """Each item joined to the query. The total is checked first, since the query is repeated for every item."""
    if not (fields.items.is_set and (given := fields.items.one_or_more(limits.SAMPLES))):
        fields.items.refuse("must hold at least one item")
    query: Any
    items: list[Any]
    if given[0].is_list:
        query, *items = (each.packed_ids(model.vocab_size, limits.PROMPT_TOKENS) for each in (fields.query, *given))
        what, limit = "prompt tokens", limits.PROMPT_TOKENS * ID_BYTES
    else:
        query, items = fields.query.text(""), [each.required_text() for each in given]
        what, limit = "bytes of text", limits.TEXT_BYTES
    if len(query) * len(items) > limit:
        fields.query.refuse(f"is repeated for each item, which passes the limit on {what} in a request")
    return [item + query if fields.item_first else query + item for item in items]


def _read_labels(field: Field, model: Model) -> LogprobRequest:
    ids = field.token_ids(model.vocab_size, limits.PROBE_IDS)
    if not ids or len(set(ids)) < len(ids):
        field.refuse("must hold at least one token id, and none twice")
    return LogprobRequest(probe_ids=tuple(ids))
