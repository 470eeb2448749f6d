"""The settings of a checkpoint's image processor. The tokenizer resizes by them, and the worker normalises."""

from pathlib import Path

from trunkline.common.errors import StartupError
from trunkline.common.model_files import read_json_if_present
from trunkline.common.models.config import Config

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_USUAL_AREAS = 2**16, 2**24  # As Qwen3-VL and Qwen3.5 are published.


def read_processor(folder: Path) -> Config:
    """transformers 5 nests them in the first file, and looks there first."""
    nested, own = (folder / name for name in PROCESSOR_FILES)
    values = Config(read_json_if_present(nested)).get(dict, "image_processor", default={})
    return Config(values or read_json_if_present(own))


def resized_areas(processor: Config, least: int | None, most: int | None) -> tuple[int, int]:
    """The pixels of the smallest and the largest resized image. `least` and `most` are the flags, which come first."""
    size = processor.get(dict, "size", default={})
    own_least = processor.values.get("min_pixels") or size.get("shortest_edge") or _USUAL_AREAS[0]
    own_most = processor.values.get("max_pixels") or size.get("longest_edge") or _USUAL_AREAS[1]
    if not all(type(area) is int and area > 0 for area in (own_least, own_most)):
        raise StartupError("the image processor's sizes should be positive integers")
    most = most or max(own_most, least or 0)
    return min(least or own_least, most), most
