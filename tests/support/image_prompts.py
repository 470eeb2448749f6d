"""Prompts with random images, as token ids. It does not import transformers, so ranks start quickly."""

import hashlib

import numpy as np

from tests.support.checkpoints import VOCAB_SIZE
from trunkline.common.images import PromptImage

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_START, VISION_END, IMAGE_TOKEN, VIDEO_TOKEN = range(VOCAB_SIZE, VOCAB_SIZE + 4)
TOKEN_SIDE = 32


class Prompt(list):
    """Token ids with images. A part is a number of random tokens, or an image's (rows, columns, seed) in tokens."""

    def __init__(self, *parts, seed=0):
        super().__init__()
        self.images, self.pixels, random = (), {}, np.random.default_rng(seed)
        for part in parts:
            if isinstance(part, int):
                self += random.integers(3, VOCAB_SIZE, part).tolist()
                continue
            rows, columns, _ = part
            pixels = np.random.default_rng(part).bytes(3 * rows * columns * TOKEN_SIDE**2)
            self.pixels[digest := hashlib.sha256(pixels).digest()] = pixels
            self.images += (PromptImage(len(self) + 1, rows, columns, digest),)
            self += [VISION_START, *[IMAGE_TOKEN] * (rows * columns), VISION_END]

    def arrays(self):
        """Each image, as [height, width, 3]."""
        flat = ((np.frombuffer(self.pixels[each.digest], np.uint8), each.rows) for each in self.images)
        return [pixels.reshape(rows * TOKEN_SIDE, -1, 3).copy() for pixels, rows in flat]
