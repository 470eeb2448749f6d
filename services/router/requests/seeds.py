"""The RNG stream of seeds for requests that bring none."""

import asyncio
import contextlib
import random

from redis.asyncio import Redis

from trunkline.common.fleet import store
from trunkline.common.settings import Settings

_RETRY_SECONDS = 0.1


def seed_generator(settings: Settings) -> random.Random:
    """In a fleet, it is unseeded until `take_rng_stream` has reached Redis."""
    return random.Random(None if settings.redis_url else settings.random_seed)


async def take_rng_stream(seeds: random.Random, random_seed: int, redis: Redis) -> None:
    """A fleet's routers share --random-seed, and restart with it. Equal streams would make their samples equal.

    So Redis numbers them. The first gets the stream of `trunkline serve`.
    """
    while True:
        with contextlib.suppress(*store.STORE_ERRORS):
            number = await redis.incr(store.seed_key(random_seed))
            return seeds.seed(random_seed if number == 1 else f"{random_seed} {number}")
        await asyncio.sleep(_RETRY_SECONDS)
