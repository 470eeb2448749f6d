import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.servers import free_port
from trunkline.common.errors import StartupError
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.images import fetching


@pytest.fixture
def fetch():
    """Fetches from two servers on loopback, `listed` and `other`. `fetch.seen` has the requests that they got."""

    async def answer(request):
        fetch.seen.append((request.url.port, request.raw_path))
        if "to" in request.query:
            return web.Response(status=302, headers={"Location": request.query["to"] or request.raw_path})
        if request.path == "/endless":
            await (response := web.StreamResponse()).prepare(request)
            for _ in range(100):
                await response.write(bytes(100))
                await asyncio.sleep(float(request.query["pause"]))
            return response
        return web.Response(body=b"file" * int(request.query.get("times", 1)), status=int(request.query.get("is", 200)))

    async def run(url, hosts):
        apps = [web.Application(), web.Application()]
        for app in apps:
            app.router.add_get("/{path:.*}", answer)
        async with TestServer(apps[0]) as listed, TestServer(apps[1]) as other:
            fetch.other_port = other.port
            names = {"listed": f"127.0.0.1:{listed.port}", "other": f"127.0.0.1:{other.port}"}
            names["closed"] = f"127.0.0.1:{free_port()}"
            fetcher = fetching.Fetcher(tuple(each.format(**names) for each in hosts), 1000)
            return await fetcher.fetch(url.format(**names))

    def fetch(url, hosts=("{listed}", "{closed}")):
        return asyncio.run(run(url, hosts))

    fetch.seen = []
    return fetch


def test_a_listed_host_is_fetched_from_through_redirects_with_its_urls_as_written(fetch):
    assert fetch("http://{listed}/a%2Cb?to=/c&sign=%2F%3A#part") == b"file"
    assert fetch("HTTP://{listed}/日 本") == b"file"
    assert [path for _, path in fetch.seen] == ["/a%2Cb?to=/c&sign=%2F%3A", "/c", "/%E6%97%A5%20%E6%9C%AC"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{other}/?secret", "names .* not among"),
        ("http://{listed}@{other}/?secret", "names .* not among"),
        ("http://{other}#@{listed}/", "names .* not among"),
        ("http://{listed}/?to=http://{other}/secret", "redirects to .* not among"),
        ("http://{listed}/?to=//{other}/", "redirects to .* not among"),
        ("http://{listed}/?to=file:///secret", "redirects to .* not among"),
        ("http://{listed}/?to=", "redirects more than"),
        ("http://{listed}/?is=404&secret", "answered 404"),
        ("http://{listed}/?times=251", "--max-image-mib"),
        ("http://{listed}/endless?pause=0", "--max-image-mib"),
        ("http://{closed}/secret", "Cannot connect"),
        ("http://[/secret", "not a valid URL"),
    ],
)
def test_a_url_is_refused_and_no_other_host_is_asked(fetch, url, cause):
    with pytest.raises(UnusableInputError, match=cause) as refusal:
        fetch(url)
    assert "secret" not in str(refusal.value) and fetch.other_port not in dict(fetch.seen)


@pytest.mark.parametrize(("hosts", "cause"), [((), "no --image-url-hosts"), (("127.0.0.1",), "not among")])
def test_nothing_is_fetched_by_default_and_a_bare_host_allows_only_the_usual_ports(fetch, hosts, cause):
    with pytest.raises(UnusableInputError, match=cause):
        fetch("http://{listed}/", hosts)
    assert not fetch.seen


def test_a_slow_host_is_given_up(fetch, monkeypatch):
    monkeypatch.setattr(fetching, "_SECONDS", 0.1)
    with pytest.raises(UnusableInputError, match="within"):
        fetch("http://{listed}/endless?pause=0.05")


@pytest.mark.parametrize("host", ["https://a.test", "*.a.test", "a.test/images", "a.test,b.test"])
def test_a_host_that_would_match_nothing_is_refused(host):
    with pytest.raises(StartupError, match="--image-url-hosts"):
        fetching.Fetcher((host,), 1)
