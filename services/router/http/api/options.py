"""The request fields that the APIs share. Nothing here needs HTTP: `Field(mapping, "")` serves as a body."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta

from trunkline.common.rpc.detokenizer_pb2 import TextOptions
from trunkline.common.rpc.tokenizer_pb2 import Demands
from trunkline.common.rpc.worker_pb2 import Sampling
from trunkline.common.stop_patterns import compile_stop_pattern
from trunkline.router.http.declarations import PER_PROMPT, Fields, JsonList, JsonObject, Label, json_types, object_of
from trunkline.router.http.fields import INT64_MAX, Field, show
from trunkline.router.requests import limits
from trunkline.router.requests.types import Decoding, GenerationRequest, Model, Prompt, SessionTurn, TokenBudget, new_id

Seed = Annotated[Field, json_types("integer")]  # Signed or unsigned, a wider range than msgspec can declare.
TokenCount = Annotated[Field, json_types("integer")]  # For `read_budget`.
Stop = Annotated[str, Meta(max_length=limits.STOP_CHARACTERS)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=limits.STOPS)]
StopPattern = Annotated[str, Meta(max_length=limits.STOP_PATTERN_CHARACTERS)]
TopCount = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
LogprobsMode = Literal["raw", "sampled"]
Labels = Label | Annotated[list[Label | None], PER_PROMPT]
DpRank = Annotated[int, Meta(ge=0, le=2**31)]

_GREEDY_BELOW = 1e-6


class SamplerFields(Fields, kw_only=True):
    """Each of these is copied to the field of the same name in worker.proto's `Sampling`."""

    temperature: Annotated[float, Meta(ge=0, le=3.4e38)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=INT64_MAX)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    ignore_eos: bool = False


class SamplingFields(SamplerFields, kw_only=True):
    """These go in `sampling_params` on /generate, and at the top level elsewhere."""

    logit_bias: JsonObject
    stop_token_ids: JsonList
    stop: Stops = ""
    stop_regex: StopPattern | Annotated[list[StopPattern], Meta(max_length=limits.STOPS)] = ""
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # As with transformers' fast tokenizers, it changes nothing.
    stream_interval: Annotated[int, Meta(ge=1, le=INT64_MAX)] | None = None

    def decoding(
        self, model: Model, budget: TokenBudget, seed: Field, defaults: Mapping[str, float], demands: Demands | None
    ) -> Decoding:
        """`defaults` are the model's, which replace the declared ones."""
        return Decoding(
            budget=budget,
            sampling=self._sampling(model, defaults),
            text=TextOptions(
                stop_strings=self._stops("stop", model),
                stop_patterns=self._stops("stop_regex", model),
                keep_stop=self.no_stop_trim,
                skip_special_tokens=self.skip_special_tokens,
            ),
            demands=demands,
            seed=seed.integer(None, -INT64_MAX - 1, 2**64 - 1),
            stream_interval=self.stream_interval,
        )

    def _sampling(self, model: Model, defaults: Mapping[str, float]) -> Sampling:
        if self.top_k == 0:
            self.given["top_k"].out_of_range("-1 (off) or at least 1")
        values = {name: getattr(self, name) for name in SamplerFields.__struct_fields__ if name != "given"}
        values |= {name: value for name, value in defaults.items() if name in values and not self.given[name].is_set}
        values["top_k"] = int(values["top_k"]) if 0 < values["top_k"] < model.vocab_size else 0
        if values["temperature"] < _GREEDY_BELOW:
            values["temperature"] = 0
        stop_ids = model.eos_token_ids.union(self.stop_token_ids.token_ids(model.vocab_size, limits.STOP_TOKEN_IDS))
        return Sampling(logit_bias=_read_logit_bias(self.logit_bias, model), stop_token_ids=sorted(stop_ids), **values)

    def _stops(self, name: str, model: Model) -> list[str]:
        value = getattr(self, name)
        stops = [stop for stop in ([value] if isinstance(value, str) else value) if stop]
        if stops and not model.has_tokenizer:
            self.field(name).refuse(
                "needs a tokenizer, but the server runs with --skip-tokenizer-init; use stop_token_ids"
            )
        return stops


class OpenAISamplingFields(SamplingFields, kw_only=True):
    """The sampling fields of every route but /generate."""

    seed: Seed
    include_stop_str_in_output: bool = False  # vLLM's name for no_stop_trim.

    def __post_init__(self) -> None:
        if not self.given["no_stop_trim"].is_set:
            self.no_stop_trim = self.include_stop_str_in_output


class SessionFields(Fields, kw_only=True):
    id: Label
    rid: Annotated[str, Meta(max_length=2 * limits.LABEL_CHARACTERS)] = ""
    offset: Annotated[int, Meta(ge=-limits.SESSION_TOKENS, le=limits.SESSION_TOKENS)] = 0
    drop_previous_output: bool = False
    replace: bool = False

    def turn(self) -> SessionTurn:
        if self.replace:
            self.given["replace"].refuse("is not supported: name an earlier turn with rid to branch from it")
        return SessionTurn(
            id=self.id, parent=self.rid or None, offset=self.offset, drops_output=self.drop_previous_output
        )


class RequestFields(Fields, kw_only=True):
    """What every generation route takes at the top level."""

    UNSUPPORTED: ClassVar = {
        "image_data": "images",
        "video_data": "video",
        "audio_data": "audio",
        "input_embeds": "embeddings as input",
        "prompt_embeds": "embeddings as input",
        "lora_path": "LoRA adapters",
        "return_hidden_states": "hidden states",
        "custom_logit_processor": "custom logit processors",
        "logits_processors": "custom logit processors",
        "use_beam_search": "beam search",
        "allowed_token_ids": "lists of allowed tokens; use logit_bias or regex",
        "bad_words": "lists of banned words; use logit_bias",
        "prompt_logprobs": "this form of prompt logprobs; use echo with logprobs on /v1/completions",
        "chat_template": "templates in requests; start it with --chat-template",
        "bootstrap_host": "pairing by the client; the router pairs prefill and decode workers itself",
        "bootstrap_room": "pairing by the client; the router pairs prefill and decode workers itself",
    }

    model: Label | None = None
    stream: bool = False
    rid: Labels = ""
    priority: Annotated[int, Meta(ge=-INT64_MAX, le=INT64_MAX)] = 0
    cache_salt: Labels = ""
    extra_key: Labels = ""
    routed_dp_rank: DpRank | None = None
    data_parallel_rank: DpRank | None = None  # Its older name.
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, Meta(ge=-1, le=INT64_MAX)] = 0
    return_indexer_topk: bool = False
    session_params: Annotated[Field, object_of(SessionFields)]

    def request(self, model: Model, prompts: list[dict[str, Any]], n: int, is_batch: bool) -> GenerationRequest:
        """Each of `prompts` has the arguments of a `Prompt` that its route decides."""
        check_stop_patterns([prompt["decoding"] for prompt in prompts])
        self._check_captures(model)
        request_id, ids = self._ids(len(prompts), is_batch)
        salts, keys = (self.per_prompt(name, len(prompts), "") for name in ("cache_salt", "extra_key"))
        return GenerationRequest(
            id=request_id,
            prompts=[
                Prompt(
                    id=prompt_id,
                    routed_experts_start=self.routed_experts_start_len if self.return_routed_experts else None,
                    indexer_topk=self.return_indexer_topk,
                    cache_salt=f"{len(salt)}:{salt}{key}" if salt or key else "",  # The length keeps pairs apart.
                    priority=self.priority,
                    dp_rank=self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank,
                    **prompt,
                )
                for prompt, prompt_id, salt, key in zip(prompts, ids, salts, keys, strict=True)
            ],
            n=n,
            stream=self.stream,
            session=SessionFields.read(self.session_params).turn() if self.session_params.mapping() else None,
        )

    def _ids(self, count: int, is_batch: bool) -> tuple[str, list[str | None]]:
        """The request's id, and each prompt's."""
        if isinstance(self.rid, list):
            ids: list[str | None] = [given or new_id() for given in self.per_prompt("rid", count, "")]
            if len(set(ids)) < count:
                self.given["rid"].refuse("holds the same id twice")
            return new_id(), ids
        request_id = self.rid or new_id()
        if not is_batch:
            return request_id, [request_id]
        return request_id, [f"{self.rid}_{index}" if self.rid else None for index in range(count)]

    def _check_captures(self, model: Model) -> None:
        if self.return_routed_experts and not model.routed_experts_row_shape:
            self.given["return_routed_experts"].refuse(
                "needs a mixture-of-experts model and a server started with --enable-return-routed-experts"
            )
        if self.return_indexer_topk and not model.indexer_topk_row_shape:
            self.given["return_indexer_topk"].refuse(
                "needs a model with an indexer and a server started with --enable-return-indexer-topk"
            )


class Source(NamedTuple):
    """One prompt of a request: a text or packed ids, and the client's name for it."""

    source: str | bytes
    field: str


def read_budget(most: Field, least: Field, default: int | None) -> TokenBudget:
    budget = TokenBudget(
        field=most.name if most.is_set or not least.is_set else least.name,
        most=most.integer(None, 0),
        default=default,
        least=least.integer(0, 0),
    )
    ceiling = default if budget.most is None else budget.most
    if ceiling is not None and budget.least > ceiling:
        least.out_of_range(f"at most {most.name}, {ceiling}")
    return budget


def check_top_count(field: Field, count: int, model: Model) -> None:
    if count > model.vocab_size:
        field.refuse(f"must be at most the size of the vocabulary, {model.vocab_size}")


def _read_logit_bias(field: Field, model: Model) -> dict[int, float]:
    if len(field.mapping()) > limits.LOGIT_BIASES:
        field.refuse(f"has more than the limit of {limits.LOGIT_BIASES} items")
    biases = {}
    for key in field.mapping():
        if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < model.vocab_size):
            field.refuse(f"must have token ids from 0 to {model.vocab_size - 1} as its keys, not {show(key)}")
        biases[int(key)] = field[key].number(0.0, -limits.LOGIT_BIAS, limits.LOGIT_BIAS)
    return biases


def check_stop_patterns(decodings: list[Decoding]) -> None:
    """Compiling is slow, so the limit on their number holds for a batch as a whole."""
    patterns = {pattern for decoding in decodings for pattern in decoding.text.stop_patterns}
    field = Field(patterns, "stop_regex")
    if len(patterns) > limits.STOPS:
        field.refuse(f"has more than the limit of {limits.STOPS} different patterns in one request")
    for pattern in patterns:
        try:
            compile_stop_pattern(pattern)
        except ValueError as error:
            field.refuse(f"{show(pattern)} cannot be used: {error}")


def read_texts(field: Field) -> list[Source]:
    items = field.one_or_more(limits.SAMPLES)
    if not items:
        field.refuse("is empty")
    for item in items:
        if not item.required_text():
            item.refuse("is empty")
    return [Source(item.value, item.name) for item in items]


def is_id_batch(field: Field) -> bool:
    return field.is_list and bool(field.value) and Field(field.value[0], "").is_list


def read_id_lists(field: Field, model: Model) -> list[Source]:
    items = field.items(limits.SAMPLES) if is_id_batch(field) else [field]
    return [Source(item.packed_ids(model.vocab_size, limits.PROMPT_TOKENS), item.name) for item in items]
