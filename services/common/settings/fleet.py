"""How services find each other, and how a router shares work among them."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    redis_url: str | None = option(
        None, "The fleet's Redis, such as `redis://host:6379/0`. `trunkline serve` uses none.", secret=True
    )
    advertise_host: str | None = option(
        None, "Where others reach this service. By default `--host`, or for a wildcard the address that faces Redis."
    )
    drain_timeout: float = option(
        25.0, "After SIGTERM, requests get this many seconds to finish before they are moved or ended.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class RoutingSettings:
    load_balance_method: str = option(
        "auto",
        "How a worker is chosen. `auto` is `cache_aware`, which weighs the cached prefix against the load.",
        choices=("auto", "cache_aware", "round_robin", "total_requests", "total_tokens"),
    )
    max_queued_requests: int | None = option(
        None,
        "The queue's length in sequences, for each worker. Past it, new requests get 503. By default the worker's own "
        "setting, or else 8,192.",
        minimum=0,
        services=("router", "worker"),
    )
    max_priority: int | None = option(None, "The highest `priority` that a request may ask for.", minimum=0)
    max_failovers: int = option(
        3, "How many times a request is resumed after losing its worker or detokenizer.", minimum=0
    )
    failover_timeout: float = option(
        20.0,
        "When the last worker, tokenizer or detokenizer is lost, requests wait this many seconds for another.",
        minimum=0,
    )
    session_timeout: float = option(
        3600.0, "A session that names no timeout of its own is closed after this many idle seconds.", minimum=1
    )
    max_sessions_mib: int = option(
        512, "The most that all sessions may store together. Past it, new sessions and turns get 429.", minimum=1
    )
    stored_response_timeout: float = option(
        86400.0, "A stored response is deleted after this many seconds without use.", minimum=0.1
    )
    max_stored_responses_mib: int = option(
        256, "The size of all stored responses. Past it, the least recently used are evicted. 0 stores none.", minimum=0
    )
    enable_streaming_session: bool = option(False, "Always on: a session may be opened with `streaming`.")
    enable_metrics: bool = option(False, "Serve `/metrics`.")
