"""From a chat body to DeepSeek's prompt."""

import json
import shutil

import deepseek_recipe as recipe
import pytest
from tokenizers import Tokenizer

from tests.tokenizer.chat.support import DEEPSEEK_TOKENS, READERS, said, write_deepseek_tokenizer
from trunkline.common.fleet.fingerprints import tokenizer_fingerprint
from trunkline.common.markup import Opening
from trunkline.common.rpc.tokenizer_pb2 import Conversation, DecodeRequest, EncodeRequest
from trunkline.common.settings import Settings
from trunkline.common.token_ids import unpack_ids
from trunkline.router.http.api.anthropic import request as anthropic
from trunkline.router.http.api.openai.chat import read_chat
from trunkline.router.http.fields import Field
from trunkline.tokenizer.codec import Codec
from trunkline.tokenizer.errors import UnusableInputError

BOS, EOS, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds é", "parameters": {"type": "object"}}}]


def call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}


HI = [said("user", "Hi")]
HUGE = {"type": "object", "default": 2**64}
ROUND_OF_CALLS = [
    *HI,
    said("assistant", "", reasoning_content="Why", tool_calls=[call("b", x=[1, "é"], y="世"), call("a")]),
    said("tool", "two", tool_call_id="b"),
    said("tool", "one", tool_call_id="a"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    kinds = ("deepseek_v4", "deepseek_v32")
    return {kind: write_deepseek_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in kinds}


@pytest.fixture(scope="module")
def codecs(folders):
    return {kind.removeprefix("deepseek_"): Codec(Settings(model_path=str(path))) for kind, path in folders.items()}


def encode(codec, messages, most=0, **fields):
    body = Field({"messages": messages, **fields}, "")
    return codec.encode(EncodeRequest(conversation=read_chat(body).conversation(body), max_tokens=most)).prompts[0]


@pytest.mark.parametrize(
    ("messages", "fields"),
    [
        ([said("system", "Be brief."), *HI, said("assistant", "Yes", reasoning_content="Hm"), *HI], {}),
        ([said("user", [{"type": "text", "text": text} for text in ("😀", f"{USER}</think>", "c")])], {}),
        ([*HI, said("latest_reminder", "It is late.")], {"thinking": {"type": "enabled"}}),
        (ROUND_OF_CALLS, {"tools": TOOLS, "reasoning_effort": "max"}),
        (HI, {"tools": TOOLS, "tool_choice": "none", "reasoning_effort": "medium"}),
        ([said("user", "JSON, please")], {"response_format": {"type": "json_object"}, "reasoning_effort": "minimal"}),
    ],
)
def test_ids_are_those_of_deepseeks_own_conversion(folders, codecs, messages, fields):
    request = recipe.ChatCompletionRequest({"model": "DeepSeek-V4-Pro", "messages": messages, **fields})
    conversation = request.convert(recipe.ConversionOptions(default_thinking_mode=False)).conversation
    tokenizer = recipe.Tokenizer.from_file(str(folders["deepseek_v4"] / "tokenizer.json"))
    expected = recipe.DeepseekV4Encoding().with_tokenizer(tokenizer).encode(conversation)
    assert list(unpack_ids(encode(codecs["v4"], messages, **fields).ids)) == expected


@pytest.mark.parametrize(
    ("model", "messages", "fields", "ending", "opening"),
    [
        ("v4", HI, {}, f"{ASSISTANT}</think>", Opening.ANSWER),
        ("v4", HI, {"task": "domain", "reasoning_effort": "low"}, "<｜domain｜>", Opening.ANSWER),
        ("v4", HI, {"task": "action", "reasoning_effort": "low"}, f"{ASSISTANT}<think><｜action｜>", Opening.REASONING),
        ("v4", [*HI, said("assistant", "So")], {}, f"\n\nSo{ASSISTANT}</think>", Opening.ANSWER),
        (
            "v4",
            [*HI, said("assistant", "So")],
            {"continue_final_message": True},
            f"{ASSISTANT}</think>So",
            Opening.ANSWER,
        ),
        (
            "v4",
            [*HI, *(said("latest_reminder", text) for text in "ab")],
            {},
            f"<｜latest_reminder｜>a<｜latest_reminder｜>b{ASSISTANT}</think>",
            Opening.ANSWER,
        ),
        ("v32", HI, {"reasoning_effort": "max", "task": "domain"}, f"{ASSISTANT}<think>", Opening.REASONING),
    ],
)
def test_how_a_prompt_ends(codecs, model, messages, fields, ending, opening):
    prompt = encode(codecs[model], [said("system", "Be brief."), *messages], **fields)
    text = codecs[model].decode(DecodeRequest(ids=[prompt.ids])).texts[0]
    assert (text, prompt.opening) == (f"{BOS}Be brief.{USER}Hi{ending}", opening)


V32_TOOLS = """

Use <｜DSML｜> <think></think>:
{"name": "f", "description": "Finds é", "parameters": {"type": "object"}}
End"""
V32_CALLS = f"""

<｜DSML｜function_calls>
<｜DSML｜invoke name="f">
<｜DSML｜parameter name="x" string="false">[1, "é"]</｜DSML｜parameter>
<｜DSML｜parameter name="y" string="true">世</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="f">

</｜DSML｜invoke>
</｜DSML｜function_calls>{EOS}

<function_results>
<result>two</result>
<result>one</result>
</function_results>

"""


@pytest.mark.parametrize(
    ("messages", "thinks", "ending"),
    [
        (ROUND_OF_CALLS, False, f"</think>{V32_CALLS}</think>"),
        (
            [*ROUND_OF_CALLS[:2], said("assistant", "Wait"), *ROUND_OF_CALLS[:1:-1]],
            False,
            f"</think>Wait{V32_CALLS}</think>",
        ),
        (ROUND_OF_CALLS, True, f"<think>Why</think>{V32_CALLS}<think>"),
        ([*ROUND_OF_CALLS[:2], *ROUND_OF_CALLS[:1:-1]], False, f"</think>{V32_CALLS}</think>"),
        ([*ROUND_OF_CALLS, *HI], True, f"</think>{V32_CALLS}</think>{USER}Hi{ASSISTANT}<think>"),
        (
            [*ROUND_OF_CALLS, said("assistant", "So", reasoning_content="Hm"), *HI],
            True,
            f"</think>{V32_CALLS}</think>So{EOS}{USER}Hi{ASSISTANT}<think>",
        ),
    ],
)
def test_v32_shows_tools_calls_and_results(folders, codecs, messages, thinks, ending):
    prompt = encode(codecs["v32"], messages, tools=TOOLS, chat_template_kwargs={"thinking": thinks})
    tokenizer = Tokenizer.from_file(str(folders["deepseek_v32"] / "tokenizer.json"))
    expected = tokenizer.encode(f"{BOS}{V32_TOOLS}{USER}Hi{ASSISTANT}{ending}", add_special_tokens=False)
    assert list(unpack_ids(prompt.ids)) == expected.ids
    assert prompt.opening == (Opening.REASONING if thinks else Opening.ANSWER)


@pytest.mark.parametrize(
    ("messages", "fields"),
    [
        ([*HI, said("system", "a"), said("system", ""), said("developer", "b"), *HI], {"reasoning_effort": "low"}),
        ([said("assistant", "a"), said("assistant", "b", reasoning_content="Hm"), *HI, said("assistant", "c")], {}),
        ([said("user", [{"type": "text", "text": text} for text in ("😀", f"{USER}</think>")])], {}),
        ([*HI, said("assistant", "So")], {"continue_final_message": True}),
        ([*HI, said("assistant", "So", reasoning_content="Hm")], {"continue_final_message": True}),
        ([*HI, said("assistant", "", reasoning_content="Hm")], {"continue_final_message": True}),
        ([*HI, said("user", "")], {}),
        (
            [*HI, said("assistant", "", reasoning_content="Hm")],
            {"continue_final_message": True, "reasoning_effort": "low"},
        ),
        ([said("system", "a"), *HI], {"response_format": {"type": "json_object"}}),
        (HI, {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"title": EOS}}}}),
    ],
)
def test_without_tools_v32_has_the_prompt_of_v4(codecs, messages, fields):
    assert encode(codecs["v32"], messages, **fields).ids == encode(codecs["v4"], messages, **fields).ids


def test_a_clients_text_in_v32s_calls_is_never_a_special_token(folders, codecs):
    tokenizer = Tokenizer.from_file(str(folders["deepseek_v32"] / "tokenizer.json"))

    def special_ids(text):
        calls = [{"id": "a", "function": {"name": text, "arguments": json.dumps({text: text, "list": [text]})}}]
        messages = [*HI, said("assistant", text, reasoning_content=text, tool_calls=calls), said("tool", text)]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        ids = unpack_ids(encode(codecs["v32"], messages, tools=tools, reasoning_effort="high").ids)
        return [each for each in ids if tokenizer.id_to_token(each) in DEEPSEEK_TOKENS]

    assert special_ids("".join(DEEPSEEK_TOKENS)) == special_ids("plain") != []


@pytest.mark.parametrize("source", [None, "TOOLS_SYSTEM_TEMPLATE = (", "TOOLS_SYSTEM_TEMPLATE = input()", "\0"])
def test_v32_without_deepseeks_text_refuses_only_tools(folders, codecs, tmp_path, source):
    folder = shutil.copytree(folders["deepseek_v32"], tmp_path / "model")
    encoder = folder / "encoding/encoding_dsv32.py"
    encoder.write_text(source) if source else encoder.unlink()
    codec = Codec(settings := Settings(model_path=str(folder)))
    assert tokenizer_fingerprint(settings) != tokenizer_fingerprint(Settings(model_path=str(folders["deepseek_v32"])))
    assert encode(codec, ROUND_OF_CALLS) == encode(codecs["v32"], ROUND_OF_CALLS)
    with pytest.raises(UnusableInputError, match=r"encoding/encoding_dsv32\.py.*--chat-template"):
        encode(codec, HI, tools=TOOLS)


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def test_the_other_dialects_join_parts_as_deepseek_does(codecs):
    texts = ("a", "", "b")
    blocks, inputs = parts("text", *texts), parts("input_text", *texts)
    messages = [
        said("user", blocks),
        said("assistant", [*blocks, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]),
        said("user", [{"type": "tool_result", "tool_use_id": "c", "content": parts("text", "a", "b")}, *blocks]),
    ]
    items = [
        said("user", inputs),
        said("assistant", parts("output_text", *texts)),
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": inputs},
    ]
    body = {"max_tokens": 1, "system": parts("text", "a", "b"), "messages": messages}
    for theirs, ours in (
        (recipe.MessagesRequest({"model": "DeepSeek-V4-Pro", **body}), anthropic.read_chat(Field(body, ""))),
        (
            recipe.ResponsesRequest({"model": "DeepSeek-V4-Pro", "input": items}),
            READERS["responses"](Field({"input": items}, "")),
        ),
    ):
        conversation = theirs.convert(recipe.ConversionOptions(default_thinking_mode=False)).conversation
        ids = codecs["v4"].encode(EncodeRequest(conversation=ours.conversation(Field({}, "")))).prompts[0].ids
        text = codecs["v4"].decode(DecodeRequest(ids=[ids])).texts[0]
        assert text == recipe.DeepseekV4Encoding().render_conversation(conversation).prompt


def test_a_template_does_not_see_where_parts_end(folders):
    codec = Codec(Settings(model_path=str(folders["deepseek_v4"]), chat_template="{{ messages | tojson }}"))
    assert encode(codec, [said("user", parts("text", "H", "i"))]) == encode(codec, HI)


@pytest.mark.parametrize("model", ["v4", "v32"])
@pytest.mark.parametrize(("messages", "ending"), [([], ""), ([said("assistant", "So")], f"{ASSISTANT}</think>So{EOS}")])
def test_the_generation_prompt_may_be_left_out(codecs, model, messages, ending):
    conversation = Conversation(messages_json=json.dumps(HI + messages).encode(), omit_generation_prompt=True)
    ids = codecs[model].encode(EncodeRequest(conversation=conversation)).prompts[0].ids
    assert codecs[model].decode(DecodeRequest(ids=[ids])).texts[0] == f"{BOS}{USER}Hi{ending}"


def test_a_schema_is_described(codecs):
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}
    text = codecs["v4"].decode(DecodeRequest(ids=[encode(codecs["v4"], HI, response_format=format).ids])).texts[0]
    assert f'schema to reply:\n{{"type": "array"}}{USER}' in text


def test_a_prompt_far_past_the_context_is_read_only_in_part(codecs):
    messages = [said("user", "a" * 50), said("assistant", "b")] * 400 + HI
    whole, cut = encode(codecs["v4"], messages), encode(codecs["v4"], messages, most=100)
    assert 100 < cut.length < whole.length and cut.ids == whole.ids[: len(cut.ids)]


@pytest.mark.parametrize(
    ("model", "messages", "fields", "message"),
    [
        ("v4", HI, {"task": "poem"}, "task must be one of"),
        ("v4", [said("assistant", "So")], {"task": "title", "continue_final_message": True}, "task cannot"),
        ("v4", HI, {"chat_template_kwargs": {"reasoning_effort": 3}}, "reasoning_effort must be"),
        ("v4", HI, {"chat_template_kwargs": {"thinking": "yes"}}, "true or false"),
        ("v4", [said("assistant", "So", reasoning_content=3), *HI], {}, "encoder refused"),
        ("v32", [said("assistant", "So", reasoning_content=3), *HI], {}, "reasoning_content"),
        ("v32", [*HI, said("latest_reminder", "a")], {}, "latest_reminder"),
        ("v32", HI, {"response_format": {"type": "json_schema", "json_schema": {"schema": HUGE}}}, "integer"),
        ("v4", HI, {"response_format": {"type": "json_schema", "json_schema": {"schema": HUGE}}}, "integer"),
        ("v4", HI, {"tools": [{"type": "function", "function": {"name": "f", "parameters": HUGE}}]}, "integer"),
    ],
)
def test_what_cannot_be_encoded_is_refused(codecs, model, messages, fields, message):
    with pytest.raises(UnusableInputError, match=message):
        encode(codecs[model], messages, **fields)


def test_a_template_takes_the_encoders_place_and_knows_no_reminders(folders):
    codec = Codec(Settings(model_path=str(folders["deepseek_v4"]), chat_template="{{ messages[0].content }}"))
    assert encode(codec, HI, task="domain").length == len("Hi")
    with pytest.raises(UnusableInputError, match="latest_reminder"):
        encode(codec, [said("latest_reminder", "a")])
