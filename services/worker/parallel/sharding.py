"""Which heads, channels and experts a rank holds."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.layout import ParallelLayout, RankInfo

_MAX_RANKS = 64
_KERNEL_CHANNELS = 32  # The GPU's GEMMs take every weight format in multiples of this.
_UNQUANTIZED_CHANNELS = 16


class Sharding:
    """Records every size that it divides, so that `verify` can name the layouts that would work."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._layout, self._rank = rank_info.layout, rank_info.rank
        self._rules: dict[str, Callable[[ParallelLayout], bool]] = {}
        self._expert_dims: dict[int, tuple[bool, bool]] = {}  # With the options of `expert_dim`.

    def tp_shard(self, count: int, what: str, *, multiple: int = 1) -> Shard:
        """Shards over the attention group (TP), in multiples of `multiple`."""
        self._rules[f"{count} {what}" + _in_groups(multiple)] = lambda layout: count % (layout.attn_tp * multiple) == 0
        return _even(count, self._rank, self._layout.attn_tp, multiple)

    def mlp_dim(self, dim: int, *, is_quantized: bool) -> Shard:
        return _for_kernels(self.tp_shard(dim, "feed-forward channels"), is_quantized)

    def kv_heads(self, count: int) -> Shard:
        """With more ranks than KV heads, the heads are replicated."""
        self._rules[f"{count} key-value heads"] = lambda layout: not (count % layout.attn_tp and layout.attn_tp % count)
        copies = max(self._layout.attn_tp // count, 1)
        return _even(count, self._rank // copies, self._layout.attn_tp // copies)

    @property
    def token_shards(self) -> int:
        return self._layout.attn_cp

    @property
    def entry_shard(self) -> tuple[int, int]:
        """Of the KV cache entries that all heads share: this rank's shard, and the number of shards."""
        return self._rank % self._layout.dcp, self._layout.dcp

    def vocabulary(self, count: int) -> tuple[Shard, int]:
        """Any size works, since the last ranks may hold fewer rows. Also returns the most that a rank holds."""
        ranks = self._layout.attn_tp
        most = count if ranks == 1 else -(-count // (8 * ranks)) * 8
        start = min(self._rank % ranks * most, count)
        return Shard(count, start, min(most, count - start)), most

    def experts(self, count: int) -> Shard:
        self._rules[f"{count} experts"] = lambda layout: count % layout.ep == 0
        return _even(count, self._rank // self._layout.expert_tp, self._layout.ep)

    def expert_dim(self, dim: int, *, is_quantized: bool, multiple: int = 1, is_even: bool = False) -> Shard:
        what = f"{dim} channels of an expert" + _in_groups(multiple)
        self._rules[what] = lambda layout: dim % (layout.expert_tp * multiple) == 0
        shard = _even(dim, self._rank, self._layout.expert_tp, multiple)
        self._expert_dims[dim] = is_quantized, is_even
        return shard if is_even else _for_kernels(shard, is_quantized)

    def expert_share(self, layout: ParallelLayout) -> Fraction:
        """Of the widest routed experts: what the first rank, which has the most, would hold in that layout."""
        dim, (is_quantized, is_even) = max(self._expert_dims.items(), default=(layout.expert_tp, (False, True)))
        shard = Sharding(RankInfo(layout)).expert_dim(dim, is_quantized=is_quantized, is_even=is_even)
        return Fraction(shard.size, dim * layout.ep)

    def require_whole_experts(self) -> None:
        self._rules["experts, which each have a norm on their output,"] = lambda layout: layout.expert_tp == 1

    def allows(self, layout: ParallelLayout) -> bool:
        """Whether a layout divides every size that has been recorded."""
        if layout.tp % layout.ep or layout.tp % (layout.attn_dp * layout.attn_cp):
            return False
        if layout.attn_tp % layout.dcp and layout.dcp != layout.group_ranks:
            return False
        return all(is_met(layout) for is_met in self._rules.values())

    def verify(self) -> None:
        layout = self._layout
        unmet = [what for what, is_met in self._rules.items() if not is_met(layout)]
        if not unmet:
            return
        advice = [
            f"{flag} {', '.join(sizes)}"
            for flag, field in (("--tp-size", "tp"), ("--ep-size", "ep"), ("--attn-dp-size", "attn_dp"))
            if (sizes := [str(size) for size in range(1, _MAX_RANKS + 1) if self._fits(field, size)])
        ]
        raise StartupError(
            f"The model's {unmet[0]} cannot be divided with --tp-size {layout.tp}, --ep-size {layout.ep} and "
            f"--attn-dp-size {layout.attn_dp}. " + (f"These would work: {'; or '.join(advice)}" if advice else "")
        )

    def _fits(self, field: str, size: int) -> bool:
        layout = dataclasses.replace(self._layout, **{field: size})  # type: ignore[arg-type]
        return self.allows(dataclasses.replace(layout, ep=layout.tp) if layout.all_to_all else layout)


def _in_groups(multiple: int) -> str:
    return f", which share scales in groups of {multiple}," if multiple > 1 else ""


def _for_kernels(even: Shard, is_quantized: bool) -> Shard:
    """If an even shard would leave a GEMM without a kernel, the first ranks take more channels and the last fewer."""
    ranks, rank = even.total // even.size, even.start // even.size
    units, more = divmod(even.total // _KERNEL_CHANNELS, ranks)
    has_kernel = even.size % (_KERNEL_CHANNELS if is_quantized else _UNQUANTIZED_CHANNELS) == 0
    if has_kernel or even.total % _KERNEL_CHANNELS or not units:
        return even
    return Shard(units * ranks + more, rank * units + min(rank, more), units + (rank < more)).times(_KERNEL_CHANNELS)


def _even(count: int, rank: int, ranks: int, multiple: int = 1) -> Shard:
    if count % (ranks * multiple):
        return Shard.whole(count)  # A placeholder, so that the build reaches `verify`, which reports the error.
    return Shard(count, rank % ranks * (count // ranks), count // ranks)
