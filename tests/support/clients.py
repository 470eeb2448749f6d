"""The official clients, pointed at a test's server."""

import pytest


def openai_client(server, key="none"):
    openai = pytest.importorskip("openai")
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http)


def anthropic_client(server, key="none"):
    anthropic = pytest.importorskip("anthropic")
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=http, timeout=300)
