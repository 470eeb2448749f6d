"""How a worker's ranks divide the model and the requests."""

from dataclasses import dataclass

from trunkline.common.settings import Settings


@dataclass(frozen=True)
class ParallelLayout:
    """One replica. Its ranks form `attn_dp` attention groups and `ep` expert groups, each of consecutive ranks."""

    tp: int = 1
    ep: int = 1
    attn_dp: int = 1
    all_to_all: bool = False  # Tokens travel only to the ranks that hold their experts.

    @classmethod
    def of(cls, settings: Settings) -> "ParallelLayout":
        """`settings` have passed `resolve_parallel`."""
        return cls(settings.tp_size, settings.ep_size, settings.attn_dp_size, settings.moe_a2a_backend == "all_to_all")

    @property
    def attn_tp(self) -> int:
        return self.tp // self.attn_dp

    @property
    def expert_tp(self) -> int:
        return self.tp // self.ep


@dataclass(frozen=True)
class RankInfo:
    """Which rank a process is, and on which GPU."""

    layout: ParallelLayout = ParallelLayout()
    rank: int = 0  # In its replica, and in torch.distributed's default group.
    gpu: int = 0  # Counted from --base-gpu-id, on its node.

    @property
    def attention_group(self) -> int:
        return self.rank // self.layout.attn_tp
