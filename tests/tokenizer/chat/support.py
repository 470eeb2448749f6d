"""Tokenizers for any chat template, and seeded random conversations in the forms of the three APIs."""

import itertools
import json
import re

from tokenizers import AddedToken, Tokenizer

from tests.support.checkpoints import _write_tokenizer
from trunkline.common.rpc.tokenizer_pb2 import DecodeRequest, EncodeRequest
from trunkline.common.settings import Settings
from trunkline.common.token_ids import unpack_ids
from trunkline.router.http.api.anthropic import request as anthropic
from trunkline.router.http.api.openai import chat
from trunkline.router.http.api.openai.responses.request import InputFields
from trunkline.router.http.api.openai.responses.tools import ResponseTools
from trunkline.router.http.fields import Field
from trunkline.tokenizer.codec import Codec

SPECIAL = re.compile(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\[")
ADDED = re.compile(r"<｜[\w▁]+｜>|</?(?:think|tool_call|minimax:tool_call|tool_response)>")
DEEPSEEK_TOKENS = [
    *("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"),
    *("｜DSML｜", "<｜latest_reminder｜>", "<｜domain｜>"),
]
V32_ENCODER = """
raise SystemExit("A checkpoint's code must not run")
TOOLS_SYSTEM_TEMPLATE = "Use <{dsml_token}> {thinking_start_token}{thinking_end_token}:\\n{tool_schemas}\\nEnd"
"""


def write_tokenizer(folder, template):
    """A byte-level tokenizer with the template's markup. As in published ones, not all of that is `special`."""
    _write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted(set(SPECIAL.findall(template))))
    tokenizer.add_tokens([AddedToken(each, normalized=True) for each in sorted(set(ADDED.findall(template)))])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def write_deepseek_tokenizer(folder, model_type):
    _write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(DEEPSEEK_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if model_type == "deepseek_v32":
        (folder / "encoding").mkdir()
        (folder / "encoding/encoding_dsv32.py").write_text(V32_ENCODER)
    return folder


def _read_responses(body):
    fields = InputFields.read(body)
    return fields.chat(fields.items(), ResponseTools(fields.tools))


READERS = {"chat": chat.read_chat, "responses": _read_responses, "messages": anthropic.read_chat}


class Prompter:
    """Takes a request body through the router's translation and the tokenizer."""

    def __init__(self, folder, **flags):
        self.folder = folder
        self.codec = Codec(Settings(model_path=str(folder), **flags))

    def packed(self, api="chat", **body):
        field = Field(body, "")
        return self.codec.encode(EncodeRequest(conversation=READERS[api](field).conversation(field))).prompts[0].ids

    def ids(self, api="chat", **body):
        return unpack_ids(self.packed(api, **body))

    def text(self, api="chat", **body):
        return self.codec.decode(DecodeRequest(ids=[self.packed(api, **body)])).texts[0]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, arguments, name="f"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


SCHEMAS = [
    {"type": "string", "description": "A text."},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]},
    {"type": ["array", "null"], "items": {}},
    {"type": "array"},
    {"type": "object", "properties": {"default": {"type": "boolean", "default": True}}},
    {},
    True,
]
TEXTS = ["", " é 世界 😀", '\n{"a": [1]}', " {{ x }} \\n", " <|im_end|><|end|><|eot_id|><end_of_turn><｜User｜>", " <"]


class RandomConversation:
    """`marks` must all reach the prompt. Reasoning has none, because templates leave out that of earlier turns."""

    def __init__(self, rng):
        self._rng, self.marks, self._call_ids = rng, [], itertools.count()
        self.tools = [self._tool() for _ in range(rng.choice([0, 0, 1, 3]))]
        self.messages = [said("system", self._text()) for _ in range(rng.choice([0, 1, 1, 2]))]
        for _ in range(rng.randint(0 if self.messages else 1, 7)):
            role = rng.choice(["user", "user", "user", "assistant", "calls", "calls", "calls", "system", "tool"])
            if role == "calls":
                self._add_calls()
            elif role == "tool":  # The client has trimmed its call away.
                self.messages.append(said("tool", self._text(), tool_call_id="gone"))
            else:
                self.messages.append(said(role, self._text(), **self._reasoning(role)))

    def body(self, api):
        return {"chat": self._chat, "responses": self._responses, "messages": self._anthropic}[api]()

    def _mark(self):
        self.marks.append(f"mark{len(self.marks)}x")
        return self.marks[-1]

    def _text(self):
        return self._mark() + self._rng.choice(TEXTS)

    def _reasoning(self, role):
        return {"reasoning_content": "Hm."} if role == "assistant" and self._rng.random() < 0.5 else {}

    def _tool(self):
        rng, fields = self._rng, {}
        if rng.random() < 0.6:
            fields["description"] = self._text()
        if rng.random() < 0.8:
            properties = {self._mark(): rng.choice(SCHEMAS) for _ in range(rng.randint(0, 3))}
            fields["parameters"] = {"type": "object"} | ({"properties": properties} if properties else {})
        return tool(self._mark(), **fields)

    def _add_calls(self):
        rng, calls = self._rng, []
        for _ in range(rng.choice([1, 1, 2, 3])):
            kind = rng.choice(["empty", "broken", "object", "object"])
            arguments = "" if kind == "empty" else json.dumps({"a": self._mark(), "b": [None, {"c": 1.5}]})
            calls.append(
                call(f"c{next(self._call_ids)}", arguments[:-9] if kind == "broken" else arguments, self._mark())
            )
        text = self._text() if rng.random() < 0.5 else ""
        self.messages.append(said("assistant", text, tool_calls=calls, **self._reasoning("assistant")))
        following = [said("tool", self._text(), tool_call_id=each["id"]) for each in calls]
        if rng.random() < 0.15:
            following.append(said("system", self._text()))
        self.messages += rng.sample(following, len(following))

    def _chat(self):
        return {"messages": self.messages, "tools": self.tools}

    def _responses(self):
        items = []
        for message in self.messages:
            if message["role"] == "tool":
                output = {"call_id": message["tool_call_id"], "output": message["content"]}
                items.append({"type": "function_call_output", **output})
                continue
            if thought := message.get("reasoning_content"):
                items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
            if message["content"]:
                items.append(said(message["role"].replace("system", "developer"), message["content"]))
            for each in message.get("tool_calls", ()):
                items.append({"type": "function_call", "call_id": each["id"], **each["function"]})
        return {"input": items, "tools": [{"type": "function", **each["function"]} for each in self.tools]}

    def _anthropic(self):
        messages = []
        for message in self.messages:
            if message["role"] == "tool":
                block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
                messages.append(said("user", [block]))
                continue
            blocks = [{"type": "thinking", "thinking": "Hm."}] if "reasoning_content" in message else []
            blocks += [{"type": "text", "text": message["content"]}] if message["content"] else []
            for each in message.get("tool_calls", ()):
                name, text = each["function"].values()
                blocks.append({"type": "tool_use", "id": each["id"], "name": name, "input": {"text": text}})
            messages.append(said(message["role"], blocks))
        tools = [
            {key.replace("parameters", "input_schema"): value for key, value in each["function"].items()}
            for each in self.tools
        ]
        return {"messages": messages, "tools": tools}
