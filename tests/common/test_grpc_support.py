import asyncio
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.servers import free_port
from trunkline.common.errors import StartupError
from trunkline.common.grpc_support import open_channel, serve


def register_echo(server):
    async def echo(request, context):
        return request

    handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])


async def health_of(channel):
    reply = await health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=30
    )
    return reply.status


def test_serves_health_and_large_messages_past_a_proxy_until_sigterm(monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)

    async def scenario():
        server = asyncio.create_task(serve(address, register_echo))
        async with open_channel(address) as channel:
            assert await health_of(channel) == health_pb2.HealthCheckResponse.SERVING
            message = bytes(20 * 2**20)
            assert await channel.unary_unary("/test/Echo")(message) == message
        signal.raise_signal(signal.SIGTERM)
        await asyncio.wait_for(server, 30)

    asyncio.run(scenario())


def test_no_call_of_a_burst_is_dropped():
    address = f"127.0.0.1:{free_port()}"

    async def scenario():
        until = asyncio.get_running_loop().create_future()
        server = asyncio.create_task(serve(address, register_echo, until))
        async with open_channel(address) as channel:
            await health_of(channel)
            calls = [channel.unary_unary("/test/Echo")(b"a") for _ in range(4000)]
            assert {await call.code() for call in calls} == {grpc.StatusCode.OK}
        until.set_result(None)
        await server

    asyncio.run(scenario())


def test_a_port_is_never_shared_and_the_error_of_until_is_raised():
    address = f"127.0.0.1:{free_port()}"

    async def scenario():
        until = asyncio.get_running_loop().create_future()
        server = asyncio.create_task(serve(address, register_echo, until))
        async with open_channel(address) as channel:
            await health_of(channel)
        with pytest.raises(StartupError, match=f"cannot listen on {address}"):
            await serve(address, register_echo)
        until.set_exception(LookupError("the engine died"))
        with pytest.raises(LookupError, match="the engine died"):
            await server

    asyncio.run(scenario())
