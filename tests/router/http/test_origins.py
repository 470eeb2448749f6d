"""Requests as browsers, reverse proxies and other services send them."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.router.http.access import Access, Guard
from trunkline.router.http.origins import OriginPolicy

JSON = {"content-type": "application/json"}
BROWSER = {"accept-language": "en", "user-agent": "Mozilla/5.0", "accept-encoding": "gzip, deflate"}
REBOUND = JSON | BROWSER | {"origin": "http://evil.example:30000"}


def reply(method, host, headers, access=Access.CLIENT, **flags):
    async def send():
        settings = Settings(**flags)
        app = OriginPolicy(settings).with_cors(Guard(Response(), access, settings))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.request(method, "http://127.0.0.1/", headers=headers | {"host": host})

    return asyncio.run(send())


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("POST", REBOUND),
        ("POST", {"origin": "http://evil.example:30000"}),
        ("POST", REBOUND | {"origin": "null"}),
        ("POST", REBOUND | {"x-forwarded-for": "10.0.0.1", "x-forwarded-host": "localhost"}),
        ("GET", BROWSER),
        ("GET", BROWSER | {"accept-language": "*", "user-agent": "Deno/2.8.0"}),  # A page can set these two.
    ],
)
def test_dns_rebinding_is_refused(method, headers):
    refusal = reply(method, "evil.example:30000", headers)
    assert refusal.status_code == 403 and "--allowed-origins" in refusal.text
    for flags in ({"allowed_origins": "http://evil.example:30000"}, {"allowed_origins": "*"}, {"api_key": "k"}):
        assert reply(method, "evil.example:30000", headers | {"x-api-key": "k"}, **flags).status_code == 200


@pytest.mark.parametrize("host", ["localhost.evil.example", "127.0.0.1.evil.example", "evil.example.", "a.notlocal"])
def test_a_name_that_only_looks_private_is_refused(host):
    assert reply("POST", host, JSON | {"origin": f"http://{host}"}).status_code == 403


@pytest.mark.parametrize(
    "host",
    ["localhost:1", "127.0.0.1:1", "[::1]:1", "10.1.2.3", "router:1", "router.ns.svc", "router.ns.svc.cluster.local:1"],
)
def test_a_page_may_use_a_private_name(host):
    assert reply("POST", host, REBOUND | {"origin": f"http://{host}"}).status_code == 200
    assert reply("GET", host, BROWSER).status_code == 200


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"accept-language": "*", "sec-fetch-mode": "cors", "accept-encoding": "gzip, deflate"},
        {"accept-language": "*", "accept-encoding": "gzip,br"},
        {"referer": "http://llm.example.com/v1/models", "accept-encoding": "gzip"},
        BROWSER | {"sec-fetch-mode": "cors", "sec-fetch-site": "same-origin"},
        BROWSER | {"origin": "https://llm.example.com"},
    ],
    ids=["an SDK", "Node.js", "Deno", "Go after a redirect", "a browser over TLS", "a page over TLS"],
)
def test_a_reverse_proxy_may_pass_on_its_public_name(method, headers):
    assert reply(method, "llm.example.com", headers).status_code == 200


def test_a_post_without_an_origin_is_from_no_page():
    assert reply("POST", "llm.example.com", JSON | BROWSER).status_code == 200


@pytest.mark.parametrize("flag", ["https://a.example, HTTPS://Chat.example:443/", '["https://chat.example"]'])
def test_an_allowed_origin_gets_cors(flag):
    def ask(method, origin, **headers):
        return reply(method, "localhost", {"origin": origin, **headers}, allowed_origins=flag)

    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-api-key"}
    granted = ask("OPTIONS", "https://chat.example", **preflight).headers
    assert granted["access-control-allow-headers"] == "authorization,x-api-key"
    for headers in (granted, ask("POST", "https://chat.example").raise_for_status().headers):
        assert headers["access-control-allow-origin"] == "https://chat.example"
    assert "access-control-allow-origin" not in ask("OPTIONS", "https://chat.example.evil.example", **preflight).headers
    assert ask("POST", "https://other.example").status_code == 403


@pytest.mark.parametrize("flag", ["chat.example", "https://chat.example/path", "https://*.example", "null"])
def test_what_is_no_origin_stops_the_start(flag):
    with pytest.raises(StartupError, match="--allowed-origins takes"):
        reply("GET", "localhost", {}, allowed_origins=flag)


@pytest.mark.parametrize("host", ["0.0.0.0:30001", "10.0.0.5:30001", "trainer-node:30001"])
def test_an_image_on_a_page_cannot_act(host):
    """Browsers send neither Origin nor Sec-Fetch-Site with a GET to these, and /start_profile takes a GET."""
    assert reply("GET", host, BROWSER, Access.OPERATOR).status_code == 403
    assert reply("GET", host, {}, Access.OPERATOR).status_code == 200
    assert reply("GET", host, BROWSER | {"x-api-key": "k"}, Access.OPERATOR, api_key="k").status_code == 200
