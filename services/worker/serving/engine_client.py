"""The frontend's connection to the engines, of which there is one for each replica."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from trunkline.worker.engine.messages import Command, ControlCall, ControlOp, ControlReply, Event
from trunkline.worker.execution.control_ops import ControlResult, worst_of
from trunkline.worker.serving.supervisor import Supervisor
from trunkline.worker.step import WeightsTag

E = TypeVar("E")


class EngineClient:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.settings = supervisor, supervisor.settings
        # The limits of the replica with the smallest cache hold for all.
        self.info = min(supervisor.engines, key=lambda engine: engine.layout.max_sequence_length)
        self.weights = [WeightsTag("", self.settings.weight_version) for _ in supervisor.engines]
        self._handlers: defaultdict[type, list[Callable[[int, Any], None]]] = defaultdict(list)
        self._call_ids = itertools.count()
        self._calls: dict[int, asyncio.Future[ControlResult]] = {}
        self.subscribe(ControlReply, self._on_reply)

    def subscribe(self, kind: type[E], handler: Callable[[int, E], None]) -> None:
        """The handler is given each event of that type, after the number of its replica."""
        self._handlers[kind].append(handler)

    def send(self, replica: int, command: Command) -> None:
        self.supervisor.replicas[replica][0].link.send(command)

    async def call(self, *ops: ControlOp) -> ControlResult:
        """Runs one op on every replica, or an op on each. Returns the worst result."""
        results = []
        for replica in range(self.settings.dp_size):
            call = ControlCall(next(self._call_ids), ops[replica % len(ops)])
            results.append(self._calls.setdefault(call.id, asyncio.get_running_loop().create_future()))
            self.send(replica, call)
        return worst_of(await asyncio.shield(asyncio.gather(*results)))

    async def run(self) -> NoReturn:
        """Delivers events until it raises `RankLost`."""
        await self.supervisor.run(self._deliver)

    def _deliver(self, replica: int, event: Event) -> None:
        for handler in self._handlers[type(event)]:
            handler(replica, event)

    def _on_reply(self, replica: int, reply: ControlReply) -> None:
        self.weights[replica] = reply.weights or self.weights[replica]
        self._calls.pop(reply.id).set_result(reply.result)
