"""`/openapi.json`: the routes, and the fields that each reads."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from trunkline import __version__
from trunkline.router.http.access import Access

Schema = dict[str, Any]


class Operation(NamedTuple):
    paths: str  # Separated by spaces, as are the methods.
    methods: str
    access: Access
    summary: str
    body: Schema | None = None


def _object(*bases: Schema, **fields_by_type: str | Schema) -> Schema:
    """A keyword is either JSON types joined by `_` with the names that take them, or a name with its schema."""
    properties = {name: schema for base in bases for name, schema in base["properties"].items()}
    for key, value in fields_by_type.items():
        if isinstance(value, str):
            properties |= {name: {"type": [*key.split("_"), "null"]} for name in value.split()}
        else:
            properties[key] = value
    return {"type": "object", "properties": properties}


_SAMPLING = _object(
    number="temperature top_p min_p frequency_penalty presence_penalty repetition_penalty",
    integer="top_k stream_interval",
    boolean="ignore_eos no_stop_trim skip_special_tokens spaces_between_special_tokens",
    string="regex ebnf",
    string_object="json_schema structural_tag",
    string_array="stop_regex",
    array="stop_token_ids",
    object="logit_bias",
)
_REQUEST = _object(
    boolean="stream return_routed_experts return_indexer_topk",
    integer="priority routed_experts_start_len routed_dp_rank",
    string_array="rid cache_salt extra_key",
    object="session_params",
)
_VLLM = _object(
    object="structured_outputs",
    string="guided_regex guided_grammar",
    string_object="guided_json",
    array="guided_choice",
    boolean="include_stop_str_in_output",
)
_OPENAI = _object(
    _SAMPLING,
    _VLLM,
    _REQUEST,
    string="model logprobs_mode",
    integer="max_tokens min_tokens n seed",
    boolean="return_token_ids return_cached_tokens_details return_meta_info",
    string_array="stop",
    object="response_format stream_options",
)
_TEMPLATE = _object(array="tools", object="chat_template_kwargs thinking")
_MESSAGES = _object(
    _TEMPLATE,
    array="messages",
    string="reasoning_effort task",
    string_object="tool_choice",
    boolean="continue_final_message parallel_tool_calls",
    object="response_format",
)
_TURN = _object(_SAMPLING, _REQUEST, string="model", integer="seed", array="input_ids", boolean="separate_reasoning")
_NATIVE_SAMPLING = _object(
    _SAMPLING, integer="max_new_tokens min_new_tokens n sampling_seed", string_array="stop", object="custom_params"
)

GENERATE = _object(
    _REQUEST,
    string="logprobs_mode",
    string_array="text",
    array="input_ids token_ids_logprob",
    sampling_params={"anyOf": [_NATIVE_SAMPLING, {"type": "array", "items": _NATIVE_SAMPLING}, {"type": "null"}]},
    boolean="return_text_in_logprobs return_prompt_token_ids",
    boolean_array="return_logprob",
    integer_array="logprob_start_len top_logprobs_num",
)
COMPLETIONS = _object(_OPENAI, string_array="prompt", integer="logprobs best_of", boolean="echo")
CHAT = _object(
    _OPENAI, _TURN, _MESSAGES, integer="max_completion_tokens top_logprobs", boolean="logprobs stream_reasoning"
)
RESPONSES = _object(
    _TURN,
    _TEMPLATE,
    string="instructions",
    string_array="input stop",
    string_object="tool_choice",
    integer="max_output_tokens min_tokens",
    boolean="parallel_tool_calls",
    object="text reasoning metadata",
)
COUNT_TOKENS = _object(
    _TEMPLATE, array="messages", string_array="system", object="tool_choice output_config output_format"
)
MESSAGES = _object(_TURN, COUNT_TOKENS, integer="max_tokens", string_array="stop_sequences")
TOKENIZE = _object(_MESSAGES, string_array="prompt", boolean="add_special_tokens")
DETOKENIZE = _object(array="tokens", boolean="skip_special_tokens")
ABORT = _object(string="rid", boolean="abort_all")
OPEN_SESSION = _object(string="session_id", integer="capacity_of_str_len", number="timeout", boolean="streaming")
CLOSE_SESSION = _object(string="session_id")
START_PROFILE = _object(
    string="output_dir profile_prefix",
    integer_string="num_steps start_step",
    array="activities",
    boolean="with_stack record_shapes",
)
NOTHING = _object()
PAUSE = _object(string="mode")
BEGIN = _object(string="selector")
_UPDATE = _object(string_integer="weight_version", string="load_format", boolean="flush_cache abort_all_requests")
FROM_DISK = _object(_UPDATE, string="model_path")
FROM_TENSOR = _object(_UPDATE, string_array="serialized_named_tensors")
FROM_GROUP = _object(_UPDATE, array="names dtypes shapes", string="group_name")
JOIN_GROUP = _object(string="master_address group_name backend", integer="master_port rank_offset world_size")
LEAVE_GROUP = _object(string="group_name")
RENAME = _object(string_integer="new_version", boolean="abort_all_requests")
MEMORY = _object(array="tags")


def document(operations: Iterable[Operation]) -> Schema:
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    paths = {}
    for operation in operations:
        for path in operation.paths.replace(":path", "").split():
            paths[path] = {method.lower(): _describe(operation, path, method) for method in operation.methods.split()}
    info = {"title": "trunkline", "version": __version__}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"securitySchemes": keys}}


def _describe(operation: Operation, path: str, method: str) -> Schema:
    described: Schema = {
        "summary": operation.summary,
        "description": f"Key: {operation.access.value}.",
        "security": [] if operation.access is Access.OPEN else [{"bearer": []}, {"header": []}, {}],
        "responses": {"200": {"description": "Done."}, "default": {"description": "Refused; the body says why."}},
    }
    if "{name}" in path:
        described["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    if operation.body and method != "GET":
        described["requestBody"] = {"content": {"application/json": {"schema": operation.body}}}
    return described
