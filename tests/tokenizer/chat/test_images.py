"""Conversations with images, from each API's form to the template."""

import dataclasses

import pytest
from transformers import AutoTokenizer

from tests.router.in_process import MODEL
from tests.tokenizer.chat.support import READERS, Prompter, write_tokenizer
from trunkline.common.rpc.images_pb2 import ImageInput
from trunkline.common.rpc.tokenizer_pb2 import EncodeRequest
from trunkline.common.token_ids import unpack_ids
from trunkline.router.errors import RequestError
from trunkline.router.http.api.images import Attachments
from trunkline.router.http.fields import Field
from trunkline.tokenizer.errors import UnusableInputError

PAD = "<|image_pad|>"
# It shows one call for each turn, so the results of several are put in the order of their calls.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}{{ 'Picture: ' if add_vision_id }}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{% if message.tool_calls %}{{ message.tool_calls[0].function | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
)


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    return Prompter(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), TEMPLATE))


@pytest.fixture(scope="module")
def tokenizer(prompter):
    return AutoTokenizer.from_pretrained(prompter.folder)


def encode(prompter, tokenizer, api="chat", **body):
    """The ids, and the files in the order of their tokens."""
    image_input = ImageInput(token_id=tokenizer.convert_tokens_to_ids(PAD), token_side=32)
    field, images = Field(body, ""), Attachments(dataclasses.replace(MODEL, image_input=image_input))
    (prompt,) = prompter.codec.encode(
        EncodeRequest(conversation=READERS[api](field).conversation(field, images))
    ).prompts
    return unpack_ids(prompt.ids), [images.files[index].base64.decode() for index in prompt.image_order]


def text(words):
    return {"type": "text", "text": words}


def url(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", "detail": "high"}}


def item(data):
    return {"type": "input_image", "image_url": f"DATA:image/jpeg;name=a.jpg;base64,{data}"}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def calls(*ids):
    tool_calls = [{"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def question(image):
    return {"role": "user", "content": [text("Is "), image("AAAA"), image("BBBB"), text(" one?")]}


BODIES = {
    "chat": {"messages": [question(url), calls("a"), {"role": "tool", "tool_call_id": "a", "content": [url("CCCC")]}]},
    "responses": {
        "input": [
            question(item),
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [item("CCCC")]},
        ]
    },
    "messages": {
        "messages": [
            question(block),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block("CCCC")]}]},
        ]
    },
}


@pytest.mark.parametrize("api", BODIES)
def test_each_api_gives_transformers_prompt(prompter, tokenizer, api):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    messages = [question(lambda _: {"type": "image"}), call, {"role": "tool", "content": [{"type": "image"}]}]
    expected = tokenizer.apply_chat_template(messages, add_vision_id=True, return_dict=False)
    ours = encode(prompter, tokenizer, api, **BODIES[api], chat_template_kwargs={"add_vision_id": True})
    assert ours == (expected, ["AAAA", "BBBB", "CCCC"])


def test_images_move_with_their_tool_results(prompter, tokenizer):
    results = [{"role": "tool", "tool_call_id": name, "content": [text(f"({name})"), url(name)]} for name in "ba"]
    ids, files = encode(prompter, tokenizer, messages=[{"role": "user", "content": "Look."}, calls("a", "b"), *results])
    prompt = tokenizer.decode(ids)
    assert prompt.index("(a)") < prompt.index("(b)") and files == ["a", "b"]


def test_text_that_spells_the_image_token_stays_text(prompter, tokenizer):
    parts = [text(f"{PAD} <|image_"), url("AAAA"), text("pad|> <|image"), text("_pad|>")]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": PAD},
        {"role": "user", "content": parts},
    ]
    ids, _ = encode(prompter, tokenizer, messages=messages)
    assert ids.count(tokenizer.convert_tokens_to_ids(PAD)) == 1 and tokenizer.decode(ids).count(PAD) == 4


def test_a_template_that_shows_no_images_is_refused(prompter, tokenizer):
    blind = Prompter(prompter.folder, chat_template="{% for message in messages %}{{ message.content }}{% endfor %}")
    with pytest.raises(UnusableInputError, match="one image token for each image"):
        encode(blind, tokenizer, messages=[question(url)])


@pytest.mark.parametrize(
    ("role", "part", "cause"),
    [
        ("system", url("AAAA"), "only users' messages and tool results"),
        ("assistant", url("AAAA"), "only users' messages and tool results"),
        ("user", {"type": "image_url"}, r"content\[0\].image_url must be a string"),
        ("user", {"type": "image_url", "image_url": {"url": "file:///a.png"}}, "never reads a local path"),
        ("user", {"type": "image_url", "image_url": "data:image/svg+xml,<svg/>"}, "must have the form"),
        ("user", {"type": "input_image", "file_id": "file-1"}, "stores no files"),
        ("user", {"type": "image", "source": {"type": "file", "file_id": "1"}}, "only base64, url"),
    ],
)
def test_an_image_that_cannot_be_used_is_refused_by_name(prompter, tokenizer, role, part, cause):
    with pytest.raises(RequestError, match=cause):
        encode(prompter, tokenizer, messages=[{"role": role, "content": [part]}])
