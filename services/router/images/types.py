"""An image as a client sent it, and as the model takes it."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.common.images import PromptImage
from trunkline.common.token_ids import ID_BYTES


@dataclass(eq=False, repr=False)
class ImageFile:
    """It has either content or a URL."""

    field: str  # The request field's name, for errors.
    base64: bytes = b""
    url: str = ""

    def __post_init__(self) -> None:
        self.key = hashlib.sha256(self.base64).digest()


class LoadedImage(NamedTuple):
    """An image that has been decoded once. Its file is kept, so that it can be decoded again."""

    rows: int
    columns: int
    digest: bytes
    base64: bytes

    @property
    def length(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True, repr=False)
class Tokens:
    """Packed ids, and the images among them."""

    ids: bytes = b""
    images: tuple[PromptImage, ...] = ()
    files: dict[bytes, bytes] = field(default_factory=dict)  # In base64, by the images' digests.

    @property
    def length(self) -> int:
        return len(self.ids) // ID_BYTES

    def cut(self, start: int, end: int) -> "Tokens":
        """The tokens from `start` to `end`. An image that either of them would divide is left out."""
        for image in self.images:
            start = image.end if image.start < start < image.end else start
            end = image.start if image.start < end < image.end else end
        images = tuple(each.moved(-start) for each in self.images if start <= each.start < end)
        files = {each.digest: self.files[each.digest] for each in images}
        return Tokens(self.ids[start * ID_BYTES : end * ID_BYTES], images, files)

    def __add__(self, other: "Tokens") -> "Tokens":
        moved = tuple(each.moved(self.length) for each in other.images)
        return Tokens(self.ids + other.ids, self.images + moved, self.files | other.files)
