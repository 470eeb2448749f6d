"""Chained hashes of token pages. Each identifies a cache salt and the whole prefix up to its page's end."""

import hashlib
import struct
from collections.abc import Sequence

from msgspec.structs import astuple
from xxhash import xxh3_128_digest

from trunkline.common.images import PromptImage
from trunkline.common.token_ids import ID_BYTES


def lora_salt(lora_id: str, cache_salt: str = "") -> str:
    """Gives an adapter its own prefixes. A client's salt cannot match, as the router starts it with a digit."""
    return f"lora:{lora_id}:{cache_salt}" if lora_id else cache_salt


def root_hash(cache_salt: str) -> bytes:
    """The start of the chain. The hash is cryptographic, since salts are free text."""
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=16).digest()


def page_hashes(
    previous: bytes, packed_ids: bytes, page_size: int, images: Sequence[PromptImage] = (), start: int = 0
) -> list[bytes]:
    """The hash of each whole page of little-endian int32 ids that follow the prefix named by `previous`.

    That prefix has `start` tokens, and `images` are those of the whole prompt.
    """
    page_bytes = page_size * ID_BYTES
    pages = struct.iter_unpack(f"{page_bytes}s", packed_ids[: len(packed_ids) // page_bytes * page_bytes])
    if not images:
        return [previous := xxh3_128_digest(previous + page) for (page,) in pages]
    # The page with an image's first token covers its whole digest, and the chain carries that to the later pages.
    starting: dict[int, bytes] = {}
    for image in images:
        index = (image.start - start) // page_size
        starting[index] = starting.get(index, b"") + struct.pack("<3I32s", *astuple(image))
    return [
        previous := hashlib.blake2b(previous + page + starting[index], digest_size=16, person=b"images").digest()
        if index in starting
        else xxh3_128_digest(previous + page)
        for index, (page,) in enumerate(pages)
    ]
