"""Disaggregation without gRPC: real schedulers pin the pages, and the real plan and copiers move them."""

import asyncio
from types import SimpleNamespace
from typing import NamedTuple

import torch

from tests.support.engines import Engine
from tests.support.speculation import FLAGS
from trunkline.common.rpc.transfer_pb2 import StateLayout
from trunkline.common.settings import Settings
from trunkline.common.token_ids import pack_ids
from trunkline.worker.execution.kv_transfer.copier import KVCopier
from trunkline.worker.scheduling.kv_connector import KVConnector
from trunkline.worker.scheduling.messages import PinnedPages, SequenceRequest
from trunkline.worker.serving.kv_transfer.pins import Pin
from trunkline.worker.serving.kv_transfer.plan import KVLayout


class Pinned(NamedTuple):
    """One rank's side of a transfer."""

    pages: PinnedPages
    pools: list
    arrays: dict  # Not tensors, which other processes could read only while this one lives.
    host_pages: dict

    async def copy_kv(self, job):
        copier, entries = KVCopier(Settings(), torch.device("cpu")), [e for pool in self.pools for e in pool.entries]
        state = {name: SimpleNamespace(pages=torch.from_numpy(pages)) for name, pages in self.arrays.items()}
        copier.bind(entries, state, [self.host_pages])
        return copier.run(job)


class _Side(Engine, KVConnector):
    """As a decode worker, it loads the first `end` tokens of a prompt."""

    tier = "prefill"

    def pinned(self, pages):
        arrays = {name: tensor.pages.numpy() for name, tensor in self._executor.cache.state.items()}
        return Pinned(pages, self.layout.pools, arrays, self.scheduler.host_pages)

    def prefill(self, prompt):
        prefix = prompt[: self.layout.page_sizes.align(len(prompt) - 1)]
        sizes = {"prompt_length": len(prefix), "max_new_tokens": 0}
        self.scheduler.submit(SequenceRequest(id=0, packed_ids=pack_ids(prefix), pins_kv=True, **sizes))
        while plan := self.scheduler.plan():
            self._executor.forward([plan])
            self.scheduler.retire(self._executor.sample().result())
        return self.pinned(self.scheduler.take_output().updates[0].pinned)

    def decode(self, prompt, count, senders):
        self._senders = senders
        self.scheduler.add_tier(self)
        answers = self._submit([prompt], count, False, (), ())
        assert self.scheduler.plan() is None  # It starts the load.
        self.scheduler.end_kv_load(0, self.scheduler.weights_id, self._senders[0].pages.start)
        return self._run(answers)

    def match(self, sequence, cache):
        return self._senders[0].pages.start

    def prepare(self, load):
        return True

    def start(self, load, pages):
        asyncio.run(_transfer(self._senders, self.pinned(pages)))


async def _transfer(senders, receiver):
    theirs, ours = KVLayout(senders[0].pools, len(senders)), KVLayout(receiver.pools, 1)
    ours.check_sender(layout := StateLayout(entries=theirs.entries.values(), ranks=theirs.ranks))
    source, target = Pin(senders[0].pages, 0, [senders], theirs), Pin(receiver.pages, 0, [[receiver]], ours)
    for piece in ours.pieces(layout, target.empty_pages()):
        await target.unpack(piece.targets, piece.spans, await source.pack(piece.source, piece.spans, None))


def prefilled(seat, models, prompt):
    """For each folder and its flags, this rank's cache once it has pinned the prompt's whole pages."""
    return [_Side(folder, seat, **FLAGS | flags).prefill(prompt) for folder, flags in models]


def decoded(folder, flags, prompt, senders):
    """The answer of one rank that loads what all `senders` have `prefilled`."""
    [answer] = _Side(folder, **FLAGS | flags).decode(prompt, 5, senders)
    return answer
