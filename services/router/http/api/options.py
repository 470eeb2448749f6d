"""The request fields that the APIs share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from trunkline.common.captures import CAPTURES
from trunkline.common.rpc.detokenizer_pb2 import TextOptions
from trunkline.common.rpc.tokenizer_pb2 import Demands
from trunkline.common.rpc.worker_pb2 import Sampling
from trunkline.router.http.api import unsupported
from trunkline.router.http.declarations import PER_PROMPT, Fields, JsonList, JsonObject, Label, json_types, object_of
from trunkline.router.http.fields import INT64_MAX, Field, show
from trunkline.router.requests import limits, types
from trunkline.router.requests.types import DecodeParams, GenerationRequest, Model, Prompt, SessionTurn, TokenBudget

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
    top_k: Annotated[int, Meta(ge=-1, le=INT64_MAX)] = -1  # -1 and 0 are off.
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
        self, model: Model, budget: TokenBudget, seed: Field, defaults: Mapping[str, float], constraints: Demands | None
    ) -> DecodeParams:
        """`defaults` come from the model's generation_config.json, and override the declared defaults."""
        return DecodeParams(
            budget=budget,
            sampling=self._sampling(model, defaults),
            text=TextOptions(
                stop_strings=self._stops("stop", model),
                stop_patterns=self._stops("stop_regex", model),
                keep_stop=self.no_stop_trim,
                skip_special_tokens=self.skip_special_tokens,
            ),
            constraints=constraints,
            seed=seed.integer(None, -INT64_MAX - 1, 2**64 - 1),
            stream_interval=self.stream_interval,
        )

    def _sampling(self, model: Model, defaults: Mapping[str, float]) -> Sampling:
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
        if stops:
            model.require_tokenizer(self.field(name).name, "; use stop_token_ids")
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
    """The top-level fields of every generation route."""

    UNSUPPORTED: ClassVar = unsupported.GENERATION

    model: Label | None = None
    stream: bool = False
    rid: Labels = ""
    priority: Annotated[int, Meta(ge=-INT64_MAX, le=INT64_MAX)] = 0
    cache_salt: Labels = ""
    extra_key: Labels = ""
    lora_path: Labels = ""  # An adapter's name.
    routed_dp_rank: DpRank | None = None
    data_parallel_rank: DpRank | None = None  # SGLang's older name for routed_dp_rank.
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, Meta(ge=-1, le=INT64_MAX)] = 0
    return_indexer_topk: bool = False
    indexer_topk_start_len: Annotated[int, Meta(ge=-1, le=INT64_MAX)] = 0
    return_captures: list[Label] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=INT64_MAX)] | None = None
    session_params: Annotated[Field, object_of(SessionFields)]

    def request(self, model: Model, prompts: list[dict[str, Any]], n: int, is_batch: bool) -> GenerationRequest:
        """Each item of `prompts` holds the route-specific keyword arguments of a `Prompt`."""
        captures = self._captures(model)
        request_id, ids = self._ids(len(prompts), is_batch)
        salts, keys, loras = (self.per_prompt(name, len(prompts)) for name in ("cache_salt", "extra_key", "lora_path"))
        return GenerationRequest(
            id=request_id,
            prompts=[
                Prompt(
                    id=prompt_id,
                    captures=captures,
                    cache_salt=f"{len(salt)}:{salt}{key}" if salt or key else "",  # The length makes it unambiguous.
                    lora_path=lora,
                    priority=self.priority,
                    dp_rank=self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank,
                    **prompt,
                )
                for prompt, prompt_id, salt, key, lora in zip(prompts, ids, salts, keys, loras, strict=True)
            ],
            n=n,
            model_name=self.model or model.name,
            add_special_tokens=self.add_special_tokens,
            keep_last_tokens=self._kept_tokens(model, [prompt["decoding"].budget for prompt in prompts]),
            stream=self.stream,
            session=SessionFields.read(self.session_params).turn() if self.session_params.mapping() else None,
        )

    def _kept_tokens(self, model: Model, budgets: list[TokenBudget]) -> int:
        """As in vLLM, -1 keeps as much of the prompt as leaves room for the output."""
        count, context = self.truncate_prompt_tokens, model.max_sequence_length
        if count == 0:
            self.field("truncate_prompt_tokens").out_of_range("-1 or at least 1")
        if count == -1:
            output = max(
                budget.max_tokens if budget.max_tokens is not None else budget.default or 1 for budget in budgets
            )
            return context - (output if output < context else 1)
        return min(count or 0, limits.PROMPT_TOKENS)

    def _ids(self, count: int, is_batch: bool) -> tuple[str, list[str | None]]:
        """The request's id, and each prompt's."""
        if isinstance(self.rid, list):
            ids: list[str | None] = [given or types.new_id() for given in self.per_prompt("rid", count)]
            if len(set(ids)) < count:
                self.given["rid"].refuse("holds the same id twice")
            return types.new_id(), ids
        request_id = self.rid or types.new_id()
        if not is_batch:
            return request_id, [request_id]
        return request_id, [f"{self.rid}_{index}" if self.rid else None for index in range(count)]

    def _captures(self, model: Model) -> dict[str, int]:
        fields = dict.fromkeys(self.return_captures or (), "return_captures")
        fields |= {name: f"return_{name}" for name in CAPTURES if getattr(self, f"return_{name}", False)}
        for name, field in fields.items():
            if not (spec := CAPTURES.get(name)):
                self.given[field].refuse(f"has {show(name)}, which is not one of {', '.join(CAPTURES)}")
            if name not in model.capture_shapes:
                flag = spec.flag and f" and a server started with {spec.flag}"
                self.given[field].refuse(f"needs a model with {spec.source}{flag}")
        return {name: getattr(self, f"{name}_start_len", 0) for name in fields}


def read_budget(max_tokens: Field, min_tokens: Field, default: int | None) -> TokenBudget:
    budget = TokenBudget(
        field=max_tokens.name if max_tokens.is_set or not min_tokens.is_set else min_tokens.name,
        max_tokens=max_tokens.integer(None, 0),
        default=default,
        min_tokens=min_tokens.integer(0, 0),
    )
    ceiling = default if budget.max_tokens is None else budget.max_tokens
    if ceiling is not None and budget.min_tokens > ceiling:
        min_tokens.out_of_range(f"at most {max_tokens.name}, {ceiling}")
    return budget


def _read_logit_bias(field: Field, model: Model) -> dict[int, float]:
    if len(field.mapping()) > limits.LOGIT_BIASES:
        field.refuse(f"has more than the limit of {limits.LOGIT_BIASES} items")
    biases = {}
    for key in field.mapping():
        if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < model.vocab_size):
            field.refuse(f"must have token ids from 0 to {model.vocab_size - 1} as its keys, not {show(key)}")
        biases[int(key)] = field[key].number(0.0, -limits.LOGIT_BIAS, limits.LOGIT_BIAS)
    return biases


def read_texts(field: Field) -> list[Field]:
    items = field.one_or_more(limits.SAMPLES)
    if not items:
        field.refuse("is empty")
    for item in items:
        if not item.required_text():
            item.refuse("is empty")
    return items


def is_id_batch(field: Field) -> bool:
    return field.is_list and bool(field.value) and Field(field.value[0], "").is_list


def read_id_lists(field: Field, model: Model) -> list[Field]:
    """One field for each prompt, with its ids packed."""
    items = field.items(limits.SAMPLES) if is_id_batch(field) else [field]
    return [Field(item.packed_ids(model.vocab_size, limits.PROMPT_TOKENS), item.name) for item in items]
