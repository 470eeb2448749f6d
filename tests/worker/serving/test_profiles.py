"""When each rank starts and stops its profiler."""

import asyncio
from pathlib import Path

import grpc
import pytest

from tests.worker.serving.callers import gather, sequence
from tests.worker.serving.threaded_worker import exchange, worker
from trunkline.common.rpc.worker_pb2 import DescribeWorkerRequest, StartProfileRequest, StopProfileRequest

pytestmark = pytest.mark.timeout(60)


def test_a_profile_of_some_steps_ends_by_itself_with_a_trace_for_each_rank(tmp_path):
    async def scenario():
        async with worker(tp_size=2) as stub:
            request = StartProfileRequest(output_dir=str(tmp_path / "new"), prefix="run", skip_steps=3, num_steps=4)
            files = [Path(file) for file in (await stub.StartProfile(request)).files]
            await exchange(stub, sequence(1, max_new_tokens=6))
            assert not any(file.exists() for file in files)
            await exchange(stub, sequence(1, max_new_tokens=2))
            assert len(files) == 2 and set(files) == set(tmp_path.glob("new/run-*"))
            with pytest.raises(grpc.aio.AioRpcError, match="no profile is running"):
                await stub.StopProfile(StopProfileRequest())

    asyncio.run(scenario())


def test_stopping_returns_the_traces_of_the_replicas_that_ran(tmp_path):
    async def scenario():
        async with worker(dp_size=2) as stub:
            started = await stub.StartProfile(StartProfileRequest(output_dir=str(tmp_path)))
            with pytest.raises(grpc.aio.AioRpcError, match="running already"):
                await stub.StartProfile(StartProfileRequest(output_dir=str(tmp_path)))
            await exchange(stub, sequence(1, dp_rank=1))
            stopped = await stub.StopProfile(StopProfileRequest())
            assert stopped.files == started.files[1:] == list(map(str, tmp_path.iterdir()))

    asyncio.run(scenario())


def test_a_profile_that_fails_disturbs_no_sequence(tmp_path):
    (tmp_path / "file").touch()

    async def scenario():
        async with worker(tp_size=2) as stub:
            for words, fields in ("prefix", {"prefix": "../x"}), ("output_dir", {"output_dir": f"{tmp_path}/file/x"}):
                with pytest.raises(grpc.aio.AioRpcError, match=words):
                    await stub.StartProfile(StartProfileRequest(**fields))
            started = await stub.StartProfile(StartProfileRequest(output_dir=str(tmp_path)))
            Path(started.files[1]).mkdir()
            await exchange(stub, sequence(1))
            with pytest.raises(grpc.aio.AioRpcError, match="rank 1 cannot write"):
                await stub.StopProfile(StopProfileRequest())
            assert len(gather(await exchange(stub, sequence(1)))[1].tokens) == 4
            assert (await stub.Describe(DescribeWorkerRequest())).engines[0].steps == 8

    asyncio.run(scenario())
