"""Carries out a step's work on images: the encoder's chunks, and the positions and features of prompt tokens."""

import numpy as np
import torch

from trunkline.common.models.vision import ServedVision
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.layers.builder import Limits
from trunkline.worker.layers.images import ImageTokens, SlotRows
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.step import (
    IMAGE_PAGE_TOKENS,
    CachedImage,
    Chunk,
    EncoderChunk,
    ImageLimits,
    StepPlan,
    position_change,
)


def image_limits(vision: ServedVision, limits: Limits) -> ImageLimits:
    spec, group = vision.spec, vision.spec.merge**2
    return ImageLimits(
        token_id=spec.image_token_id,
        token_side=spec.token_side,
        max_tokens=vision.max_tokens,
        cache_pages=vision.cache_tokens // IMAGE_PAGE_TOKENS,
        blocks=spec.depth,
        whole_blocks=limits.deterministic,
        token_flops=4 * group * spec.dim * (2 * spec.dim + spec.mlp_dim),
        pair_flops=4 * group**2 * spec.dim,
    )


class ImageRunner:
    """Its work is queued before the step's forward pass, outside the CUDA graphs."""

    def __init__(self, model: Decoder, tokens: ImageTokens) -> None:
        assert model.builder.vision
        self._tokens, self._tower, self._device = tokens, model.tower, model.builder.device
        self._limits = image_limits(model.builder.vision, model.builder.limits)

    def prepare(self, plan: StepPlan) -> None:
        for encoder_chunk in plan.encoder_chunks:
            self._encode(encoder_chunk)
        slots, row, positions, feature_rows = {}, self._tokens.first_chunk_row, [], []
        for chunk in plan.chunks:
            slots[chunk.slot] = SlotRows(chunk.position_offset)
            if chunk.images:
                own_positions, own_rows, offset = _lay_out(chunk)
                positions.append(own_positions)
                feature_rows.append(own_rows)
                slots[chunk.slot] = SlotRows(offset, chunk.start + len(chunk.token_ids), row - chunk.start)
                row += len(chunk.token_ids)
        self._tokens.write_slots(slots)
        if positions:
            self._tokens.write_chunks(np.concatenate(positions), np.concatenate(feature_rows))

    def warm_up(self) -> None:
        """Loads the tower's kernels, so that the first image does not hold up the running decodes."""
        tokens = min(IMAGE_PAGE_TOKENS, self._limits.max_tokens)
        pixels = bytes(self._limits.pixel_bytes(tokens))
        self._encode(EncoderChunk(CachedImage(0, 1, tokens, [0]), 0, self._limits.blocks * tokens, pixels))

    def _encode(self, chunk: EncoderChunk) -> None:
        if not self._tower:  # A later pipeline stage.
            return
        image = chunk.image
        if not chunk.start:
            pixels = torch.frombuffer(bytearray(chunk.pixels), dtype=torch.uint8)
            self._tower.begin(upload(pixels, torch.uint8, self._device), image.rows, image.columns)
        rows = upload(_cache_rows(image, np.arange(image.rows * image.columns)), torch.int64, self._device)
        self._tower.run(chunk.start, chunk.stop, self._tokens.features, rows)


def _cache_rows(image: CachedImage, tokens: np.ndarray) -> np.ndarray:
    return 1 + np.array(image.pages)[tokens // IMAGE_PAGE_TOKENS] * IMAGE_PAGE_TOKENS + tokens % IMAGE_PAGE_TOKENS


def _lay_out(chunk: Chunk) -> tuple[np.ndarray, np.ndarray, int]:
    """Each token's time, row and column, and its row of the encoder cache; and the offset of the text that follows."""
    indices, offset = np.arange(chunk.start, chunk.start + len(chunk.token_ids)), chunk.position_offset
    positions, rows = np.repeat(indices[:, None] + offset, 3, axis=1), np.zeros_like(indices)
    for image in chunk.images:
        length = image.rows * image.columns
        inside = slice(max(image.start - chunk.start, 0), image.start + length - chunk.start)
        tokens = indices[inside] - image.start
        positions[inside] = image.start + offset + np.stack([0 * tokens, *divmod(tokens, image.columns)], axis=1)
        rows[inside] = _cache_rows(image, tokens)
        change = position_change(image.rows, image.columns)
        positions[inside.stop :] += change
        offset += change
    return positions, rows, offset
