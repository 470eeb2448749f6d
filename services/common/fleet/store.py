"""The connection to Redis, and the name of everything that is kept there."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

from trunkline.common.errors import StartupError

_PREFIX = "trunkline:1:"  # With the format version of every key and value.

MEMBERS_KEY = _PREFIX + "members"  # A set of ids. Routers remove those whose leases have expired.
ABORTS_CHANNEL = _PREFIX + "aborts"
TRAFFIC_KEY = _PREFIX + "traffic"  # A hash, by model name: the shares of traffic that an operator has set.
MODEL_NAMES_KEY = _PREFIX + "model-names"  # A sorted set, by when each was last served beside another model.
SESSION_PREFIXES_KEY = _PREFIX + "session-prefixes"  # A hash, by model name: what its sessions' keys start with.
LORAS_KEY = _PREFIX + "loras"  # A hash, by model name: the adapters that were loaded and unloaded through the routes.
LEASE_SECONDS = 5
TIMEOUT_SECONDS = 2
STORE_ERRORS = (RedisError, OSError)

_CONNECTIONS = 32

logger = logging.getLogger(__name__)


def lease_key(member_id: str) -> str:
    """A serialized `Lease`."""
    return f"{_PREFIX}lease:{member_id}"


def prefixes_key(worker_id: str) -> str:
    """A stream, as `prefix_feed` describes."""
    return f"{_PREFIX}prefixes:{worker_id}"


def record_key(kind: str, name: str) -> str:
    """A hash. `kind` is session or response."""
    return f"{_PREFIX}{kind}:{name}"


def budget_keys(kind: str) -> tuple[str, str]:
    """A hash with the size of each record of this kind, and a sorted set with the time at which each expires."""
    return f"{_PREFIX}{kind}-sizes", f"{_PREFIX}{kind}-expiries"


def receipt_key(write_id: str) -> str:
    """What it takes to undo one write to a record."""
    return f"{_PREFIX}receipt:{write_id}"


def seed_key(random_seed: int) -> str:
    """How many routers have started with this --random-seed."""
    return f"{_PREFIX}seed:{random_seed}"


def connect(url: str) -> Redis:
    """A client that connects when it is first used, and never waits long."""
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            protocol=2,
            max_connections=_CONNECTIONS,
            timeout=TIMEOUT_SECONDS,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1, (RedisConnectionError,)),  # A restart leaves dead connections in the pool.
        )
        pool.make_connection()  # Refuses unknown options now.
    except (ValueError, TypeError, RedisError):
        # The library's message may quote a part of the URL, and so a password.
        raise StartupError("--redis-url must be a valid redis://, rediss:// or unix:// URL") from None
    return Redis.from_pool(pool)


class Outages:
    """Keeps a periodic job running through a Redis outage, and logs once at its start and once at its end."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._is_down = False

    async def repeat(
        self, step: Callable[[], Awaitable[None]], seconds: float, on_error: Callable[[], None] = lambda: None
    ) -> NoReturn:
        while True:
            try:
                await step()
                self.note_success()
            except STORE_ERRORS as error:
                if not self._is_down:
                    logger.warning("Cannot %s in Redis, and will keep trying: %s", self._job, error)
                self._is_down = True
                on_error()
            await asyncio.sleep(seconds)

    def note_success(self) -> None:
        if self._is_down:
            logger.info("Can %s in Redis again", self._job)
        self._is_down = False
