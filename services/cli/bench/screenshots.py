"""The workload of prompts with an image, for Qwen's vision models."""

import base64
import io
import random
import string
from dataclasses import dataclass

from PIL import Image, ImageDraw

from trunkline.cli.bench.client import Client, PreparedRequest
from trunkline.cli.bench.floors import Floors
from trunkline.cli.bench.workloads import Figures, ServingWorkload

_IMAGE_SLOT = "<|vision_start|><|image_pad|><|vision_end|>"
_LINE_PIXELS, _CHARACTER_PIXELS = 20, 6


@dataclass(frozen=True)
class ScreenshotWorkload(ServingWorkload):
    """Each prompt is a new image and then `input_len` digits, each of which is a token."""

    width: int
    height: int

    def floors(self, floors: Floors) -> Figures:
        return {}

    def _new_requests(self, client: Client) -> list[PreparedRequest]:
        texts = (_IMAGE_SLOT + "".join(random.choices(string.digits, k=self.input_len)) for _ in range(self.requests))
        prompts = ({"text": text, "image_data": self._screenshot()} for text in texts)
        return [client.prepare_fields(prompt, self.output_len) for prompt in prompts]

    def _screenshot(self) -> str:
        """Lines of random text, so that the PNG file is about as large and as slow to decode as a real one."""
        draw = ImageDraw.Draw(image := Image.new("RGB", (self.width, self.height), "white"))
        for top in range(0, self.height, _LINE_PIXELS):
            length = 1 + random.randrange(1 + self.width // _CHARACTER_PIXELS)
            line = "".join(random.choices(string.ascii_letters + " " * 10, k=length))
            draw.text((0, top), line, fill=tuple(random.randbytes(3)))
        image.save(file := io.BytesIO(), "PNG")
        return base64.b64encode(file.getvalue()).decode()
