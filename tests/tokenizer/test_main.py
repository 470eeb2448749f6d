import asyncio
import json
import threading

import pytest

from tests.tokenizer.chat.support import said, write_tokenizer
from trunkline.common.rpc.tokenizer_pb2 import Conversation, EncodeRequest
from trunkline.common.settings import Settings
from trunkline.tokenizer.codec import Codec
from trunkline.tokenizer.encoder import TextEncoder
from trunkline.tokenizer.main import TokenizerService

REPEATING = "{% for m in messages %}{{ messages[0].content }}{% endfor %}"


def request(content, turns):
    messages = [said("user", content), *[said("assistant", "b"), said("user", "c")] * turns]
    return EncodeRequest(conversation=Conversation(messages_json=json.dumps(messages).encode()), max_tokens=10)


@pytest.mark.parametrize("size", [10_000, 100_000], ids=["short", "long"])
def test_conversations_that_rendering_inflates_keep_no_others_of_their_size_waiting(tmp_path, monkeypatch, size):
    service = TokenizerService(Codec(Settings(model_path=str(write_tokenizer(tmp_path, REPEATING)))))
    others_are_served, encode = threading.Event(), TextEncoder.encode_escaped

    def held(encoder, text, *arguments):
        assert len(text) < 2 * size or others_are_served.wait(10)
        return encode(encoder, text, *arguments)

    monkeypatch.setattr(TextEncoder, "encode_escaped", held)

    async def scenario():
        inflating = asyncio.gather(*(service.Encode(request("a " * (size // 2), 40), None) for _ in range(3)))
        await asyncio.sleep(0)
        ordinary = await service.Encode(request("a " * (size // 2), 0), None)
        others_are_served.set()
        assert [reply.prompts[0].ids for reply in await inflating] == [ordinary.prompts[0].ids] * 3

    asyncio.run(scenario())
