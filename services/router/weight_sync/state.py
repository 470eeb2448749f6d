"""The weight version and pause state that every worker should have: the newest that any member has seen."""

import time
from collections.abc import Iterable

from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.rollouts_pb2 import Hold, RolloutState


def latest_state(known: RolloutState, leases: Iterable[Lease]) -> RolloutState:
    states = [known]
    for lease in leases:
        states += (lease.router.rollout, lease.worker.rollout.state, RolloutState(weights=lease.worker.rollout.heard))
    return RolloutState(
        weights=max((state.weights for state in states), key=lambda weights: weights.serial),
        hold=max((state.hold for state in states), key=lambda hold: hold.serial),
    )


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
