"""A rank's start: it meets the other ranks, loads the model, allocates the KV cache and enters its loop."""

import contextlib
import gc
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from trunkline.common import logs
from trunkline.common.errors import FinalStartupError, StartupError
from trunkline.common.heap import long_lived
from trunkline.common.processes import die_with_parent
from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.executor import LocalExecutor, RankModel
from trunkline.worker.engine.ipc import Link
from trunkline.worker.engine.loop import serve
from trunkline.worker.engine.messages import CheckingKernel, Command, Event, Failed, Start, TryingDrafts
from trunkline.worker.engine.pipeline import PipelineGroup, follow_in_pipeline
from trunkline.worker.engine.rank_group import RankGroup, follow
from trunkline.worker.engine.rendezvous import TorchStore, join_process_group, rendezvous
from trunkline.worker.execution.kv_transfer.messages import CopyResult, Pack, Unpack
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout, size_cache

# torch's wording on a GPU and on a CPU. The latter is a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory")
_CRASH_DELAY_SECONDS = 1

ModelLoader = Callable[[Start, TorchStore | None, Callable[[Event], None]], RankModel]


def main(load: ModelLoader) -> None:
    socket_fd, frontend_pid = map(int, sys.argv[1:])
    die_with_parent(frontend_pid)
    for number in (signal.SIGINT, signal.SIGTERM):  # They may reach the whole process group. The frontend handles them.
        signal.signal(number, signal.SIG_IGN)
    frontend = Link(socket.socket(fileno=socket_fd))
    with contextlib.suppress(ConnectionError):
        start: Start = frontend.receive(Start)
        is_first = start.rank_info.world_rank == start.rank_info.gpu == 0
        name = "worker" if is_first else f"rank {start.rank_info.world_rank}"
        logs.configure(name, start.settings.log_level, start.settings.log_format)
        try:
            peers, store = rendezvous(start, on_loss=lambda message: frontend.send(Failed(message)))
            with _explaining_out_of_memory():
                model = load(start, store, frontend.send)
                layout = allocate_cache(model, start.settings.context_length)
            # The shard loaders kept for weight updates are millions of objects. A full collection would take seconds.
            gc.collect()
            gc.freeze()
            kv_link = None if start.kv_transfer_fd is None else Link(socket.socket(fileno=start.kv_transfer_fd))
            run_rank(model, layout, frontend, peers, kv_link)
        except StartupError as error:
            frontend.send(Failed(str(error), is_final=isinstance(error, FinalStartupError)))
            while True:  # Until it is killed. If it exited, the other ranks would report that in place of the cause.
                frontend.receive(Command)
        except Exception:
            if start.rank_info.layout.ranks > 1:
                time.sleep(_CRASH_DELAY_SECONDS)  # If another rank's death is the cause, the frontend reports that one.
            raise


def load_model(start: Start, store: TorchStore | None, send: Callable[[Event], None]) -> RankModel:
    # Importing torch takes seconds, so it waits until this process is sure to die with the frontend.
    with long_lived():
        from trunkline.worker.execution.loader import LoadedModel
        from trunkline.worker.inspection.default_drafts import with_default_drafts
        from trunkline.worker.kernels.table import CrashGuard

    if store:
        join_process_group(start, store)
    if (settings := with_default_drafts(start.settings, start.rank_info)).drafts_are_optional:
        send(TryingDrafts())
    guard = CrashGuard(start.crashed, lambda kernel: send(CheckingKernel(kernel)))
    return LoadedModel(settings, guard, start.rank_info)


def allocate_cache(model: RankModel, asked_length: int | None = None) -> CacheLayout:
    with logs.progress("Compiling kernels, warming up and capturing graphs"):
        layout = size_cache(model.states, model.cache_budget(), model.settings, asked_length)
        model.allocate(layout.pools)
    return layout


def run_rank(
    model: RankModel, layout: CacheLayout, frontend: Link, peers: list[Link], kv_link: Link | None
) -> NoReturn:
    is_pipeline, core = model.rank_info.layout.pp > 1, None
    if model.rank_info.world_rank == 0:
        executor = (PipelineGroup if is_pipeline else RankGroup)(model, peers) if peers else LocalExecutor(model)
        core = EngineCore(executor, layout)
    if kv_link:
        copy = model.bind_kv_copier([scheduler.host_pages for scheduler in core.schedulers] if core else [])
        threading.Thread(target=_serve_kv_copies, args=(copy, kv_link), name="kv-transfer", daemon=True).start()
    if core:
        serve(core, frontend)
    (follow_in_pipeline if is_pipeline else follow)(model, peers[0], frontend)


def _serve_kv_copies(copy: Callable[[Pack | Unpack], CopyResult], frontend: Link) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            frontend.send(copy(frontend.receive(Pack | Unpack)))


@contextlib.contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise StartupError(
            "Out of memory while starting. Free some, or lower --mem-fraction-static, --max-running-requests or "
            "--chunked-prefill-size."
        ) from error
