"""The request fields that the dialects share."""

from collections.abc import Mapping
from dataclasses import dataclass

from trunkline.common.rpc.detokenizer_pb2 import TextOptions
from trunkline.common.rpc.tokenizer_pb2 import Demands
from trunkline.common.rpc.worker_pb2 import Sampling
from trunkline.common.stop_patterns import compile_stop_pattern
from trunkline.router.http.fields import INT64_MAX, Field, show
from trunkline.router.requests import limits
from trunkline.router.requests.types import Decoding, Model, TokenBudget, new_id

UNSUPPORTED = {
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

_GREEDY_BELOW = 1e-6
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Source:
    """One prompt of a request: a text or packed ids, and the client's name for it."""

    content: str | bytes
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


def read_decoding(
    fields: Field,
    model: Model,
    budget: TokenBudget,
    seed: Field,
    defaults: Mapping[str, float],
    demands: Demands | None,
    stop_key: str = "stop",
) -> Decoding:
    return Decoding(
        budget=budget,
        sampling=_read_sampling(fields, model, defaults),
        text=_read_text_options(fields, fields[stop_key], model),
        demands=demands,
        seed=seed.integer(None, -INT64_MAX - 1, 2**64 - 1),
        stream_interval=fields["stream_interval"].integer(None, 1),
    )


def _read_sampling(fields: Field, model: Model, defaults: Mapping[str, float]) -> Sampling:
    temperature = fields["temperature"].number(defaults.get("temperature", 1.0), 0, _FLOAT32_MAX)
    top_k = fields["top_k"].integer(int(defaults.get("top_k", 0)) or -1, -1)
    if top_k == 0:
        fields["top_k"].out_of_range("-1 (off) or at least 1")
    stop_ids = model.eos_token_ids.union(fields["stop_token_ids"].token_ids(model.vocab_size, limits.STOP_TOKEN_IDS))
    return Sampling(
        temperature=0 if temperature < _GREEDY_BELOW else temperature,
        top_p=fields["top_p"].number(defaults.get("top_p", 1.0), 0, 1, above_least=True),
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        min_p=fields["min_p"].number(defaults.get("min_p", 0.0), 0, 1),
        frequency_penalty=fields["frequency_penalty"].number(0.0, -2, 2),
        presence_penalty=fields["presence_penalty"].number(0.0, -2, 2),
        repetition_penalty=fields["repetition_penalty"].number(
            defaults.get("repetition_penalty", 1.0), 0, 2, above_least=True
        ),
        logit_bias=_read_logit_bias(fields["logit_bias"], model),
        stop_token_ids=sorted(stop_ids),
        ignore_eos=fields["ignore_eos"].boolean(),
    )


def _read_logit_bias(field: Field, model: Model) -> dict[int, float]:
    if len(field.mapping()) > limits.LOGIT_BIASES:
        field.refuse(f"has more than the limit of {limits.LOGIT_BIASES} items")
    biases = {}
    for key in field.mapping():
        if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < model.vocab_size):
            field.refuse(f"must have token ids from 0 to {model.vocab_size - 1} as its keys, not {show(key)}")
        biases[int(key)] = field[key].number(0.0, -limits.LOGIT_BIAS, limits.LOGIT_BIAS)
    return biases


def _read_text_options(fields: Field, stop: Field, model: Model) -> TextOptions:
    fields["spaces_between_special_tokens"].boolean()  # As with transformers' fast tokenizers, it changes nothing.
    return TextOptions(
        stop_strings=_read_stops(stop, model, limits.STOP_CHARACTERS),
        stop_patterns=_read_stops(fields["stop_regex"], model, limits.STOP_PATTERN_CHARACTERS),
        keep_stop=fields["no_stop_trim"].boolean(fields["include_stop_str_in_output"].boolean()),
        skip_special_tokens=fields["skip_special_tokens"].boolean(True),
    )


def _read_stops(field: Field, model: Model, longest: int) -> list[str]:
    stops = [stop for item in field.one_or_more(limits.STOPS) if (stop := item.required_text(longest))]
    if stops and not model.has_tokenizer:
        field.refuse("needs a tokenizer, but the server runs with --skip-tokenizer-init; use stop_token_ids")
    return stops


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
    return isinstance(field.value, list) and bool(field.value) and isinstance(field.value[0], list)


def read_id_lists(field: Field, model: Model) -> list[Source]:
    items = field.items(limits.SAMPLES) if is_id_batch(field) else [field]
    return [Source(item.packed_ids(model.vocab_size, limits.PROMPT_TOKENS), item.name) for item in items]


def per_prompt(field: Field, count: int) -> list[Field]:
    """A field that holds one value for all prompts, or a list with one for each."""
    if not isinstance(field.value, list):
        return [field] * count
    if len(field.value) != count:
        field.refuse(f"must have one item for each of the {count} prompts, not {len(field.value)}")
    return field.items(count)


def read_ids(field: Field, count: int, is_batch: bool) -> tuple[str, list[str | None]]:
    """The request's id, and each prompt's."""
    if isinstance(field.value, list):
        ids = [item.text("", limits.LABEL_CHARACTERS) or new_id() for item in per_prompt(field, count)]
        if len(set(ids)) < count:
            field.refuse("holds the same id twice")
        return new_id(), list(ids)
    given = field.text(None, limits.LABEL_CHARACTERS)
    request_id = given or new_id()
    if not is_batch:
        return request_id, [request_id]
    return request_id, [f"{given}_{index}" if given else None for index in range(count)]


def read_cache_salts(body: Field, count: int) -> list[str]:
    salts = []
    for fields in zip(per_prompt(body["cache_salt"], count), per_prompt(body["extra_key"], count), strict=True):
        salt, key = (field.text("", limits.LABEL_CHARACTERS) for field in fields)
        salts.append(f"{len(salt)}:{salt}{key}" if salt or key else "")  # The length keeps different pairs apart.
    return salts


def read_as_sampled(body: Field) -> bool:
    return body["logprobs_mode"].choice("raw", "raw", "sampled") == "sampled"


def read_priority(body: Field) -> int:
    return body["priority"].integer(0, -INT64_MAX)


def read_dp_rank(body: Field) -> int | None:
    return body["routed_dp_rank"].integer(body["data_parallel_rank"].integer(None, 0, 2**31), 0, 2**31)


def read_indexer_topk(body: Field, model: Model) -> bool:
    if (is_wanted := body["return_indexer_topk"].boolean()) and not model.indexer_topk_row_shape:
        body["return_indexer_topk"].refuse(
            "needs a model with an indexer and a server started with --enable-return-indexer-topk"
        )
    return is_wanted


def read_routed_experts_start(body: Field, model: Model) -> int | None:
    start = body["routed_experts_start_len"].integer(0, -1)
    if not body["return_routed_experts"].boolean():
        return None
    if not model.routed_experts_row_shape:
        body["return_routed_experts"].refuse(
            "needs a mixture-of-experts model and a server started with --enable-return-routed-experts"
        )
    return start
