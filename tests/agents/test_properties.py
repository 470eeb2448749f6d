"""Random conversations over HTTP. tests/tokenizer/chat/test_properties.py tries more templates, in one process."""

import random

import pytest

from tests.agents.replies import ask
from tests.tokenizer.chat.support import RandomConversation

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


@pytest.mark.parametrize("api", ROUTES)
@pytest.mark.parametrize("template", ["qwen3_5_think", "gptoss", "llama3_1", "deepseekv3"])
def test_a_random_conversation_gets_200_and_reaches_the_worker_whole(model_with, template, api):
    model = model_with(template)
    model.will_say("Done.")
    for seed in range(100, 112):
        conversation = RandomConversation(random.Random(seed))
        ask(model, ROUTES[api], stream=seed % 2, max_tokens=1, **conversation.body(api))
        prompt = model.last_prompt()
        assert [mark for mark in conversation.marks if mark not in prompt] == [], (seed, prompt)
