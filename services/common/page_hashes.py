"""Chained hashes of token pages. Each identifies a cache salt and the whole prefix up to its page's end."""

import hashlib
import struct

from xxhash import xxh3_128_digest

from trunkline.common.token_ids import ID_BYTES


def root_hash(cache_salt: str) -> bytes:
    """The start of the chain. Only this hash is cryptographic, since salts are free text."""
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=16).digest()


def page_hashes(previous: bytes, packed_ids: bytes, page_size: int) -> list[bytes]:
    """The hash of each whole page of little-endian int32 ids that follow the prefix named by `previous`."""
    page_bytes = page_size * ID_BYTES
    pages = struct.iter_unpack(f"{page_bytes}s", packed_ids[: len(packed_ids) // page_bytes * page_bytes])
    return [previous := xxh3_128_digest(previous + page) for (page,) in pages]
