"""The costliest request that each limit of docs/security.md allows. A case takes the share of its limit to use."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trunkline.common.stop_patterns import MAX_EXPANDED_SIZE
from trunkline.router.requests import limits
from trunkline.tokenizer.chat.limits import PROMPT_BYTES

VOCAB_SIZE = 8192
CONTEXT_LENGTH = 131_072
STORED_RESPONSE_BYTES = 32 * 2**20  # With the default --max-stored-responses-mib.
RARE = "\U00020000"  # Four bytes that no merge joins, so each byte becomes a token.
CASES = {}


@dataclass
class Request:
    path: str
    body: dict
    statuses: tuple = (200,)
    headers: dict = field(default_factory=dict)
    prepare: Callable = lambda server: {}  # Stores what the request refers to, and returns more fields for its body.


def case(function):
    CASES[function.__name__] = function
    return function


def part(limit, share):
    return max(1, int(limit * share))


def ids(count, first=0):
    return [10 + (first + index * 7) % 4000 for index in range(count)]


def generate(sampling=None, **fields):
    prompt = {} if {"text", "input_ids"} & fields.keys() else {"input_ids": ids(8)}
    sampling = {"max_new_tokens": 1, "ignore_eos": True, **(sampling or {})}
    return Request("/generate", {**prompt, "sampling_params": sampling, **fields})


def chat(path="/v1/chat/completions", statuses=(200,), **fields):
    return Request(path, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **fields}, statuses)


def may_be_refused(request):
    """It is within the limit that it tests, but may not fit the context, or may be too slow to compile or match."""
    request.statuses = (200, 400)
    return request


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def wide_schema(size):
    properties = {f"p{index:06}": {"type": "string"} for index in range(size // 32)}
    return {"type": "object", "properties": properties}


@case
def headers(share):
    request = generate()
    request.headers = {f"x-{index:04}": "a" * 50 for index in range(part(limits.HEADER_BYTES - 4096, share) // 60)}
    return request


@case
def body_of_numbers(share):
    return generate(unknown=[0] * (part(limits.BODY_BYTES - 4096, share) // 2))


@case
def body_of_floats(share):
    return generate(unknown=[1 / 3] * part(limits.JSON_FLOATS, share))


@case
def body_of_escapes(share):
    return generate(unknown="\n" * (part(limits.BODY_BYTES - 4096, share) // 2))


@case
def body_of_backslashes(share):
    return generate(unknown="\\" * (part(limits.BODY_BYTES - 4096, share) // 2))


@case
def body_of_nulls_and_lists(share):
    lists = [[]] * part(limits.JSON_NODES - 100, share)
    return generate(unknown=lists + [None] * (part(limits.BODY_BYTES - 4 * limits.JSON_NODES, share) // 5))


@case
def numbers_for_the_template(share):
    numbers = [0.5] * part(limits.JSON_FLOATS, share) + [0] * (
        part(limits.BODY_BYTES - 5 * limits.JSON_FLOATS, share) // 2
    )
    return may_be_refused(chat(chat_template_kwargs={"numbers": numbers}))


@case
def body_of_nodes(share):
    return generate(unknown=[{}] * part(limits.JSON_NODES - 100, share))


@case
def body_of_nested_lists(share):
    nested = json.loads("[" * (limits.JSON_DEPTH - 3) + "]" * (limits.JSON_DEPTH - 3))
    return generate(unknown=[nested] * part(limits.JSON_NODES // limits.JSON_DEPTH, share))


@case
def text_to_tokenize(share):
    return Request("/tokenize", {"prompt": RARE * (part(limits.TEXT_BYTES, share) // 4)})


@case
def words_to_tokenize(share):
    return Request("/tokenize", {"prompt": "a b " * (part(limits.TEXT_BYTES, share) // 4)})


@case
def texts_to_tokenize(share):
    return Request("/tokenize", {"prompt": [RARE * 128] * part(limits.SAMPLES, share)})


@case
def text_past_the_context(share):
    return may_be_refused(generate(text=RARE * (max(CONTEXT_LENGTH, part(limits.TEXT_BYTES, share)) // 4)))


@case
def messages(share):
    turns = [{"role": role, "content": "a" * 60} for role in ("user", "assistant")]
    return Request("/tokenize", {"messages": (turns * part(limits.MESSAGES // 2, share))[:-1]})


@case
def messages_on_anthropics_route(share):
    turns = [{"role": role, "content": [{"type": "text", "text": "a" * 60}]} for role in ("user", "assistant")]
    return Request("/v1/messages/count_tokens", {"messages": (turns * part(limits.MESSAGES // 2, share))[:-1]})


@case
def items_on_responses(share):
    turns = [{"role": role, "content": "a" * 60} for role in ("user", "assistant")]
    return may_be_refused(Request("/v1/responses", {"input": (turns * part(limits.MESSAGES // 2, share))[:-1]}))


@case
def references_to_stored_items(share):
    items = [
        {"type": "item_reference", "id": f"msg_{index:032x}_0"}
        for index in range(part(limits.REFERENCED_RESPONSES, share))
    ]
    return Request("/v1/responses", {"input": items}, (400, 404))  # Each is looked up, and none is found.


@case
def arguments_of_calls(share):
    """Each call's arguments are a JSON text of their own, which the limits on the body do not see into."""
    arguments = json.dumps({"a": [[]] * (limits.JSON_NODES // 8)}, separators=(",", ":"))
    calls = [{"id": "c", "function": {"name": "f", "arguments": arguments}}] * part(
        limits.BODY_BYTES // len(arguments) - 1, share
    )
    return chat("/tokenize", (200, 400), messages=[{"role": "assistant", "tool_calls": calls}])


@case
def parts_of_a_message(share):
    content = [{"type": "text", "text": "a" * 60}] * part(limits.MESSAGES, share)
    return Request("/tokenize", {"messages": [{"role": "user", "content": content}]})


@case
def special_tokens_in_a_message(share):
    content = "<|im_end|>" * (part(limits.TEXT_BYTES - 1024, share) // 10)
    return Request("/tokenize", {"messages": [{"role": "user", "content": content}]})


@case
def prompts(share):
    return generate(text=[f"Prompt {index}" for index in range(part(limits.SAMPLES, share))])


@case
def sampling_of_each_prompt(share):
    count = part(limits.SAMPLES, share)
    return Request("/generate", {"input_ids": [[5]] * count, "sampling_params": [{"max_new_tokens": 1}] * count})


@case
def native_samples(share):
    prompts = [ids(8, index) for index in range(limits.SAMPLES // limits.NATIVE_N)]
    return generate({"n": part(limits.NATIVE_N, share)}, input_ids=prompts, stream=True)


@case
def openai_samples(share):
    prompts = [f"Prompt {index}" for index in range(part(limits.SAMPLES // limits.OPENAI_N, share))]
    return Request("/v1/completions", {"prompt": prompts, "n": limits.OPENAI_N, "max_tokens": 2})


@case
def prompt_tokens_by_n(share):
    prompt = ids(limits.PROMPT_TOKENS // limits.NATIVE_N)
    return generate({"n": part(limits.NATIVE_N, share)}, input_ids=prompt, return_prompt_token_ids=True)


@case
def prompt_tokens_by_prompts(share):
    return generate(input_ids=[[5] * 4096] * part(limits.PROMPT_TOKENS // 4096, share))


@case
def ids_to_detokenize(share):
    return Request("/detokenize", {"tokens": ids(part(limits.DECODED_TOKENS, share))})


@case
def lists_to_detokenize(share):
    return Request("/detokenize", {"tokens": [ids(128)] * part(limits.DECODED_TOKENS // 128, share)})


def _prompt_logprobs(share, stream):
    prompt = ids(part(limits.PROMPT_LOGPROBS // (limits.PROBE_IDS + 1), share))
    asked = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": list(range(limits.PROBE_IDS))}
    return generate(input_ids=prompt, stream=stream, **asked)


@case
def prompt_logprobs(share):
    return _prompt_logprobs(share, stream=False)


@case
def prompt_logprobs_streamed(share):
    return _prompt_logprobs(share, stream=True)


@case
def prompt_top_logprobs_with_text(share):
    prompts = [ids(1000, index) for index in range(part(limits.PROMPT_LOGPROBS // 1000 // 129, share))]
    body = {"prompt": prompts, "echo": True, "logprobs": limits.TOP_LOGPROBS, "max_tokens": 0}
    return Request("/v1/completions", body)


def _output_logprobs(share, stream):
    tokens = part(limits.OUTPUT_LOGPROBS // limits.OPENAI_N // limits.TOP_LOGPROBS, share)
    asked = {"logprobs": True, "top_logprobs": limits.TOP_LOGPROBS, "n": limits.OPENAI_N, "ignore_eos": True}
    return chat(max_tokens=tokens, stream=stream, **asked)


@case
def output_logprobs(share):
    return _output_logprobs(share, stream=False)


@case
def output_logprobs_streamed(share):
    return _output_logprobs(share, stream=True)


@case
def output_logprobs_cumulative(share):
    asked = {"return_logprob": True, "token_ids_logprob": list(range(limits.PROBE_IDS)), "stream": True}
    tokens = part(limits.OUTPUT_LOGPROBS // limits.PROBE_IDS // 64, share)
    return generate({"n": 64, "max_new_tokens": tokens, "stream_interval": tokens}, **asked)


@case
def stops(share):
    texts = [f"{index:04}".ljust(limits.STOP_CHARACTERS, "a") for index in range(limits.STOPS)]
    n = part(limits.SAMPLING_BYTES // (limits.STOPS * (limits.STOP_CHARACTERS + 8)), share)
    return generate({"stop": texts, "n": n, "max_new_tokens": 4})


@case
def stop_patterns(share):
    patterns = [f"(.*)*(.*)*{index:04}".ljust(limits.STOP_PATTERN_CHARACTERS, "a") for index in range(limits.STOPS)]
    return may_be_refused(generate({"stop_regex": patterns, "n": part(limits.NATIVE_N, share), "max_new_tokens": 16}))


@case
def stop_patterns_of_each_prompt(share):
    count = part(limits.SAMPLES // 4, share)
    patterns = [[f"[a-z]+{prompt}x{index}" for index in range(limits.STOPS)] for prompt in range(count)]
    sampling = [{"stop_regex": each, "max_new_tokens": 1} for each in patterns]
    return may_be_refused(Request("/generate", {"input_ids": [ids(4)] * count, "sampling_params": sampling}))


@case
def stop_pattern_size(share):
    repeats = part(MAX_EXPANDED_SIZE // limits.STOPS - 20, share)
    patterns = [rf"\w{{{repeats}}}{index}" for index in range(limits.STOPS)]
    return may_be_refused(generate({"stop_regex": patterns, "n": part(limits.NATIVE_N, share), "max_new_tokens": 4}))


@case
def stop_ids_of_all_samples(share):
    prompts = [ids(4, index) for index in range(limits.SAMPLES // limits.NATIVE_N)]
    sampling = {"stop_token_ids": list(range(limits.STOP_TOKEN_IDS)), "n": part(limits.NATIVE_N, share)}
    return generate(sampling | {"ignore_eos": False}, input_ids=prompts)


@case
def biases_and_stop_ids(share):
    sampling = {
        "logit_bias": {str(token): 0.5 for token in range(limits.LOGIT_BIASES)},
        "stop_token_ids": list(range(limits.STOP_TOKEN_IDS)),
    }
    return generate(
        sampling | {"n": part(limits.SAMPLING_BYTES // (limits.LOGIT_BIASES * 14 + limits.STOP_TOKEN_IDS * 2), share)}
    )


@case
def tools(share):
    offered = [tool(f"t{index}", wide_schema(900)) for index in range(part(limits.TOOLS, share))]
    return chat("/tokenize", tools=offered)


@case
def nested_tools(share):
    schema = {"enum": list(range(part(limits.SCHEMA_BYTES // 8, share)))}
    for _ in range(limits.JSON_DEPTH - 12):
        schema = {"items": schema}
    return chat("/tokenize", (200, 400), tools=[tool("t", schema)])


@case
def schema(share):
    return may_be_refused(generate({"json_schema": wide_schema(part(limits.SCHEMA_BYTES - 1024, share))}))


@case
def ambiguous_grammar(share):
    sampling = {"ebnf": "root ::= root root | [a-z ]", "n": part(32, share), "max_new_tokens": 100}
    return may_be_refused(generate(sampling))


@case
def choices(share):
    answers = [f"answer {index}" for index in range(part(limits.CHOICES, share))]
    return chat(statuses=(200, 400), guided_choice=answers)


@case
def grammars(share):
    count = part(limits.GRAMMARS, share)
    sampling = [{"regex": f"[a-z]{{1,{index + 1}}}", "max_new_tokens": 2} for index in range(count)]
    return Request("/generate", {"input_ids": [ids(4)] * count, "sampling_params": sampling})


@case
def grammar_bytes(share):
    size = limits.GRAMMAR_BYTES // limits.NATIVE_N
    regex = "|".join(f"w{index:06}" for index in range(size // 8 - 100))
    return may_be_refused(generate({"regex": regex, "n": part(limits.NATIVE_N, share)}))


@case
def request_ids(share):
    count = part(limits.SAMPLES, share)
    names = [f"{share}-{index}".ljust(limits.LABEL_CHARACTERS, "a") for index in range(count)]
    return generate(input_ids=[ids(4)] * count, rid=names, cache_salt="s" * limits.LABEL_CHARACTERS)


def new_session(server):
    server.http.post("/close_session", json={"session_id": "benchmark"})
    return {"session_params": {"id": server.post("/open_session", session_id="benchmark")}}


@case
def session_turn(share):
    request = generate({"n": part(limits.NATIVE_N, share)}, input_ids=ids(2000))
    return replace(request, prepare=new_session)


def _turn_after(earlier):
    def prepare(server):
        session = new_session(server)
        last = server.generate(**earlier.body, **session)[-1]["meta_info"]["id"]
        return {"session_params": session["session_params"] | {"rid": last}}

    return replace(generate(), prepare=prepare)


@case
def turns_of_a_session(share):
    return _turn_after(generate(input_ids=[[5]] * part(limits.SESSION_TURNS - 1, share)))


@case
def tokens_of_a_session(share):
    return _turn_after(generate(input_ids=[[5] * 4096] * part(limits.SESSION_TOKENS // 4200, share)))


def response(extra=None, **fields):
    """An item's unknown fields are stored with it, and take no room in the context."""
    item = {"role": "user", "content": "Hi", "extra": extra}
    return Request("/v1/responses", {"input": [item], "max_output_tokens": 1, **fields})


def _response_after(earlier, count):
    def prepare(server):
        link = {}
        for _ in range(count):
            if (reply := server.http.post(earlier.path, json=earlier.body | link)).is_success:
                link = {"previous_response_id": reply.json()["id"]}
        return link

    return may_be_refused(replace(response(), prepare=prepare))


@case
def response_to_store(share):
    return response([0] * part(STORED_RESPONSE_BYTES // 2 - 4096, share))


@case
def stored_numbers(share):
    return _response_after(response_to_store(share), 1)


@case
def stored_lists(share):
    """Each response is stored with all of the earlier ones' input."""
    return _response_after(response([[]] * (limits.JSON_NODES - 100)), part(10, share))


@case
def stored_items(share):
    items = [{"type": "reasoning", "summary": []}] * part(limits.MESSAGES - 4, share)
    return _response_after(response(input=[*items, {"role": "user", "content": "Hi"}]), 1)


@case
def rendered_bytes(share):
    """Indenting inflates a request that is small enough for the threads of short prompts."""
    depth = limits.JSON_DEPTH - 12
    schema = {"enum": [0] * part(PROMPT_BYTES // (4 * (depth + 8)), share)}
    for _ in range(depth):
        schema = {"items": schema}
    return chat("/tokenize", tools=[tool("t", schema)])


@case
def rendering_time(share):
    """The template then takes quadratic time, until the limit ends it."""
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")] * part(4096, share**0.5)
    return chat("/tokenize", (200, 400), messages=turns[:-1], chat_template_kwargs={"is_quadratic": True})
