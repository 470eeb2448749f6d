"""How the ranks of a replica find each other, and notice when one is gone."""

import contextlib
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import psutil

from trunkline import __version__
from trunkline.common.errors import StartupError
from trunkline.common.settings import READERS, Settings
from trunkline.worker.engine.ipc import Link
from trunkline.worker.engine.messages import Start

logger = logging.getLogger(__name__)

_PER_NODE_FLAGS = {"node_rank", "dist_init_addr", "dist_timeout", "base_gpu_id", "gpu_id_step"}
_PER_NODE_FLAGS |= {"mem_fraction_static", "gpu_memory_utilization", "kv_cache_memory_bytes"}
_HELLO_SECONDS = 5
_RETRY_SECONDS = 0.2


class Hello(msgspec.Struct):
    rank: int
    version: str
    settings: dict[str, Any]  # Those that must be the same on every node.


class Welcome(msgspec.Struct):
    store_port: int = 0
    refusal: str = ""


class TorchStore(NamedTuple):
    """Where torch.distributed's `TCPStore` listens."""

    host: str
    port: int
    listener_fd: int | None = None  # For rank 0, which runs it.


def rendezvous(start: Start, on_loss: Callable[[str], None]) -> tuple[list[Link], TorchStore | None]:
    """Returns rank 0's links to ranks 1, 2, ..., or another rank's link to rank 0."""
    if start.leader_address is None:
        return [], None
    if start.listener_fd is None:
        leader, store = _connect_to_leader(start, *start.leader_address)
        links = {0: leader}
    else:
        with socket.socket(fileno=start.listener_fd) as listener:
            links = _accept_followers(start.settings, listener)
            # Left to itself, the store would listen on every interface.
            server = socket.create_server((listener.getsockname()[0], 0), family=listener.family)
        store = TorchStore(start.leader_address[0], server.getsockname()[1], server.detach())
        for link in links.values():
            link.send(Welcome(store.port))
    threading.Thread(target=_report_loss, args=(links, start.settings, on_loss), daemon=True).start()
    _set_gloo_interface(links[max(links)].socket.getsockname()[0])
    return [links[rank] for rank in sorted(links)], store


def join_process_group(start: Start, store: TorchStore) -> None:
    from torch import distributed

    rank, size = start.rank_info.world_rank, start.rank_info.layout.ranks
    timeout = timedelta(seconds=start.settings.dist_timeout)
    tcp_store = distributed.TCPStore(
        store.host, store.port, size, rank == 0, timeout, master_listen_fd=store.listener_fd
    )
    distributed.init_process_group("gloo", store=tcp_store, rank=rank, world_size=size, timeout=timeout)


def _accept_followers(settings: Settings, listener: socket.socket) -> dict[int, Link]:
    links: dict[int, Link] = {}
    deadline = time.monotonic() + settings.dist_timeout
    if settings.nnodes > 1:
        logger.info("Waiting for the other nodes at %s", settings.dist_init_addr)
    while missing := [rank for rank in range(1, settings.replica_ranks) if rank not in links]:
        listener.settimeout(max(0.001, deadline - time.monotonic()))
        try:
            link = _link(listener.accept()[0])
        except TimeoutError:
            raise StartupError(f"{_name(missing[0], settings)} did not come within --dist-timeout") from None
        hello = None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            hello = link.receive(Hello, _HELLO_SECONDS)
        if hello is None:  # Not a rank: a port check, for example.
            link.socket.close()
        elif refusal := _disagreement(hello, settings, missing):
            link.send(Welcome(refusal=refusal))
            raise StartupError(refusal)
        else:
            links[hello.rank] = link
    return links


def _connect_to_leader(start: Start, host: str, port: int) -> tuple[Link, TorchStore]:
    settings = start.settings
    deadline = time.monotonic() + settings.dist_timeout
    if settings.node_rank:
        logger.info("Waiting for node 0 at %s", settings.dist_init_addr)
    while True:
        try:
            with contextlib.ExitStack() as unless_welcome:
                connection = unless_welcome.enter_context(socket.create_connection((host, port), _HELLO_SECONDS))
                link = _link(connection)
                link.send(Hello(start.rank_info.world_rank, __version__, _shared_settings(settings)))
                welcome = link.receive(Welcome, settings.dist_timeout)
                unless_welcome.pop_all()
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            if time.monotonic() > deadline:
                raise StartupError(f"Node 0 did not answer at {host}:{port} within --dist-timeout: {error!r}") from None
            time.sleep(_RETRY_SECONDS)
            continue
        if welcome.refusal:
            raise StartupError(welcome.refusal)
        return link, TorchStore(host, welcome.store_port)


def _link(connection: socket.socket) -> Link:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Link(connection)


def _shared_settings(settings: Settings) -> dict[str, Any]:
    names = (name for name, readers in READERS.items() if readers == ("worker",))
    shared = {name: getattr(settings, name) for name in names if name not in _PER_NODE_FLAGS}
    return msgspec.msgpack.decode(msgspec.msgpack.encode(shared))  # As another rank gets them: a tuple becomes a list.


def _disagreement(hello: Hello, settings: Settings, missing: list[int]) -> str | None:
    if hello.version != __version__:
        return f"Node 0 runs trunkline {__version__}, but another runs {hello.version!r}"
    for name, ours in _shared_settings(settings).items():
        if (theirs := hello.settings.get(name)) != ours:
            return f"--{name.replace('_', '-')} is {ours!r} on node 0, but {theirs!r} on another"
    return None if hello.rank in missing else "Two nodes have the same --node-rank"


def _set_gloo_interface(own_address: str) -> None:
    """By default gloo resolves the host's name, which often gives an address that the other nodes cannot reach."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own_address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _report_loss(links: dict[int, Link], settings: Settings, on_loss: Callable[[str], None]) -> None:
    """In a thread, since the main one may be waiting in a collective for the rank that is gone."""
    hangups, ranks = select.poll(), {link.socket.fileno(): rank for rank, link in links.items()}
    for descriptor in ranks:
        hangups.register(descriptor, select.POLLRDHUP)
    (descriptor, _), *_ = hangups.poll()
    time.sleep(_RETRY_SECONDS)  # The frontend knows better why a rank of its own has died.
    on_loss(f"{_name(ranks[descriptor], settings)} is gone")


def _name(rank: int, settings: Settings) -> str:
    return f"Rank {rank} on node {rank // settings.node_ranks}"
