"""Resizes images as Qwen's processor in transformers does, and leaves normalising to the worker."""

from pathlib import Path

from PIL import Image

from trunkline.common.errors import StartupError
from trunkline.common.model_files import read_json_object
from trunkline.common.settings import Settings
from trunkline.tokenizer.errors import UnusableInputError

_USUAL_AREAS = 2**16, 2**24  # As Qwen3-VL and Qwen3.5 are published.


class Resizer:
    def __init__(self, directory: Path, settings: Settings) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize  # It takes a second.

        self._smart_resize = smart_resize
        least, most = _published_areas(directory)
        self._most = settings.image_max_area or max(most, settings.image_min_area or 0)
        self._least = min(settings.image_min_area or least, self._most)

    def size(self, image: Image.Image, token_side: int) -> tuple[int, int]:
        """The width and the height that the model gets."""
        try:
            height, width = self._smart_resize(image.height, image.width, token_side, self._least, self._most)
        except ValueError:
            shape = f"{image.width} x {image.height}"
            raise UnusableInputError(f"has {shape} pixels, and one side may be at most 200 times the other") from None
        return width, height


def resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC)


def _published_areas(directory: Path) -> tuple[int, int]:
    whole, own = (directory / f"{name}_config.json" for name in ("processor", "preprocessor"))
    config = read_json_object(whole).get("image_processor") if whole.is_file() else None
    config = config or (read_json_object(own) if own.is_file() else {})
    size = config.get("size") or {}
    least = config.get("min_pixels") or size.get("shortest_edge") or _USUAL_AREAS[0]
    most = config.get("max_pixels") or size.get("longest_edge") or _USUAL_AREAS[1]
    if not all(type(area) is int and area > 0 for area in (least, most)):
        raise StartupError(f"the image processor's sizes in {directory} should be positive integers")
    return least, most
