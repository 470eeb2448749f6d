import asyncio
import base64
import itertools
import json
import random
import struct
import threading
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from PIL import Image, PngImagePlugin
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.pictures import as_base64, picture, png, saved
from trunkline.common.images import in_pieces
from trunkline.common.rpc.tokenizer_pb2 import DecodeImageRequest
from trunkline.common.settings import Settings
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.images.service import ImageService

AREAS = {"shortest_edge": 4096, "longest_edge": 2**18}
CLEAN = picture()
PIXELS = np.asarray(CLEAN)
GREY = np.asarray(CLEAN.convert("L"))
LEFT = np.broadcast_to(np.arange(96) < 48, (64, 96))
HALF_WHITE = np.where(LEFT[..., None], 255, PIXELS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processor")
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": AREAS}))
    return folder


@pytest.fixture
def decode(folder, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # The service sets it for its process.

    def decode(file, size=(0, 0), **flags):
        text = file if isinstance(file, str) else as_base64(file)

        async def requests():
            for piece in in_pieces(text.encode()):
                yield DecodeImageRequest(base64=piece, token_side=32, rows=size[0], columns=size[1])

        async def read():
            return [message async for message in ImageService(folder, Settings(**flags)).decode(requests())]

        first, *rest = asyncio.run(read())
        decode.digest = first.digest
        return np.frombuffer(b"".join(each.pixels for each in rest), np.uint8).reshape(32 * first.rows, -1, 3)

    return decode


@pytest.mark.parametrize("size", [(1, 1), (33, 17), (96, 64), (80, 48), (1920, 1080), (3, 600), (777, 333)])
def test_the_pixels_are_those_of_transformers_processor(decode, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3 + size[1] % 2), np.uint8))
    processor = Qwen2VLImageProcessorPil(size=dict(AREAS), patch_size=16, do_rescale=False, do_normalize=False)
    ours, rows, columns = processor.patchify(decode(image).transpose(2, 0, 1), 16, 2, 2)
    theirs = processor(Image.alpha_composite(Image.new("RGBA", size, "white"), image.convert("RGBA")))
    assert theirs["image_grid_thw"].tolist() == [[1, rows, columns]] and np.array_equal(theirs["pixel_values"], ours)


def test_flags_or_a_request_set_the_size(decode):
    assert decode(picture(640, 640), image_max_area=1024).shape == (32, 32, 3)
    assert decode(picture(64, 64), image_min_area=2**20).shape == (1024, 1024, 3)
    assert decode(CLEAN, size=(5, 1)).shape == (160, 32, 3)


def turned(orientation, format):
    """The picture as a camera that was held that way stores it."""
    stored = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    stored += [each.transpose(1, 0, 2) for each in stored]
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(Image.fromarray(stored[orientation - 1]), format, exif=exif, quality=98)


def with_alpha(colours, alpha):
    return Image.fromarray(np.dstack([colours, alpha]).astype(np.uint8))


def paletted_with_hole(format):
    image = CLEAN.quantize(255)
    image.putpalette([*image.getpalette(), 0, 0, 0])
    image.paste(255, (0, 0, 48, 64))
    return saved(image, format, transparency=255)


def press_profile():
    """An ICC profile by which any black ink prints black, and the other inks do nothing."""
    identity, matrix = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = b"".join(bytes([255 * (1 - inks[3]), 128, 128]) for inks in itertools.product((0, 1), repeat=4))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + identity * 4 + corners + identity * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4s2I", 1, b"A2B0", 144, len(table)) + table


def with_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<x/>" * 2**20, zip=True)
    return saved(CLEAN, pnginfo=info)


ANIMATED = {"save_all": True, "append_images": [picture(seed=1)]}
HOLED = with_alpha(np.where(LEFT[..., None], 0, PIXELS), 255 * ~LEFT)
DEEP_GREY = GREY.astype(np.uint16) * 257
# Each file, what a viewer shows, and the mean error that its format adds.
FILES = {
    "progressive JPEG": (saved(CLEAN, "JPEG", progressive=True, quality=98), PIXELS, 2),
    "JPEG with a second picture": (saved(CLEAN, "MPO", quality=98, **ANIMATED), PIXELS, 2),
    "JPEG followed by a video": (saved(CLEAN, "JPEG", quality=98) + random.Random(0).randbytes(2**20), PIXELS, 2),
    "broken EXIF": (saved(CLEAN, "JPEG", quality=98, exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"), PIXELS, 2),
    "CMYK": (saved(CLEAN.convert("CMYK"), "JPEG", quality=98), PIXELS, 2),
    "CMYK with a profile": (saved(CLEAN.convert("CMYK"), "JPEG", icc_profile=press_profile()), 255, 2),
    "CMYK with a broken profile": (saved(CLEAN.convert("CMYK"), "JPEG", quality=98, icc_profile=b"no"), PIXELS, 2),
    "grey JPEG": (saved(CLEAN.convert("L"), "JPEG", quality=98), GREY[..., None], 2),
    "1-bit": (saved(Image.fromarray(GREY > 128)), 255 * (GREY > 128)[..., None], 0),
    "16-bit grey": (saved(Image.fromarray(DEEP_GREY)), GREY[..., None], 0),
    "16-bit grey with a hole": (
        saved(Image.fromarray(np.where(LEFT, 1, DEEP_GREY).astype(np.uint16)), transparency=1),
        np.where(LEFT, 255, GREY)[..., None],
        0,
    ),
    "16-bit colour": (png(96, 64, (row.repeat(2).tobytes() for row in PIXELS), 16, 2), PIXELS, 0),
    "16-bit with alpha": (png(96, 64, (row.repeat(2).tobytes() for row in np.asarray(HOLED)), 16, 6), HALF_WHITE, 0),
    "opaque alpha": (saved(CLEAN.convert("RGBA")), PIXELS, 0),
    "transparent PNG": (saved(HOLED), HALF_WHITE, 0),
    "transparent WebP": (saved(HOLED, "WEBP", lossless=True), HALF_WHITE, 0),
    "translucent grey": (saved(with_alpha(GREY, 0 * GREY + 51)), 204 + GREY[..., None] / 5, 0.5),
    "one transparent colour": (saved(HOLED.convert("RGB"), transparency=(0, 0, 0)), HALF_WHITE, 0),
    "paletted PNG": (paletted_with_hole("PNG"), HALF_WHITE, 3),
    "transparent GIF": (paletted_with_hole("GIF"), HALF_WHITE, 3),
    "animated GIF": (saved(CLEAN, "GIF", **ANIMATED), PIXELS, 4),
    "animated PNG": (saved(CLEAN, **ANIMATED), PIXELS, 0),
    "animated WebP": (saved(CLEAN, "WEBP", lossless=True, **ANIMATED), PIXELS, 0),
    "much metadata": (with_metadata(), PIXELS, 0),
    **{f"JPEG turned {each}": (turned(each, "JPEG"), PIXELS, 2) for each in range(1, 9)},
    "PNG turned": (turned(6, "PNG"), PIXELS, 0),
    "WebP turned": (turned(8, "WEBP"), PIXELS, 2),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_a_viewer_shows_however_it_was_saved(decode, name):
    file, shown, error = FILES[name]
    pixels = decode(file)
    assert pixels.shape == PIXELS.shape and np.abs(pixels.astype(float) - shown).mean() <= error


def test_the_digest_names_the_pixels_and_not_the_file(decode):
    file, changed = saved(CLEAN) + b"?", CLEAN.copy()
    changed.putpixel((95, 63), (1, 2, 3))
    same = [base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode().rstrip("=")]
    same += [quote(as_base64(file), safe=""), saved(CLEAN, "WEBP", lossless=True), CLEAN.convert("RGBA")]
    reshaped = Image.fromarray(PIXELS.reshape(96, 64, 3))
    digests = [(decode(each), decode.digest)[1] for each in (changed, reshaped, CLEAN, *same)]
    assert len(set(digests[:3])) == 3 and set(digests[2:]) == {digests[2]}


@pytest.mark.parametrize(
    ("file", "flags", "cause"),
    [
        (b"", {}, "is not a PNG, JPEG, WebP or GIF"),
        (saved(CLEAN, "TIFF"), {}, "is not a PNG, JPEG, WebP or GIF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", {}, "is not a PNG, JPEG, WebP or GIF"),
        ("picture.png", {}, "never reads a local path"),
        (saved(CLEAN)[:-200], {}, "is a damaged image"),
        (saved(CLEAN, "JPEG")[:-200], {}, "is a damaged image"),
        (saved(CLEAN) + bytes(2**20), {"max_image_mib": 1}, "--max-image-mib"),
        (saved(CLEAN), {"max_image_pixels": 6143}, "96 x 64 pixels, and --max-image-pixels"),
        (png(2**31 - 1, 2**31 - 1, []), {}, "--max-image-pixels"),
        (b"GIF89a\1\0\1\0\0\0\0!\xf9\4\x08\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;", {}, "--max-image-pixels"),
        (saved(CLEAN, "JPEG") + b"\xff\xda" * 1000, {}, "scans"),
        (saved(picture(201, 1)), {}, "200 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(decode, file, flags, cause):
    with pytest.raises(UnusableInputError, match=cause):
        decode(file, **flags)


def test_animations_that_wait_for_a_thread_hold_no_frame(folder, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    service, release = ImageService(folder, Settings()), threading.Event()
    gif = b"GIF89a\0\x20\0\x20\0\0\0!\xf9\4\x08\0\0\0\0,\0\0\0\0\0\x20\0\x20\0\2\0;"  # Opened, it takes 64 MiB.

    async def requests():
        yield DecodeImageRequest(base64=base64.b64encode(gif), token_side=32)

    async def growth():
        before = psutil.Process().memory_info().rss
        calls = [asyncio.ensure_future(anext(service.decode(requests()))) for _ in range(8)]
        while service._large_pool._work_queue.qsize() < len(calls):
            await asyncio.sleep(0.01)
        return psutil.Process().memory_info().rss - before

    service._large_pool.submit(release.wait)
    try:
        assert asyncio.run(growth()) < 2**27
    finally:
        release.set()


def test_a_corrupted_file_is_decoded_or_refused(decode):
    rng, refused = random.Random(0), 0
    for name in sorted(FILES.keys() - {"much metadata", "JPEG followed by a video"}) * 5:
        file = bytearray(FILES[name][0])
        for _ in range(3):
            file[rng.randrange(min(len(file), rng.choice([60, 600, 6000])))] = rng.randrange(256)
        try:
            assert decode(bytes(file), max_image_pixels=2**18).size
        except UnusableInputError:
            refused += 1
    assert refused > 20
