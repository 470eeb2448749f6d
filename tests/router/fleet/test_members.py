"""A member can leave between being chosen and being called, and its channel is then closed."""

import asyncio
import os
import subprocess
import sys

import grpc
import pytest

from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc.member_pb2 import GetLeaseRequest, Lease
from trunkline.common.settings import Settings
from trunkline.router.fleet.members import Member, MemberLostError, MemberRegistry, await_reply


def member_in(folder):
    member = Member(Lease(id="worker-1", role="worker"), open_channel(f"unix:{folder}/socket"), lambda: None)
    member.is_reachable = True
    return member


def test_a_refresh_outlives_a_member_that_leaves_as_it_begins(tmp_path):
    async def scenario():
        registry, member = MemberRegistry(Settings(), lambda: None), member_in(tmp_path)
        registry.members[member.id] = member
        await asyncio.gather(registry.refresh(1), member.close())
        assert await member.fetch_lease(1) == grpc.StatusCode.UNAVAILABLE

    asyncio.run(scenario())


def test_a_call_that_starts_after_its_member_has_left_counts_as_a_loss(tmp_path):
    async def scenario():
        member = member_in(tmp_path)

        def ask():
            return member.stubs.member.GetLease(GetLeaseRequest())

        async def ask_later():
            return await ask()

        await member.close()
        for start in (ask, lambda: asyncio.create_task(ask_later())):
            with pytest.raises(MemberLostError, match="the connection to the worker was lost"):
                await await_reply(member, start)

    asyncio.run(scenario())


async def call_every_method_after_leaving(folder):
    member = member_in(folder)
    await member.fetch_lease(1)  # grpcio crashes only on a channel that has tried to connect.
    await member.close()
    for stub in vars(member.stubs).values():
        for method in vars(stub).values():
            with pytest.raises(MemberLostError):
                await await_reply(member, lambda method=method: method(None))


def test_no_call_to_a_member_that_has_left_touches_its_freed_channel(tmp_path):
    program = f"import asyncio, sys, {__name__} as m; asyncio.run(m.call_every_method_after_leaving(sys.argv[1]))"
    overwrite_freed_memory = os.environ | {"MALLOC_PERTURB_": "165"}
    child = subprocess.run([sys.executable, "-c", program, tmp_path], env=overwrite_freed_memory, timeout=60)
    assert child.returncode == 0
