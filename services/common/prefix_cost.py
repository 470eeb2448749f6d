"""Prices a prefix cache miss in running sequences, so that a balancer can weigh it against load."""

from collections.abc import Sequence

PREFILL_TOKENS_PER_COST = 64  # Prefilling this many tokens costs 1, as does running beside one more sequence.
_MAX_COST = 8  # Without a cap, a prefix that all requests share would draw them all to one place.


def miss_costs(hits: Sequence[float], extra_cap: int = 0) -> list[float]:
    """For each candidate's cached tokens, the cost of prefilling those that the best candidate has and it lacks."""
    longest = max(hits)
    per_token = min(1 / PREFILL_TOKENS_PER_COST, (_MAX_COST + extra_cap) / max(longest, 1))
    return [per_token * (longest - hit) for hit in hits]
