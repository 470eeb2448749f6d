"""What `trunkline check` asks the worker's code about a model, and what it answers."""

import msgspec

from trunkline.common.models.specs import ModelSpec


class Devices(msgspec.Struct, frozen=True):
    """GPUs of one kind, or the CPU."""

    name: str
    count: int
    memory_bytes: int  # Of each.
    capability: tuple[int, int] | None  # CUDA's compute capability. None for the CPU.


class RankSize(msgspec.Struct, frozen=True, kw_only=True):
    """A layout of one replica, and the memory of each of its ranks. Tokens and sequences are one attention group's.

    In a pipeline, `weight_bytes` are the largest stage's. The bytes that a step reads are the stages' mean.
    """

    tp: int
    ep: int
    attn_dp: int
    pp: int = 1
    attn_cp: int = 1
    dcp: int = 1
    weight_bytes: int
    expert_bytes: int  # Of those, the routed experts.
    dense_bytes: int  # Of those, what every step reads.
    cache_scale: float  # The bytes of a rank's KV cache, as a share of the whole model's in bfloat16.
    state_bytes: int  # One sequence's recurrent state.
    working_bytes: int  # Activations, CUDA graphs and the driver. This one is an estimate.
    chunk_tokens: int
    drafts: int = 0  # The most for each sequence in a step.
    cache_bytes: int = 0
    cache_tokens: int = 0
    max_sequence_length: int = 0
    max_running: int = 0
    shortage: str | None = None  # Why the memory is not enough, if it is not.


class ModelReport(msgspec.Struct, frozen=True, kw_only=True):
    spec: ModelSpec
    dtype: str
    weight_formats: list[str]
    host_table_bytes: int = 0  # Weights that stay in host memory, once for each machine.
    devices: Devices
    problems: list[str]  # Each of these stops `serve` for certain.
    tensors: int | None  # How many were checked. None if their headers could not be read, or were not needed.
    given: RankSize | None  # None if the flags' layout does not divide the model.
    layouts: list[RankSize]  # Those that fit on `layout_gpus` GPUs. More replicas fill any GPUs that are left.
    draft_obstacle: str | None = None  # Why the checkpoint's MTP head does not draft by default in the given layout.
    layout_gpus: int  # More than the GPUs given, if no layout fits on those.
