"""Whether a checkpoint's vision tower is served, and with which limits."""

import logging
from collections.abc import Mapping
from pathlib import Path

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.families import read_vision
from trunkline.common.models.image_processor import read_processor, resized_areas
from trunkline.common.models.rope import max_context
from trunkline.common.models.vision import ServedVision, VisionSpec
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.models.vision.tower import PREFIX, tensor_shapes
from trunkline.worker.step import IMAGE_PAGE_TOKENS

log = logging.getLogger(__name__)

_MOST_ASPECT_RATIO = 200
_UNQUANTIZED = ("BF16", "F16", "F32")


def served_vision(
    settings: Settings, config: Config, folder: Path, stored: Mapping[str, StoredTensor] | None
) -> ServedVision | None:
    """`stored` is None for dummy weights. A checkpoint whose tower cannot be served still serves text."""
    if settings.language_model_only or not (stored is None or f"{PREFIX}patch_embed.proj.weight" in stored):
        return None
    try:
        if not (spec := read_vision(config)):
            return None
        if stored:
            _check_tensors(spec, stored)
        context = settings.context_length or max_context(config)
        return _with_processor(spec, read_processor(folder), context, settings)
    except StartupError as error:
        log.warning("Serving text only, and refusing images. %s", error)
        return None


def _check_tensors(spec: VisionSpec, stored: Mapping[str, StoredTensor]) -> None:
    for name, shape in tensor_shapes(spec).items():
        if (tensor := stored.get(PREFIX + name)) is None:
            raise StartupError(f"The checkpoint lacks the tensor {PREFIX}{name}")
        if tensor.dtype not in _UNQUANTIZED:
            raise StartupError(f"The vision tower must be unquantised, but {PREFIX}{name} is stored as {tensor.dtype}")
        if tensor.shape != shape:
            raise StartupError(f"{PREFIX}{name} has the shape {tensor.shape}, but the config implies {shape}")


def _with_processor(spec: VisionSpec, processor: Config, context: int, settings: Settings) -> ServedVision:
    unit = processor.positive("rescale_factor", default=1 / 255) if processor.values.get("do_rescale", True) else 1
    mean, std = [0.0] * 3, [1.0] * 3
    if processor.values.get("do_normalize", True):
        mean, std = _by_channel(processor, "image_mean"), _by_channel(processor, "image_std")
    if not all(std):
        raise StartupError("image_std in the processor's config has a zero")
    areas = resized_areas(processor, settings.image_min_area, settings.image_max_area)
    least, most = (area / spec.token_side**2 for area in areas)
    # Enlarging rounds both sides up, and the sides add up to at most 15 times the root of the area.
    max_tokens = min(int(max(most, least + 15 * least**0.5 + 1, _MOST_ASPECT_RATIO)), context)
    pages = -(-max(settings.image_cache_tokens, max_tokens) // IMAGE_PAGE_TOKENS)
    return ServedVision(
        spec,
        pixel_scale=tuple(unit / each for each in std),
        pixel_shift=tuple(-each / deviation for each, deviation in zip(mean, std, strict=True)),
        max_tokens=max_tokens,
        cache_tokens=pages * IMAGE_PAGE_TOKENS,
    )


def _by_channel(processor: Config, key: str) -> list[float]:
    stated = processor.values.get(key, 0.5)
    values = stated if isinstance(stated, list) else [stated] * 3
    if len(values) != 3 or not all(type(value) in (int, float) for value in values):
        raise StartupError(f"{key} in the processor's config should be three numbers, not {stated!r}")
    return values
