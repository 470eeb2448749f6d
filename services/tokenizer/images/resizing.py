"""Resizes images as Qwen's processor in transformers does, and leaves normalising to the worker."""

from pathlib import Path

from PIL import Image

from trunkline.common.models.image_processor import read_processor, resized_areas
from trunkline.common.settings import Settings
from trunkline.tokenizer.errors import UnusableInputError


class Resizer:
    def __init__(self, directory: Path, settings: Settings) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize  # It takes a second.

        self._smart_resize = smart_resize
        flags = settings.image_min_area, settings.image_max_area
        self._least, self._most = resized_areas(read_processor(directory), *flags)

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
