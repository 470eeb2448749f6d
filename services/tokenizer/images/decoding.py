"""Image files to upright RGB pixels, as a viewer would show them on a white page."""

import binascii
import contextlib
import io
import warnings
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

import numpy as np
import pybase64
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from trunkline.tokenizer.errors import UnusableInputError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has many more, and some of them run other programs.
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_STRIP_PIXELS = 2**16
_JPEG_SCAN = b"\xff\xda"
_MAX_JPEG_SCANS = 1000  # A scan takes a few bytes, and a pass over the whole image. Encoders write about ten.


class FileDecoder:
    def __init__(self, max_bytes: int, max_pixels: int) -> None:
        self._max_bytes, self._max_pixels = max_bytes, max_pixels
        # Opening an animation can allocate a frame. Pillow refuses that from twice this limit, and warns below it.
        Image.MAX_IMAGE_PIXELS = max_pixels
        warnings.filterwarnings("ignore", module=r"PIL\.")  # The others are about odd metadata.
        PngImagePlugin.MAX_TEXT_CHUNK = 2**24  # Photoshop writes more metadata than the default allows.

    def open(self, file: bytes) -> Image.Image:
        """Reads only the header, and checks the limits."""
        if len(file) > self._max_bytes:
            raise UnusableInputError(f"has {len(file)} bytes, and --max-image-mib allows {self._max_bytes}")
        limit = f"--max-image-pixels allows {self._max_pixels}"
        with _refusing_damage():
            try:
                image = Image.open(io.BytesIO(file), formats=_FORMATS)
            except Image.DecompressionBombError:
                raise UnusableInputError(f"has too many pixels: {limit}") from None
            except UnidentifiedImageError:
                raise UnusableInputError("is not a PNG, JPEG, WebP or GIF image") from None
        if image.width * image.height > self._max_pixels:
            raise UnusableInputError(f"has {image.width} x {image.height} pixels, and {limit}")
        if image.format in ("JPEG", "MPO") and file.count(_JPEG_SCAN) > _MAX_JPEG_SCANS:
            raise UnusableInputError(f"is a JPEG image with more than the limit of {_MAX_JPEG_SCANS} scans")
        return image


def to_rgb(image: Image.Image) -> Image.Image:
    """Decodes an opened image, or the first frame of an animation."""
    with _refusing_damage():
        image.load()
        with contextlib.suppress(Exception):  # Viewers show a picture whatever is wrong with its EXIF data.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":
            image = _to_8_bits(image)
        if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            with contextlib.suppress(ImageCms.PyCMSError):
                target = ImageCms.createProfile("sRGB")
                return ImageCms.profileToProfile(image, io.BytesIO(profile), target, outputMode="RGB") or image
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        return _on_white(image)


def _on_white(image: Image.Image) -> Image.Image:
    """Works in strips, which stay in the CPU's cache, and keep the copies small."""
    result, rows = Image.new("RGB", image.size, None), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        if strip.getchannel("A").getextrema() != (255, 255):  # Most screenshots are opaque.
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)
        result.paste(strip.convert("RGB"), (0, top))
    return result


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of 16-bit grey clips, which turns nearly everything white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def from_base64(text: bytes) -> bytes:
    with contextlib.suppress(binascii.Error):
        return pybase64.b64decode(text, validate=True)
    # Tools wrap lines, use the URL-safe alphabet, escape for a URL, or leave the padding out.
    for escape in (b"%2B", b"%2F", b"%3D", b"%0A", b"%0D"):
        text = text.replace(escape, unquote_to_bytes(escape)).replace(escape.lower(), unquote_to_bytes(escape))
    text = text.translate(_FROM_URL_SAFE, b" \t\r\n=")
    try:
        return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error:
        raise UnusableInputError("is not valid base64, and the server never reads a local path") from None


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except UnusableInputError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds, SyntaxError among them.
        raise UnusableInputError(f"is a damaged image: {str(error)[:200] or type(error).__name__}") from None
