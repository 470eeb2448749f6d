"""Has tokenizers decode images, and remembers the results, so that a history's images are decoded only once."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Coroutine, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from trunkline.common.settings import Settings
from trunkline.common.tasks import gather_or_cancel
from trunkline.router.errors import ContextOverflowError, RequestError
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.images.placement import place_images
from trunkline.router.images.types import ImageFile, LoadedImage, Tokens
from trunkline.router.requests import limits

_KNOWN_FILES = 2**16
_AT_ONCE = 4  # For one request.

Pixels = list[bytes]  # In the pieces in which they came, and in which they go on.
Result = TypeVar("Result")


class _Decoded(NamedTuple):
    rows: int
    columns: int
    digest: bytes


class ImageLibrary:
    def __init__(self, settings: Settings) -> None:
        self._max_images = settings.max_images
        self._known: LRUCache[Hashable, _Decoded] = LRUCache(_KNOWN_FILES)
        self._pixels: LRUCache[bytes, Pixels] = LRUCache(
            settings.image_cache_mib << 20, lambda each: sum(map(len, each))
        )
        self._running: dict[Hashable, asyncio.Task[Any]] = {}

    def check_count(self, images: int) -> None:
        limits.check_total("images in a prompt (--max-images)", images, self._max_images)

    async def place(
        self,
        version: ModelVersion,
        ids: bytes,
        files: Sequence[ImageFile],
        field: str,
        cache_salt: str = "",
        context_length: int = sys.maxsize,
    ) -> Tokens:
        """The prompt with its images. Decoding ends as soon as they alone exceed `context_length`."""
        self.check_count(len(files))
        loaded: dict[int, LoadedImage] = {}
        unread, tokens, size = iter(enumerate(files)), 0, 0

        async def work() -> None:
            nonlocal tokens, size
            for index, file in unread:
                image = loaded[index] = await self._load(file, version, cache_salt)
                limits.check_total("bytes of images", size := size + len(image.base64), limits.IMAGE_BYTES)
                if (tokens := tokens + image.length) > context_length:
                    raise ContextOverflowError.of_prompt(context_length, field, tokens, context_length - 1)

        await gather_or_cancel(work() for _ in files[:_AT_ONCE])
        token_id = version.model().require_images(field).token_id
        return await asyncio.to_thread(place_images, ids, [loaded[index] for index in sorted(loaded)], token_id, field)

    async def pixels(self, image: LoadedImage, version: ModelVersion) -> Pixels:
        if pixels := self._pixels.get(image.digest):
            return pixels
        size = {"rows": image.rows, "columns": image.columns}
        return (await self._once(image.digest, lambda: self._decode(image.base64, version, **size)))[1]

    async def _load(self, file: ImageFile, version: ModelVersion, cache_salt: str) -> LoadedImage:
        with _naming(field := file.field):
            if file.url:
                pieces = await version.tokenizers.fetch_image(file.url)
                file = await asyncio.to_thread(lambda: ImageFile(field, b"".join(pieces)))
            # With the salt in the key, a quick reply does not tell a client that another has sent the same image.
            key = version.id, cache_salt, file.key
            if (decoded := self._known.get(key)) is None:
                decoded, _ = await self._once(key, lambda: self._decode(file.base64, version))
                self._known[key] = decoded
        return LoadedImage(*decoded, file.base64)

    async def _decode(self, base64: bytes, version: ModelVersion, **size: int) -> tuple[_Decoded, Pixels]:
        token_side = version.model().require_images("the image").token_side
        first, pixels = await version.tokenizers.decode_image(base64, token_side=token_side, **size)
        with contextlib.suppress(ValueError):  # It is larger than the whole cache.
            self._pixels[first.digest] = pixels
        return _Decoded(first.rows, first.columns, first.digest), pixels

    async def _once(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Requests that need the same image at the same time share one call, which goes on if some of them leave."""

        def forget(task: asyncio.Task[Result]) -> None:
            del self._running[key]
            if not task.cancelled():
                task.exception()  # Otherwise asyncio logs an error that nobody waited for.

        if key not in self._running:
            self._running[key] = asyncio.create_task(work())
            self._running[key].add_done_callback(forget)
        return await asyncio.shield(self._running[key])


@contextlib.contextmanager
def _naming(field: str) -> Iterator[None]:
    """A tokenizer's refusal is the rest of a sentence that starts with the field."""
    try:
        yield
    except RequestError as error:
        if error.status != 400:
            raise
        raise RequestError(f"{field} {error.message}") from None
