"""What a service needs to join a fleet, and what it then says of itself."""

import asyncio
import subprocess

import pytest

from tests.support.servers import TRUNKLINE, eventually
from trunkline.common.fleet import store
from trunkline.common.fleet.lease import LeaseHolder
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import Settings


@pytest.mark.parametrize(
    ("host", "advertised", "address"),
    [("127.0.0.2", None, "127.0.0.2:7"), ("0.0.0.0", None, "127.0.0.1:7"), ("0.0.0.0", "::1", "[::1]:7")],
)
def test_a_lease_names_a_reachable_address_and_is_given_back(redis_server, host, advertised, address):
    settings = Settings(redis_url=redis_server.url, host=host, advertise_host=advertised, port=7)
    key = store.lease_key("one")

    async def hold():
        async with LeaseHolder(Lease(id="one"), settings, Lease).held():
            stored = await asyncio.to_thread(eventually, lambda: redis_server.client.get(key))
            assert Lease.FromString(stored).address == address
            assert 0 < redis_server.client.ttl(key) <= store.LEASE_SECONDS

    asyncio.run(hold())
    assert not redis_server.client.exists(key)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("router", "needs --redis-url"),
        ("worker --redis-url user:hunter2@127.0.0.1", "must be a valid"),
        ("tokenizer --redis-url {url} --port {port}", "Address already in use"),
    ],
)
def test_a_service_that_cannot_start_says_why_in_one_line(redis_server, command, complaint):
    arguments = command.format(url=redis_server.url, port=redis_server.port).split()
    outcome = subprocess.run([*TRUNKLINE, *arguments], capture_output=True, text=True, timeout=60)
    [line] = outcome.stderr.splitlines()
    assert outcome.returncode == 1 and complaint in line and "hunter2" not in line
