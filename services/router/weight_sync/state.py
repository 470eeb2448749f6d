"""The weight version and pause state that every worker should have: the newest that any member has seen."""

import time
from collections.abc import Iterable

from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.rollouts_pb2 import Hold, Revision, RolloutState


def latest_weights(known: Iterable[Revision], workers: Iterable[Lease]) -> Revision:
    rollouts = [lease.worker.rollout for lease in workers]
    reported = [weights for each in rollouts for weights in (each.state.weights, each.heard)]
    return max([*known, *reported], key=lambda weights: weights.serial)


def latest_hold(known: Iterable[Hold], workers: Iterable[Lease]) -> Hold:
    return max([*known, *(lease.worker.rollout.state.hold for lease in workers)], key=lambda hold: hold.serial)


def has_weights(worker: Lease, state: RolloutState) -> bool:
    return worker.worker.rollout.state.weights.id == state.weights.id


def is_up_to_date(worker: Lease, state: RolloutState) -> bool:
    own = worker.worker.rollout.state
    same_serials = own.weights.serial == state.weights.serial and own.hold.serial == state.hold.serial
    return same_serials and has_weights(worker, state)


def is_paused(hold: Hold) -> bool:
    return bool(hold.pause or hold.is_updating or hold.released)


def next_serial(serial: int) -> int:
    """The next serial number. It comes from the clock, so that two routers that act at once choose different ones."""
    return max(serial + 1, time.time_ns())
