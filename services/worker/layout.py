"""How a worker's ranks divide the model and the requests."""

from dataclasses import dataclass

from trunkline.common.settings import Settings


@dataclass(frozen=True)
class ParallelLayout:
    """One replica: `pp` pipeline stages of `tp` ranks each.

    A stage's ranks form `attn_dp` attention groups and `ep` expert groups, each of consecutive ranks. In an attention
    group, `attn_cp` sets of `attn_tp` consecutive ranks each take a shard of the tokens.
    """

    tp: int = 1
    ep: int = 1
    attn_dp: int = 1
    all_to_all: bool = False  # Tokens travel only to the ranks that hold their experts.
    pp: int = 1
    attn_cp: int = 1
    dcp: int = 1  # This many consecutive ranks of an attention group divide the KV cache entries that heads share.

    @classmethod
    def of(cls, settings: Settings) -> "ParallelLayout":
        """`settings` have passed `resolve_parallel`."""
        return cls(
            tp=settings.tp_size,
            ep=settings.ep_size,
            attn_dp=settings.attn_dp_size,
            all_to_all=settings.moe_a2a_backend != "none",
            pp=settings.pp_size,
            attn_cp=settings.attn_cp_size,
            dcp=settings.dcp_size,
        )

    @property
    def ranks(self) -> int:
        return self.pp * self.tp

    @property
    def group_ranks(self) -> int:
        """Those of an attention group."""
        return self.tp // self.attn_dp

    @property
    def attn_tp(self) -> int:
        return self.group_ranks // self.attn_cp

    @property
    def expert_tp(self) -> int:
        return self.tp // self.ep


@dataclass(frozen=True)
class RankInfo:
    """Which rank a process is, and on which GPU."""

    layout: ParallelLayout = ParallelLayout()
    rank: int = 0  # In its pipeline stage.
    gpu: int = 0  # Counted from --base-gpu-id, on its node.
    stage: int = 0

    @classmethod
    def at(cls, layout: ParallelLayout, world_rank: int, gpu: int = 0) -> "RankInfo":
        return cls(layout, world_rank % layout.tp, gpu, world_rank // layout.tp)

    @property
    def world_rank(self) -> int:
        """In its replica, and in torch.distributed's default group."""
        return self.stage * self.layout.tp + self.rank

    @property
    def attention_group(self) -> int:
        return self.rank // self.layout.group_ranks

    @property
    def leads_group(self) -> bool:
        return self.rank % self.layout.group_ranks == 0
