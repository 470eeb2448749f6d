"""Chained hashes of token pages. Each one names the whole prefix that ends with its page, under one salt."""

import hashlib
import struct

from xxhash import xxh3_128_digest

from trunkline.common.token_ids import ID_BYTES


def root_hash(cache_salt: str) -> bytes:
    """What comes before the first page. Salts are free text, so this link alone is cryptographic."""
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=16).digest()


def page_hashes(previous: bytes, packed_ids: bytes, page_size: int) -> list[bytes]:
    """The hash of each whole page of little-endian int32 ids that follow the prefix named by `previous`."""
    page_bytes = page_size * ID_BYTES
    pages = struct.iter_unpack(f"{page_bytes}s", packed_ids[: len(packed_ids) // page_bytes * page_bytes])
    return [previous := xxh3_128_digest(previous + page) for (page,) in pages]
