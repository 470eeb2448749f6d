"""Pictures for requests."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def picture(width=96, height=64, seed=0):
    """Smooth colours, which survive lossy formats, and differ under any rotation."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def as_base64(image):
    """Takes a picture or a file's bytes."""
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{as_base64(image)}"


def png(width, height, rows, depth=8, colour_type=0):
    """A PNG file that Pillow would not write. `rows` has each row's bytes."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    compressor = zlib.compressobj()
    data = b"".join(compressor.compress(b"\0" + row) for row in rows) + compressor.flush()
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
