"""The vision tower of a model that takes images, and where its outputs go in the language model."""

import math

import msgspec

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.specs import GELU


class VisionSpec(msgspec.Struct, frozen=True):
    image_token_id: int  # An image is a run of these, one for each `merge` x `merge` patches.
    patch: int  # The side of a patch, in pixels.
    merge: int
    frames: int  # A patch holds this many frames. A still image fills them with copies.
    depth: int
    dim: int
    heads: int
    mlp_dim: int
    out_dim: int
    position_side: int  # The learned position embeddings are a square grid with this side.
    rope_theta: float
    deepstack: tuple[int, ...]  # The output of the i-th of these blocks is added after language layer i.
    mrope_section: tuple[int, ...]  # How many of the language model's frequencies follow time, rows and columns.

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return self.patch * self.merge


class ServedVision(msgspec.Struct, frozen=True):
    """A tower that a worker serves, with what its processor and the flags say."""

    spec: VisionSpec
    pixel_scale: tuple[float, ...]  # By channel: a uint8 value is multiplied by this, and the shift is added.
    pixel_shift: tuple[float, ...]
    max_tokens: int  # Of one image.
    cache_tokens: int


def qwen3_vl(config: Config) -> VisionSpec:
    tower = _tower(config, [24, 20, 20])
    blocks = Config(config.get(dict, "vision_config")).get(list, "deepstack_visual_indexes", default=[8, 16, 24])
    if not all(type(block) is int and 0 <= block < tower.depth for block in blocks) or blocks != sorted({*blocks}):
        raise StartupError(f"deepstack_visual_indexes in the model's config should be rising blocks, not {blocks}")
    if len(blocks) > config.size("num_hidden_layers"):
        raise StartupError("The model's config has more deepstack_visual_indexes than language layers")
    return msgspec.structs.replace(tower, deepstack=tuple(blocks))


def qwen3_5(config: Config) -> VisionSpec:
    return _tower(config, [11, 11, 10])


def _tower(config: Config, usual_section: list[int]) -> VisionSpec:
    tower = Config(config.get(dict, "vision_config"))
    tower.expect("hidden_act", GELU)
    tower.expect("in_channels", 3)
    tower.expect("out_hidden_size", config.size("hidden_size"))
    config.rope.expect("mrope_interleaved", True)
    section = config.rope.get(list, "mrope_section", default=usual_section)
    if len(section) != 3 or not all(type(count) is int and count >= 0 for count in section):
        raise StartupError(f"mrope_section in the model's config should be three counts, not {section}")
    dim, heads = tower.size("hidden_size"), tower.size("num_heads")
    if dim % (4 * heads):
        raise StartupError(f"The vision tower's {heads} heads cannot rotate its {dim} channels by row and column")
    return VisionSpec(
        image_token_id=config.size("image_token_id", least=0, most=config.size("vocab_size") - 1),
        patch=tower.size("patch_size"),
        merge=tower.size("spatial_merge_size"),
        frames=tower.size("temporal_patch_size"),
        depth=tower.size("depth", most=10_000),
        dim=dim,
        heads=heads,
        mlp_dim=tower.size("intermediate_size"),
        out_dim=config.size("hidden_size"),
        position_side=math.isqrt(tower.size("num_position_embeddings")),
        rope_theta=tower.rope.positive("rope_theta", default=1e4, above=1),
        deepstack=(),
        mrope_section=tuple(section),
    )
