"""The tokenizer's calls for images. They have threads of their own, so no text waits behind an image."""

import asyncio
import contextlib
import hashlib
import math
import os
import struct
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import pybase64

from trunkline.common.errors import StartupError
from trunkline.common.heap import release_freed_memory
from trunkline.common.images import in_pieces
from trunkline.common.model_files import locate, read_json_if_present
from trunkline.common.models.families import FAMILIES
from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.settings import Settings
from trunkline.common.tokenizer_files import locate_tokenizer
from trunkline.tokenizer.images.decoding import FileDecoder, from_base64, to_rgb
from trunkline.tokenizer.images.fetching import Fetcher
from trunkline.tokenizer.images.resizing import Resizer, resize

_LARGE_PIXELS = 2**24  # Larger images are decoded one at a time, which bounds the memory.
_THREADS = min(4, os.cpu_count() or 1)


class ImageService:
    def __init__(self, directory: Path, settings: Settings) -> None:
        max_bytes = settings.max_image_mib << 20
        self._resizer = Resizer(directory, settings)
        self._decoder = FileDecoder(max_bytes, settings.max_image_pixels)
        self._fetcher = Fetcher(settings.image_url_hosts, max_bytes)
        # Headers have a pool too, so that an image over the limits is refused at once.
        self._header_pool, self._usual_pool, self._large_pool = map(ThreadPoolExecutor, (2, _THREADS, 1))

    @classmethod
    def for_model(cls, settings: Settings) -> Self | None:
        directory = locate_tokenizer(settings)
        if not (directory / "config.json").is_file():
            with contextlib.suppress(StartupError):  # With --tokenizer-path, this machine need not have the model.
                directory = locate(settings.model_path, settings.revision, weights=False)
        config = read_json_if_present(directory / "config.json")
        family = FAMILIES.get(str(config.get("model_type")))
        return cls(directory, settings) if family and family.read_vision else None

    async def fetch(self, request: pb.FetchImageRequest) -> AsyncIterator[pb.FetchedImage]:
        for piece in in_pieces(await asyncio.to_thread(pybase64.b64encode, await self._fetcher.fetch(request.url))):
            yield pb.FetchedImage(base64=piece)

    async def decode(self, requests: AsyncIterator[pb.DecodeImageRequest]) -> AsyncIterator[pb.DecodedImage]:
        pieces = []
        async for request in requests:
            pieces.append(request.base64)
        if not pieces:  # The caller has gone.
            return
        file, is_large = await asyncio.wrap_future(self._header_pool.submit(self._check, pieces, request.token_side))
        pieces.clear()
        pool = self._large_pool if is_large else self._usual_pool
        try:
            first, pixels = await asyncio.wrap_future(pool.submit(self._pixels, file, request))
        finally:
            if is_large:
                pool.submit(release_freed_memory)
        yield first
        for piece in in_pieces(pixels):
            yield pb.DecodedImage(pixels=piece)

    def _check(self, pieces: list[bytes], token_side: int) -> tuple[bytes, bool]:
        """The file, and whether it is large. It waits for a thread unopened, since an open animation holds a frame."""
        image = self._decoder.open(file := from_base64(b"".join(pieces)))
        return file, max(map(math.prod, (image.size, self._resizer.size(image, token_side)))) > _LARGE_PIXELS

    def _pixels(self, file: bytes, request: pb.DecodeImageRequest) -> tuple[pb.DecodedImage, bytes]:
        opened, side = self._decoder.open(file), request.token_side
        try:
            if (image := to_rgb(opened)) is not opened:
                opened.close()  # Frees its pixels before the resized ones are made.
            size = (request.columns * side, request.rows * side) if request.rows else self._resizer.size(image, side)
            pixels = resize(image, size).tobytes()
        finally:
            opened.close()
        digest = hashlib.sha256(struct.pack("<2I", *size))
        digest.update(pixels)
        return pb.DecodedImage(rows=size[1] // side, columns=size[0] // side, digest=digest.digest()), pixels
