"""The weights and the pause that the fleet should have: the latest that any lease has shown."""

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


def is_in_step(worker: Lease, state: RolloutState) -> bool:
    own = worker.worker.rollout.state
    return has_weights(worker, state) and (own.weights.serial, own.hold.serial) == (
        state.weights.serial,
        state.hold.serial,
    )


def is_held(hold: Hold) -> bool:
    return bool(hold.pause or hold.is_updating or hold.released)


def serial_after(serial: int) -> int:
    """From the clock, so that two routers that act at once do not choose the same."""
    return max(serial + 1, time.time_ns())
