"""Gives each image its run of image tokens in a prompt."""

from array import array
from collections.abc import Sequence

from trunkline.common.images import PromptImage
from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.router.errors import RequestError
from trunkline.router.images.types import LoadedImage, Tokens


def place_images(packed_ids: bytes, images: Sequence[LoadedImage], token_id: int, field: str) -> Tokens:
    """The ids have one image token for each image, or else all of each image's, as a trainer's processor wrote them."""
    ids, token = array("i", packed_ids), pack_ids([token_id])
    found, total = ids.count(token_id), sum(image.length for image in images)
    if found not in (len(images), total):
        raise RequestError(
            f"{field} has {found} image tokens (id {token_id}) for {len(images)} images: it needs one for each image, "
            f"or all {total} that they take"
        )
    result, placed, position = bytearray(), [], 0
    for number, image in enumerate(images):
        start, run = ids.index(token_id, position), token * image.length
        if found == total and not packed_ids.startswith(run, start * ID_BYTES):
            raise RequestError(f"{field} must have {image.length} image tokens in a row for image {number}")
        result += packed_ids[position * ID_BYTES : start * ID_BYTES]
        placed.append(PromptImage(len(result) // ID_BYTES, image.rows, image.columns, image.digest))
        result += run
        position = start + (image.length if found == total else 1)
    result += packed_ids[position * ID_BYTES :]
    return Tokens(bytes(result), tuple(placed), {image.digest: image.base64 for image in images})
