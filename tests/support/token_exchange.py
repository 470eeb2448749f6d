"""The all-to-all kernels with all ranks in one process, and experts that only multiply by a factor."""

from typing import NamedTuple

import torch

from trunkline.worker.kernels.check import tolerance, worst_row_error
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.quantization.fp8 import E4M3

LOCAL, TOP_K, UNWRITTEN = 3, 3, 0x7F  # That byte is NaN in FP8, and in no value or scale that the tests send.


class Tokens(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def rows(self, index):
        return Tokens(*(each[index] for each in self))


class Ranks:
    def __init__(self, count, capacity, dim, block, dtype, device, timeout_seconds=20):
        from trunkline.worker.kernels.fast.all_to_all import SIGNAL_WORDS, MailboxShape, TokenExchange

        self.dim, self.dtype, self.device = dim, dtype, torch.device(device)
        shape = MailboxShape(count * capacity, dim, dtype, TOP_K, block)
        self.memory = [torch.zeros(shape.bytes, dtype=torch.uint8, device=device) for _ in range(count)]
        self.signals = [torch.zeros(SIGNAL_WORDS, dtype=torch.int64, device=device) for _ in range(count)]
        self.all = [TokenExchange(shape, rank, self.memory, self.signals, timeout_seconds) for rank in range(count)]
        # Here all ranks share one GPU. If programs waited on every SM, the kernel that they wait for might get none.
        for rank in self.all:
            rank.max_programs = 4 if count <= 4 else 1
        experts = torch.arange(count * LOCAL + 1, device=device)  # The last stands for no expert.
        self._factors = [(1.0 + experts % 5) * (experts // LOCAL == rank) for rank in range(count)]

    def tokens(self, count, seed):
        random = RandomInputs(self.device, seed)
        ids = random.normal(count, len(self.all) * LOCAL).topk(TOP_K).indices.short()
        ids[2::5, 1], ids[3::7] = -1, -1
        return Tokens(random.normal(count, self.dim, dtype=self.dtype), ids, random.normal(count, TOP_K).softmax(-1))

    def experts(self, rank, x, ids, weights, out):
        torch.mul(x, (weights * self._factors[rank][ids.long()]).sum(1, keepdim=True), out=out)

    def assert_combined(self, tokens, got, block):
        wanted = tokens.x * (tokens.weights * sum(self._factors)[tokens.ids.long()]).sum(1, keepdim=True)
        assert not len(got) or worst_row_error(got, wanted) <= tolerance(E4M3 if block else self.dtype)


def assert_only_routed_rows_move(ranks, capacity, block, on_each):
    """One round. `on_each` calls a function with each rank's number, and returns once their kernels have ended."""
    count, dim = len(ranks.all), ranks.dim
    sent = [ranks.tokens(max(capacity - 2 * rank, 0), seed=rank) for rank in range(count)]
    for rank in ranks.all:
        for part in (rank.mailbox.tokens, rank.mailbox.scales, rank.mailbox.weights):
            part.view(torch.uint8).fill_(UNWRITTEN)
    on_each(lambda rank: ranks.all[rank].send(*sent[rank], capacity, LOCAL, block))

    def written_bytes(part, value_bytes):
        return (part.view(torch.uint8).view(-1, value_bytes) != UNWRITTEN).any(1).sum().item() * value_bytes

    value_bytes, routed = 1 if block else ranks.dtype.itemsize, []
    for number, rank in enumerate(ranks.all):
        rows = sum((each.ids.div(LOCAL, rounding_mode="floor") == number).any(1).sum().item() for each in sent)
        assert written_bytes(rank.mailbox.tokens, value_bytes) == rows * dim * value_bytes
        assert written_bytes(rank.mailbox.scales, 4) == (rows * dim // block * 4 if block else 0)
        assert written_bytes(rank.mailbox.weights, 4) == rows * TOP_K * 4
        assert rank.mailbox.ids[: count * capacity * TOP_K].view(-1, TOP_K).any(1).sum() == rows
        routed.append(rows)
    assert 0 < sum(routed) < count * sum(len(each.x) for each in sent)

    def compute(rank):
        x, ids, weights, results = ranks.all[rank].receive(capacity, TOP_K, block)
        ranks.experts(rank, x, ids, weights, results)
        results.masked_fill_((ids < 0).all(1, keepdim=True), torch.nan)  # A peer that read these would sum NaNs.

    on_each(compute)
    assert not any(rank.mailbox.ids.any() for rank in ranks.all)
    outs = [torch.full_like(each.x, torch.nan) for each in sent]
    on_each(lambda rank: ranks.all[rank].combine(sent[rank].ids, capacity, LOCAL, outs[rank]))
    for tokens, out in zip(sent, outs, strict=True):
        ranks.assert_combined(tokens, out, block)
