"""A replica of several ranks. Rank 0 broadcasts each call, and every rank runs the calls in the same order."""

import functools
import operator
import time
import typing
from collections.abc import Iterator
from typing import Any, NoReturn

from trunkline.worker.engine.executor import Ping, Rank, RankCall, RankModel, Responders, T
from trunkline.worker.engine.ipc import Link, frame
from trunkline.worker.engine.messages import Heartbeat, heartbeat_seconds

RESULT_TYPES: dict[type, object] = {
    kind: typing.get_type_hints(kind.run)["return"] for kind in RankCall.__subclasses__()
}
_ANY_CALL = functools.reduce(operator.or_, RESULT_TYPES)


class RankGroup:
    """The `Executor` of rank 0. `followers` are its links to ranks 1, 2, ..."""

    def __init__(self, model: RankModel, followers: list[Link]) -> None:
        self.rank = Rank(model)
        self._followers = followers
        self._group_size = size = model.rank_info.layout.group_ranks
        self._responders = {
            Responders.NONE: [],
            Responders.GROUP_LEADERS: followers[size - 1 :: size],
            Responders.ALL: followers,
        }

    def call(self, *calls: RankCall[T]) -> list[T]:
        frames, own = [frame(call) for call in calls], calls[0]
        for rank, follower in enumerate(self._followers, 1):
            follower.send_frame(frames[rank // self._group_size % len(frames)])
        kind = RESULT_TYPES[type(own)]
        return [own.run(self.rank), *(follower.receive(kind) for follower in self._responders[own.responders])]


def follow(model: RankModel, leader: Link, frontend: Link) -> NoReturn:
    """The loop of a rank other than 0."""
    rank, leads_group = Rank(model), model.rank_info.leads_group
    for call in incoming_calls(model, leader, frontend):
        result = call.run(rank)
        if call.responders is Responders.ALL or (call.responders is Responders.GROUP_LEADERS and leads_group):
            leader.send(result)
    raise AssertionError


def incoming_calls(model: RankModel, leader: Link, frontend: Link) -> Iterator[RankCall[Any]]:
    """Yields the leader's calls forever, and sends the frontend heartbeats between them."""
    interval, next_heartbeat = heartbeat_seconds(model.settings), 0.0
    while True:
        yield (call := leader.receive(_ANY_CALL))
        if (now := time.monotonic()) >= next_heartbeat or isinstance(call, Ping):
            frontend.send(Heartbeat())
            next_heartbeat = now + interval
