"""Whatever the ranks on either side, each receiver ends up with its slice of one whole tensor."""

import functools
import itertools

import pytest
import torch

from trunkline.common.rpc.transfer_pb2 import StateLayout
from trunkline.common.settings import Settings
from trunkline.worker.execution.kv_cache import KVCache
from trunkline.worker.execution.kv_transfer.copier import KVCopier
from trunkline.worker.execution.kv_transfer.messages import Pack, PageSlice, Unpack
from trunkline.worker.serving.kv_transfer import plan
from trunkline.worker.serving.kv_transfer.plan import KVLayout, TransferError
from trunkline.worker.state import PagedState, Pool, RecurrentState

PAGES, PAGE_TOKENS, KV_HEADS, HEADS = 6, 4, 2, 12


class Rank:
    def __init__(self, rank, ranks, device, settings, drafts):
        kv_heads, heads = max(KV_HEADS // ranks, 1), HEADS // ranks
        first_kv = rank // max(ranks // KV_HEADS, 1) * kv_heads
        self.first = {"kv": first_kv, "draft": first_kv, "memory": rank * heads, "latent": 0}
        kv = {"shape": (kv_heads, 3), "shard_axis": 0, "shard_total": KV_HEADS}
        paged = [
            PagedState(name="kv", dtype="float8_e4m3fn", value_bytes=1, **kv),
            PagedState(name="latent", shape=(5,), dtype="bfloat16", value_bytes=2, compress_ratio=4),
            *[PagedState(name="draft", dtype="float32", value_bytes=4, is_draft=True, **kv)] * drafts,
        ]
        memory = RecurrentState(name="memory", shape=(3, heads), dtype="float32", value_bytes=4, shard_axis=1)
        self.pools = [Pool("full", tuple(paged), PAGES, PAGE_TOKENS), Pool("recurrent", (memory,), PAGES, PAGE_TOKENS)]
        self.state = KVCache(self.pools, 1, 16, device).state
        self.kv_copier = KVCopier(settings, device)
        self.kv_copier.bind([*paged, memory], self.state, [])

    def slice_of(self, whole, name):
        pages = self.state[name].pages
        return whole[name].narrow(2, self.first[name], pages.shape[2]).to(pages.dtype)

    def parts(self, spans, pages):
        return [
            PageSlice(s.entry, pages[s.first_page :][: s.pages], s.first_share - self.first[s.entry], s.shares)
            for s in spans
        ]


def check_move(senders, receivers, has_drafts, device="cpu", backend="grpc"):
    settings = Settings(disaggregation_mode="decode", disaggregation_transfer_backend=backend)
    kv = (PAGES, PAGE_TOKENS, KV_HEADS, 3)
    shapes = {"kv": kv, "draft": kv, "latent": (PAGES, 1, 5), "memory": (PAGES, 3, HEADS)}
    whole, device = {name: torch.randn(shape) for name, shape in shapes.items()}, torch.device(device)
    sending = [Rank(rank, senders, device, settings, has_drafts) for rank in range(senders)]
    receiving = [Rank(rank, receivers, device, settings, True) for rank in range(receivers)]
    for rank in sending + receiving:
        for name, tensor in rank.state.items():
            tensor.pages.copy_(rank.slice_of(whole, name) if rank in sending else torch.ones(()))
    if device.type == "cuda":
        torch.cuda.synchronize()  # Copiers have streams of their own.
    layout = StateLayout(entries=KVLayout(sending[0].pools, senders).entries.values(), ranks=senders)
    kv_layout, theirs, ours = KVLayout(receiving[0].pools, receivers), [4, 1, 5, 2], [2, 5, 3, 1]
    kv_layout.check_sender(layout)
    pieces = kv_layout.pieces(layout, [range(1, 4), range(1)])
    for piece in pieces:
        buffer = None
        if piece.source is not None:
            source = sending[piece.source]
            buffer = source.kv_copier.pack(Pack(0, source.parts(piece.spans, theirs), 0 if backend == "nixl" else None))
        for target in (receiving[rank] for rank in piece.targets):
            target.kv_copier.unpack(Unpack(0, target.parts(piece.spans, ours), buffer))
    for rank in receiving:
        for name, tensor in rank.state.items():
            moved, expected = slice(1) if name == "memory" else slice(1, 4), torch.ones(tensor.pages.shape)
            expected[ours[moved]] = rank.slice_of(whole, name).float()[theirs[moved]] * (has_drafts or name != "draft")
            assert torch.equal(tensor.pages.cpu().float(), expected), name
    return pieces


@pytest.mark.parametrize(("senders", "receivers"), list(itertools.product([1, 2, 4, 6], repeat=2)))
@pytest.mark.parametrize("has_drafts", [True, False])
def test_any_ranks_to_any(monkeypatch, senders, receivers, has_drafts):
    monkeypatch.setattr(plan, "MESSAGE_BYTES", 160)
    pieces = check_move(senders, receivers, has_drafts)
    assert max(piece.bytes for piece in pieces) <= 160
    latent = (span for piece in pieces for span in piece.spans if span.entry == "latent")
    assert sum(span.pages for span in latent) == 3  # Copies travel once.


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["grpc", "nixl"])
def test_on_a_gpu(monkeypatch, backend):
    if backend == "nixl":
        pytest.importorskip("nixl")
        monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    check_move(1, 2, False, "cuda:0", backend)


def test_a_sender_must_have_every_entry_that_decides_the_output():
    kv_layout = KVLayout(Rank(0, 1, torch.device("cpu"), Settings(), False).pools, 1)
    with pytest.raises(TransferError, match="keeps no kv"):
        kv_layout.check_sender(StateLayout(entries=[*kv_layout.entries.values()][1:], ranks=1))
    sender = StateLayout(entries=kv_layout.entries.values(), ranks=1)
    sender.entries[-1].shape[0] += 1
    with pytest.raises(TransferError, match="memory differs in shape"):
        kv_layout.check_sender(sender)


def test_a_deterministic_worker_takes_only_the_bits_that_it_would_compute():
    pools = Rank(0, 1, torch.device("cpu"), Settings(), False).pools
    sender = functools.partial(StateLayout, entries=KVLayout(pools, 1).entries.values(), ranks=1)
    KVLayout(pools, 1, "TP 1").check_sender(sender(numerics="TP 1"))
    KVLayout(pools, 1).check_sender(sender(numerics="TP 2"))
    for numerics, cause in (("TP 2", "it has TP 2, and this worker TP 1"), ("", "no --enable-deterministic-inference")):
        with pytest.raises(TransferError, match=cause):
            KVLayout(pools, 1, "TP 1").check_sender(sender(numerics=numerics))
