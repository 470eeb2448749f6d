"""The thread that runs an engine's services and its client.

With an event loop of its own, the engine works from plain code, from any other loop, and in a notebook. Linux ends the
services with the thread that started them, so they never outlive the program.
"""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from trunkline.cli.launcher import Launcher
from trunkline.common.processes import raise_open_file_limit
from trunkline.common.settings import Settings
from trunkline.offline.client import RouterClient
from trunkline.offline.errors import EngineError

Result = TypeVar("Result")
Call = Callable[[RouterClient], Awaitable[Result]]


class Runtime:
    def __init__(self, settings: Settings) -> None:
        """Returns when the services are ready."""
        raise_open_file_limit()  # Each request in flight has a connection.
        # Only this user can open the socket. The key is there because the routes for weights always need one.
        key = secrets.token_urlsafe()
        self._launcher = Launcher(replace(settings, api_key=None, admin_api_key=key), use_tcp=False)
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._ready: Future[RouterClient] = Future()
        self._end_reason = ""
        self._lock = threading.RLock()  # No call is submitted once `_end_reason` is set: nothing would answer it.
        self._thread = threading.Thread(target=self._run_loop, args=(key,), name="trunkline", daemon=True)
        self._thread.start()
        try:
            self._client = self._ready.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._end("the engine was shut down")
        if threading.current_thread() is not self._thread:  # The garbage collector may call this from any thread.
            self._thread.join()

    def run(self, call: Call[Result]) -> Result:
        future = self._submit(call)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this aborts the requests.

    async def run_async(self, call: Call[Result]) -> Result:
        return await asyncio.wrap_future(self._submit(call))

    def stream(self, route: str, body: dict[str, Any]) -> Iterator[Any]:
        """Dropping the iterator aborts the request: asyncio closes an abandoned generator on the loop that ran it."""
        events = self._client.stream(route, body)
        while (event := self.run(lambda _: anext(events, None))) is not None:
            yield event

    async def stream_async(self, route: str, body: dict[str, Any]) -> AsyncIterator[Any]:
        events = self._client.stream(route, body)
        while (event := await self.run_async(lambda _: anext(events, None))) is not None:
            yield event

    def _submit(self, call: Call[Result]) -> Future[Result]:
        async def run() -> Result:
            try:
                return await call(self._client)
            except (EngineError, asyncio.CancelledError):
                if self._end_reason:
                    raise EngineError(self._end_reason) from None
                raise

        with self._lock:
            if self._end_reason:
                raise EngineError(self._end_reason)
            return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def _end(self, reason: str) -> None:
        with self._lock:
            if not self._end_reason:
                self._end_reason = reason
                self._loop.call_soon_threadsafe(self._stopping.set)

    def _run_loop(self, key: str) -> None:
        # Leaving the runner cancels the calls that still wait.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(key))

    async def _serve(self, key: str) -> None:
        client = RouterClient(self._launcher.router_socket, key)
        tasks = [asyncio.create_task(self._launcher.run()), asyncio.create_task(self._announce(client))]
        for task in tasks:
            task.add_done_callback(self._end_on_failure)
        await self._stopping.wait()
        for task in tasks:
            task.cancel()
        await self._launcher.stop()
        await client.close()
        if not self._ready.done():
            self._ready.set_exception(EngineError(self._end_reason))

    def _end_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self._end(str(task.exception()) or repr(task.exception()))

    async def _announce(self, client: RouterClient) -> None:
        await client.wait_until_ready()
        self._launcher.has_been_ready = True
        self._ready.set_result(client)
