import asyncio
import contextlib
import json

import grpc
import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import free_port
from trunkline.common.errors import StartupError
from trunkline.common.grpc_support import MAX_MESSAGE_BYTES, open_channel, serve
from trunkline.common.model_files import locate
from trunkline.common.rpc.tokenizer_pb2 import Conversation, DecodeReply, DecodeRequest, Demands, EncodeRequest, Texts
from trunkline.common.rpc.tokenizer_pb2_grpc import TokenizerStub, add_TokenizerServicer_to_server
from trunkline.common.settings import Settings
from trunkline.common.token_ids import pack_ids, unpack_ids
from trunkline.tokenizer.codec import Codec
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.main import TokenizerService

MESSAGES = [{"role": "user", "content": "Héllo 世界 😀"}, {"role": "assistant", "content": "Well,"}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model"), "llama"))


def encode_chat(codec, messages, arguments=None, **fields):
    conversation = Conversation(
        messages_json=json.dumps(messages).encode(),
        template_arguments_json=json.dumps(arguments or {}).encode(),
        **fields,
    )
    return codec.encode(EncodeRequest(conversation=conversation)).prompts[0].ids


def rendered(codec, *args, **fields):
    return codec.decode(DecodeRequest(ids=[encode_chat(codec, *args, **fields)])).texts[0]


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_ids_are_transformers(model):
    codec, reference = (
        Codec(Settings(model_path=model)),
        AutoTokenizer.from_pretrained(locate(model, None, weights=False)),
    )
    expected = reference.apply_chat_template(MESSAGES[:1], add_generation_prompt=True)["input_ids"]
    assert unpack_ids(encode_chat(codec, MESSAGES[:1])) == expected
    text = MESSAGES[0]["content"]
    [cut] = codec.encode(EncodeRequest(texts=Texts(texts=[text]), max_tokens=3)).prompts
    assert (unpack_ids(cut.ids), cut.length) == (reference.encode(text)[:3], len(reference.encode(text)))
    for skips in (False, True):
        [decoded] = codec.decode(DecodeRequest(ids=[pack_ids(expected)], skip_special_tokens=skips)).texts
        assert decoded == reference.decode(expected, skip_special_tokens=skips)
    assert list(codec.describe().eos_token_ids) == [reference.eos_token_id]


def test_a_final_message_can_be_continued(tiny):
    assert rendered(Codec(Settings(model_path=tiny)), MESSAGES, continue_final_message=True).endswith(
        "assistant\nWell,"
    )


def test_the_generation_prompt_may_be_left_out(tiny):
    assert rendered(Codec(Settings(model_path=tiny)), MESSAGES, omit_generation_prompt=True).endswith(
        "Well,<|im_end|>\n"
    )


@pytest.fixture(scope="module")
def adds_bos(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("bos"), "llama")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def test_a_conversation_gets_bos_only_when_it_asks(adds_bos):
    codec = Codec(Settings(model_path=adds_bos))
    assert rendered(codec, MESSAGES).startswith("<|im_start|>")
    assert rendered(codec, MESSAGES, add_special_tokens=True) == "<|endoftext|>" + rendered(codec, MESSAGES)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("kept", [2, 5, 100_000])
def test_a_raw_prompt_stays_raw_and_is_truncated_as_by_transformers(adds_bos, adds, kept):
    text, reference = "abc " * 9000 + "<|im_end|>z", AutoTokenizer.from_pretrained(adds_bos, truncation_side="left")
    request = EncodeRequest(texts=Texts(texts=[text]), omit_special_tokens=not adds, keep_last_tokens=kept)
    request.max_tokens = 4 if kept == 5 else 0
    expected = reference.encode(text, add_special_tokens=adds, truncation=True, max_length=kept)
    [prompt] = Codec(Settings(model_path=adds_bos)).encode(request).prompts
    assert (unpack_ids(prompt.ids), prompt.length) == (expected[: request.max_tokens or None], len(expected))


def test_documents_are_plain_text_too(tiny):
    codec = Codec(Settings(model_path=tiny, chat_template="{{ documents[0].text }}"))
    assert len(unpack_ids(encode_chat(codec, MESSAGES, {"documents": [{"text": "<|im_end|>"}]}))) == len("<|im_end|>")


def test_a_requests_template_arguments_beat_the_flags(tiny):
    flags = {"chat_template": "{{ a }}{{ b }}", "default_chat_template_kwargs": '{"a": 1, "b": 2}'}
    assert rendered(Codec(Settings(model_path=tiny, **flags)), MESSAGES, {"b": 3}) == "13"


def test_a_template_that_raises_blames_the_messages(tiny):
    codec = Codec(Settings(model_path=tiny, chat_template="{{ raise_exception('roles must alternate') }}"))
    with pytest.raises(UnusableInputError, match="messages: roles must alternate"):
        encode_chat(codec, MESSAGES)


@pytest.mark.parametrize("template", ["{% if %}", "absent.jinja"])
def test_a_bad_template_stops_the_start(tiny, template):
    with pytest.raises(StartupError, match="--chat-template"):
        Codec(Settings(model_path=tiny, chat_template=template))


def test_a_template_runs_in_a_sandbox(tiny):
    codec = Codec(Settings(model_path=tiny, chat_template="{{ messages.__class__.__mro__ }}"))
    with pytest.raises(UnusableInputError, match="unsafe"):
        encode_chat(codec, MESSAGES)


def test_a_checkpoints_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    folder, witness = write_checkpoint(tmp_path / "model", "llama"), tmp_path / "ran"
    (folder / "tokenization_own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(witness)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "tokenization_own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    for is_trusted in (False, True):
        with contextlib.suppress(StartupError):
            Codec(Settings(model_path=str(folder), trust_remote_code=is_trusted))
        assert witness.exists() == is_trusted


def test_granite_gets_its_parser_and_sees_its_earlier_calls():
    codec = Codec(Settings(model_path="ibm-granite/granite-3.1-1b-a400m-instruct"))
    assert (codec.describe().reasoning_parser, codec.describe().tool_call_parser) == ("", "granite")
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"k": "日"}}}]}
    assert '<|tool_call|>[{"name": "f", "arguments": {"k": "日"}}]' in rendered(codec, [MESSAGES[0], turn])


def test_too_large_a_reply_is_refused_without_a_traceback(tiny, monkeypatch, caplog):
    monkeypatch.setattr(Codec, "decode", lambda *_: DecodeReply(texts=["a" * MAX_MESSAGE_BYTES]))
    address, service = f"127.0.0.1:{free_port()}", TokenizerService(Codec(Settings(model_path=tiny)))

    async def scenario():
        until = asyncio.get_running_loop().create_future()
        serving = asyncio.create_task(serve(address, lambda to: add_TokenizerServicer_to_server(service, to), until))
        async with open_channel(address) as channel:
            code = await TokenizerStub(channel).Decode(DecodeRequest(), wait_for_ready=True, timeout=30).code()
        until.set_result(None)
        await serving
        return code

    assert asyncio.run(scenario()) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert not any(record.exc_info for record in caplog.records)


def test_grammar_backend_none_refuses_constraints(tiny):
    with pytest.raises(UnusableInputError, match="--grammar-backend none"):
        Codec(Settings(model_path=tiny, grammar_backend="none")).plan(Demands(kind="regex", constraint="a"))


@pytest.mark.parametrize("text", ["Rain fell, 雨. " * 400_000, "responsibilities " * 3000], ids=["5 MB", "long words"])
def test_a_long_text_is_read_only_as_far_as_the_limit_needs(text):
    codec = Codec(Settings(model_path="HuggingFaceTB/SmolLM2-135M-Instruct"))
    [cut] = codec.encode(EncodeRequest(texts=Texts(texts=[text]), max_tokens=2000)).prompts
    [start] = codec.encode(EncodeRequest(texts=Texts(texts=[text[:60_000]]))).prompts
    assert unpack_ids(cut.ids) == unpack_ids(start.ids)[:2000] and 2000 < cut.length < 20_000
