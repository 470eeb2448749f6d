"""Settings of the router, the tokenizer and the detokenizer."""

from dataclasses import dataclass

from trunkline.common.call_formats import TOOL_CALL_PARSERS
from trunkline.common.markup import REASONING_PARSERS
from trunkline.common.settings.option import SERVICES, option


@dataclass(frozen=True, kw_only=True)
class FrontSettings:
    host: str = option("127.0.0.1", "The address to listen on.", services=SERVICES)
    port: int = option(30000, "The port to listen on.", minimum=1, maximum=65535, services=SERVICES)
    served_model_name: str | None = option(
        None,
        "The model's id in the API; by default, the model path. A router gives it to the workers that have none. A "
        "tokenizer or detokenizer that has one serves only that model.",
        services=SERVICES,
    )
    stream_interval: int = option(
        1, "After the first token, a stream sends a chunk when this many tokens are unsent.", minimum=1
    )
    incremental_streaming_output: bool = option(False, "`/generate` streams what is new, not all the output so far.")
    stalled_client_timeout: float = option(
        60.0, "Drop a client that reads none of a reply, or stops mid-request, for this many seconds.", minimum=0.1
    )
    max_indexer_topk_mib: int = option(
        2048, "The most `indexer_topk` output, as base64, that a router holds for all requests together.", minimum=1
    )
    allow_auto_truncate: bool = option(
        False, "Truncate a prompt or lower `max_tokens` to fit the context, instead of refusing the request."
    )
    chat_template: str | None = option(
        None, "A Jinja file, or a template's text, to use in place of the model's.", services=("tokenizer",)
    )
    default_chat_template_kwargs: str = option(
        "{}", "Chat template variables, which a request may override.", is_json_object=True, services=("tokenizer",)
    )
    reasoning_parser: str = option(
        "auto",
        "The model's reasoning format. `auto` detects it from the model's type and chat template.",
        choices=("auto", "none", *REASONING_PARSERS),
        services=("tokenizer",),
    )
    tool_call_parser: str = option(
        "auto",
        "The model's tool-call format. `auto` detects it from the model's type and chat template.",
        choices=("auto", "none", *TOOL_CALL_PARSERS),
        services=("tokenizer",),
    )
    grammar_backend: str = option(
        "llguidance",
        "`none` refuses structured output. `xgrammar` and `outlines` mean `llguidance`.",
        choices=("llguidance", "xgrammar", "outlines", "none"),
        services=("tokenizer",),
    )
    sampling_defaults: str = option(
        "model",
        "What chat uses for unset sampling fields: the model's generation_config.json, or OpenAI's neutral values.",
        choices=("model", "openai"),
    )
    enable_cache_report: bool = option(False, "Report cached prompt tokens in OpenAI usage.")
    random_seed: int | None = option(None, "Requests without a seed get theirs from this one.")
