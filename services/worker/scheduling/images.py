"""Which images the tower encodes, and which the encoder cache keeps.

A sequence is admitted once its next few images are encoded, so the samples of one prompt still share its prefill. If it
has more, they are encoded while it runs. The *wanted* images are those of the running sequences and then of the waiting
ones, as many as the cache holds. Any other may be evicted. Steps run in order, so a planned chunk needs no reference.
"""

import bisect
import operator
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from trunkline.common.images import PromptImage
from trunkline.worker.scheduling.kv_cache.pool_managers import pages_for
from trunkline.worker.scheduling.messages import ImageKey, PixelRequest
from trunkline.worker.scheduling.sequence import Sequence, SequenceStatus
from trunkline.worker.scheduling.step_budget import StepBudget
from trunkline.worker.step import (
    IMAGE_PAGE_TOKENS,
    CachedImage,
    Chunk,
    EncoderChunk,
    ImageLimits,
    StepPlan,
    position_change,
)

_MIN_CHUNK = 16  # In tokens of one block.
_MOST_WAITING = 256  # Each costs time in every step. The others stay in the queue, which keeps their order fair.
_END = operator.attrgetter("end")


@dataclass
class _Encoding:
    key: ImageKey
    pages: list[int]
    done: int = 0  # As `EncoderChunk.start`.


class ImageScheduler:
    def __init__(self, limits: ImageLimits, prefilling: list[Sequence], resume: Callable[[Sequence], None]) -> None:
        """`resume` puts a sequence whose images are ready back in the queue."""
        self._limits, self._prefilling, self._resume = limits, prefilling, resume
        self._waiting: dict[int, Sequence] = {}  # From their first wait for images until they are admitted.
        self._encoded: OrderedDict[ImageKey, list[int]] = OrderedDict()  # Their pages, least recently used first.
        self._free_pages = list(range(limits.cache_pages))
        self._encoding: _Encoding | None = None
        self._pixels: dict[ImageKey, bytes] = {}  # Of wanted images, until the tower starts on them.
        self._requested: set[ImageKey] = set()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether it can start at `num_scheduled`."""
        return all(key in self._encoded for key in self._next_images(sequence))

    def wait(self, sequence: Sequence) -> bool:
        """Has its images encoded, and then calls `resume`. False if too many wait already.

        It never refuses while a resumed sequence is queued, since that may be behind this one, and holds cache pages.
        """
        statuses = (each.status for each in self._waiting.values())
        if len(self._waiting) >= _MOST_WAITING and SequenceStatus.WAITING not in statuses:
            return False
        self._waiting[sequence.id] = sequence
        return True

    def runnable_tokens(self, sequence: Sequence) -> int:
        """How many of its next tokens come before the first image that is not encoded."""
        missing = (image.start for image in _remaining(sequence) if _key(sequence, image) not in self._encoded)
        return max(0, next(missing, sys.maxsize) - sequence.num_scheduled)

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        """Adds its images and its positions to a chunk."""
        for image in sequence.request.images:
            if image.end <= chunk.start:
                chunk.position_offset += position_change(image.rows, image.columns)
            elif image.start < chunk.start + len(chunk.token_ids):
                self._encoded.move_to_end(key := _key(sequence, image))
                chunk.images.append(CachedImage(image.start, image.rows, image.columns, self._encoded[key]))

    def plan(self, plan: StepPlan, budget: StepBudget) -> None:
        """Adds the encoder's chunks, which run before those of prompts."""
        wanted, blocks, has_finished = self._wanted(), self._limits.blocks, False
        while encoding := self._encoding or self._start_next(wanted):
            key, start = encoding.key, encoding.done
            flops = self._limits.token_flops + self._limits.pair_flops * key.tokens
            unit = key.tokens if self._limits.whole_blocks else _MIN_CHUNK
            encoding.done += budget.take_tower_tokens(blocks * key.tokens - start, unit, flops)
            image = CachedImage(0, key.rows, key.columns, encoding.pages)
            plan.encoder_chunks.append(EncoderChunk(image, start, encoding.done, self._pixels.pop(key, b"")))
            if encoding.done < blocks * key.tokens:
                break
            self._encoded[key], self._encoding, has_finished = encoding.pages, None, True
            if not budget.has_tower_time:
                break
        for sequence in self._waiting.values() if has_finished else ():
            if sequence.status is SequenceStatus.WAITING_FOR_IMAGES and self.is_ready(sequence):
                self._resume(sequence)

    def take_requests(self) -> list[PixelRequest]:
        """Each must be answered by a call of `take_pixels`."""
        wanted = self._wanted()
        self._pixels = {key: pixels for key, pixels in self._pixels.items() if key in wanted}
        known = self._encoded, self._pixels, self._requested, [self._encoding.key] if self._encoding else []
        missing = {key: sequence for key, sequence in wanted.items() if not any(key in keys for keys in known)}
        self._requested.update(missing)
        return [PixelRequest(key, each.id, each.request.image_source) for key, each in missing.items()]

    def take_pixels(self, key: ImageKey, pixels: bytes) -> None:
        """Without pixels, they are asked for again if another sequence wants them."""
        self._requested.remove(key)
        if pixels:
            self._pixels[key] = pixels

    def clear(self) -> None:
        self._encoded.clear()
        self._encoding, self._free_pages = None, list(range(self._limits.cache_pages))

    def _wanted(self) -> dict[ImageKey, Sequence]:
        """In the order in which to encode them. It gives up an image in the tower that is not among them."""
        next_in_line = SequenceStatus.WAITING_FOR_IMAGES, SequenceStatus.WAITING
        self._waiting = {number: each for number, each in self._waiting.items() if each.status in next_in_line}
        running = sorted(self._prefilling, key=lambda sequence: -sequence.priority)
        waiting = _in_turns(self._waiting.values()) if self._waiting else []
        wanted: dict[ImageKey, Sequence] = {}
        room = self._limits.cache_pages
        for key, sequence in ((key, each) for each in running + waiting for key in self._next_images(each)):
            if key not in wanted:
                if (room := room - _pages(key)) < 0:
                    break
                wanted[key] = sequence
        if self._encoding and self._encoding.key not in wanted:
            self._free_pages += self._encoding.pages
            self._encoding = None
        return wanted

    def _next_images(self, sequence: Sequence) -> Iterator[ImageKey]:
        """At least one. They take up to half of the cache, so that a long prompt leaves room for others."""
        room = self._limits.cache_pages // 2
        for number, image in enumerate(_remaining(sequence)):
            if (room := room - _pages(key := _key(sequence, image))) < 0 and number:
                return
            yield key

    def _start_next(self, wanted: dict[ImageKey, Sequence]) -> _Encoding | None:
        if key := next((key for key in wanted if key in self._pixels), None):
            while len(self._free_pages) < _pages(key):
                self._free_pages += self._encoded.pop(next(old for old in self._encoded if old not in wanted))
            self._encoding = _Encoding(key, [self._free_pages.pop() for _ in range(_pages(key))])
        return self._encoding


def _in_turns(sequences: Iterable[Sequence]) -> list[Sequence]:
    """By priority, and then one of each request in turn, so that a large batch does not hold up a single prompt."""
    counts: Counter[int] = Counter()

    def place(sequence: Sequence) -> tuple[int, int, int]:
        counts[request := sequence.request.request_key or -1 - sequence.id] += 1
        return -sequence.priority, counts[request], sequence.id

    return sorted(sequences, key=place)


def _remaining(sequence: Sequence) -> tuple[PromptImage, ...]:
    images = sequence.request.images
    return images[bisect.bisect_right(images, sequence.num_scheduled, key=_END) :]


def _key(sequence: Sequence, image: PromptImage) -> ImageKey:
    return ImageKey(sequence.request.cache_salt, image.digest, image.rows, image.columns)


def _pages(key: ImageKey) -> int:
    return pages_for(key.tokens, IMAGE_PAGE_TOKENS)
