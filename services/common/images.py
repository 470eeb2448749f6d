"""An image's place in a prompt, and the pieces in which its bytes travel."""

from collections.abc import Iterable, Iterator

import msgspec

from trunkline.common.rpc import images_pb2

_PIECE_BYTES = 2**20


class PromptImage(msgspec.Struct, frozen=True, array_like=True):
    """As `Image` in images.proto."""

    start: int
    rows: int
    columns: int
    digest: bytes

    @property
    def length(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.length

    def moved(self, offset: int) -> "PromptImage":
        return msgspec.structs.replace(self, start=self.start + offset)


def in_pieces(content: bytes) -> Iterator[bytes]:
    """At least one."""
    return (content[start : start + _PIECE_BYTES] for start in range(0, len(content) or 1, _PIECE_BYTES))


def read_images(messages: Iterable[images_pb2.Image]) -> tuple[PromptImage, ...]:
    return tuple(PromptImage(each.start, each.rows, each.columns, each.digest) for each in messages)


def image_messages(images: Iterable[PromptImage]) -> list[images_pb2.Image]:
    return [images_pb2.Image(**msgspec.structs.asdict(image)) for image in images]
