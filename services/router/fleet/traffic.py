"""How a model's requests are split among its versions."""

from collections.abc import Mapping

import msgspec

TOLERANCE = 1e-9  # Shares such as 0.7, 0.2 and 0.1 do not add up to exactly 1.


class HeldShares(msgspec.Struct, frozen=True):
    """The shares of traffic that an operator has set, by version id. The record with the highest serial wins."""

    serial: int = 0
    shares: dict[str, float] = {}


def split(held: Mapping[str, float], workers: Mapping[str, int]) -> dict[str, float]:
    """Each version's share, given the number of workers of each that can serve.

    The versions that are not held divide the rest by their workers. A version that cannot serve leaves its share to the
    others, and one with a share of 0 serves only if no other can.
    """
    rest = 1 - sum(held.values())
    others = sum(count for version, count in workers.items() if version not in held)
    per_worker = rest / others if others and rest > TOLERANCE else 0
    weights = {version: held.get(version, per_worker * count) for version, count in workers.items()}
    if not any(weights.values()):
        weights = dict(workers)
    total = sum(weights.values())
    return {version: weight / total for version, weight in weights.items()}
