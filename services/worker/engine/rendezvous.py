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
from typing import Any

import msgspec
import psutil

from trunkline import __version__
from trunkline.common.errors import StartupError
from trunkline.common.settings import READERS, Settings
from trunkline.worker.engine.link import Link
from trunkline.worker.engine.messages import Start
from trunkline.worker.engine.rank_calls import Hello, RankCall, Reply, Welcome

logger = logging.getLogger(__name__)

_OF_EACH_NODE = {"node_rank", "dist_init_addr", "dist_timeout", "base_gpu_id", "gpu_id_step", "mem_fraction_static"}
_HELLO_SECONDS = 5
_RETRY_SECONDS = 0.2


def meet(start: Start, on_loss: Callable[[str], None]) -> list[Link[Any]]:
    """Sets up torch.distributed. Returns rank 0's links to ranks 1, 2, ..., or another rank's link to rank 0."""
    if start.meeting_point is None:
        return []
    links: dict[int, Link[Any]]
    if start.listener_fd is None:
        leader, store_port = _call_leader(start, *start.meeting_point)
        links, store_fd = {0: leader}, None
    else:
        with socket.socket(fileno=start.listener_fd) as listener:
            links = _gather_followers(start.settings, listener)
            # Left to itself, the store would listen on every interface.
            store = socket.create_server((listener.getsockname()[0], 0), family=listener.family)
        store_port, store_fd = store.getsockname()[1], store.detach()
        for link in links.values():
            link.send(Welcome(store_port))
    threading.Thread(target=_report_loss, args=(links, start.settings, on_loss), daemon=True).start()
    _steer_gloo(links[max(links)].socket.getsockname()[0])
    join_process_group(start, store_port, store_fd)
    return [links[rank] for rank in sorted(links)]


def join_process_group(start: Start, store_port: int, store_fd: int | None) -> None:
    from torch import distributed

    assert start.meeting_point
    host, rank, size = start.meeting_point[0], start.rank_info.rank, start.rank_info.layout.tp
    timeout = timedelta(seconds=start.settings.dist_timeout)
    store = distributed.TCPStore(host, store_port, size, rank == 0, timeout, master_listen_fd=store_fd)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def _gather_followers(settings: Settings, listener: socket.socket) -> dict[int, Link[Reply]]:
    links: dict[int, Link[Reply]] = {}
    deadline = time.monotonic() + settings.dist_timeout
    if settings.nnodes > 1:
        logger.info("Waiting for the other nodes at %s", settings.dist_init_addr)
    while missing := [rank for rank in range(1, settings.tp_size) if rank not in links]:
        listener.settimeout(max(0.001, deadline - time.monotonic()))
        try:
            link: Link[Reply] = _link(listener.accept()[0], Reply)
        except TimeoutError:
            raise StartupError(f"{_name(missing[0], settings)} did not come within --dist-timeout") from None
        hello = None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            hello = link.next(_HELLO_SECONDS)
        if not isinstance(hello, Hello):  # A port check, for one.
            link.socket.close()
        elif refusal := _disagreement(hello, settings, missing):
            link.send(Welcome(refusal=refusal))
            raise StartupError(refusal)
        else:
            links[hello.rank] = link
    return links


def _call_leader(start: Start, host: str, port: int) -> tuple[Link[RankCall], int]:
    settings = start.settings
    deadline = time.monotonic() + settings.dist_timeout
    if settings.node_rank:
        logger.info("Waiting for node 0 at %s", settings.dist_init_addr)
    while True:
        try:
            with contextlib.ExitStack() as unless_welcome:
                connection = unless_welcome.enter_context(socket.create_connection((host, port), _HELLO_SECONDS))
                link: Link[RankCall] = _link(connection, RankCall)
                link.send(Hello(start.rank_info.rank, __version__, _shared_settings(settings)))
                welcome = link.next(settings.dist_timeout)
                unless_welcome.pop_all()
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            if time.monotonic() > deadline:
                raise StartupError(f"Node 0 did not answer at {host}:{port} within --dist-timeout: {error!r}") from None
            time.sleep(_RETRY_SECONDS)
            continue
        assert isinstance(welcome, Welcome)
        if welcome.refusal:
            raise StartupError(welcome.refusal)
        return link, welcome.store_port


def _link(connection: socket.socket, incoming: Any) -> Link[Any]:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Link(connection, incoming)


def _shared_settings(settings: Settings) -> dict[str, Any]:
    names = (name for name, readers in READERS.items() if readers == ("worker",))
    return {name: getattr(settings, name) for name in names if name not in _OF_EACH_NODE}


def _disagreement(hello: Hello, settings: Settings, missing: list[int]) -> str | None:
    if hello.version != __version__:
        return f"Node 0 runs trunkline {__version__}, but another runs {hello.version!r}"
    for name, ours in _shared_settings(settings).items():
        if (theirs := hello.settings.get(name)) != ours:
            return f"--{name.replace('_', '-')} is {ours!r} on node 0, but {theirs!r} on another"
    return None if hello.rank in missing else "Two nodes have the same --node-rank"


def _steer_gloo(own_address: str) -> None:
    """gloo would go by the host's name, which often gives an address that the other nodes cannot reach."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own_address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _report_loss(links: dict[int, Link[Any]], settings: Settings, on_loss: Callable[[str], None]) -> None:
    """In a thread, since the main one may be waiting in a collective for the rank that is gone."""
    hangups, ranks = select.poll(), {link.socket.fileno(): rank for rank, link in links.items()}
    for descriptor in ranks:
        hangups.register(descriptor, getattr(select, "POLLRDHUP", select.POLLHUP))
    (descriptor, _), *_ = hangups.poll()
    time.sleep(_RETRY_SECONDS)  # The front knows better why a rank of its own has died.
    on_loss(f"{_name(ranks[descriptor], settings)} is gone")


def _name(rank: int, settings: Settings) -> str:
    return f"Rank {rank} on node {rank * settings.nnodes // settings.tp_size}"
