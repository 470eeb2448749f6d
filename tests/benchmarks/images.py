"""What images cost in front of the model: `python -m tests.benchmarks.images`.

The worker is a mock that takes each new image's pixels and then answers. Another client streams meanwhile.
"""

import itertools
import json
import multiprocessing
import random
import statistics
import string
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageDraw

from tests.support.fleets import STAND_IN_WORKER, running_fleet
from tests.support.pictures import data_url, picture, png, saved
from tests.support.servers import Api
from tests.support.vision import IMAGE_TOKEN, write_vision_model

STEP_SECONDS = 0.02
REPEATS = 5


def screenshot(seed, width=1920, height=1080):
    rng, image = random.Random(seed), Image.new("RGBA", (width, height), "white")
    image.paste(picture(400, 300, seed), (width - 420, 20))
    for top in range(0, height, 20):
        ImageDraw.Draw(image).text((10, top), "".join(rng.choices(string.ascii_letters + " " * 9, k=200)), "black")
    return saved(image)


def photo(seed, width, height):
    grain = np.random.default_rng(seed).integers(0, 12, (height, width, 1), np.uint8)
    return saved(Image.fromarray(np.asarray(picture(width, height, seed)) // 2 + grain), "JPEG", quality=90)


def translucent(seed, side=8192):
    return png(side, side, itertools.repeat(bytes([seed, 2, 3, 128]) * side, side), 8, 6)


def chat(files):
    turns = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(each)}}]} for each in files
    ]
    messages = [each for turn in turns for each in (turn, {"role": "assistant", "content": "Click."})][:-1]
    return json.dumps({"messages": messages, "max_tokens": 1}).encode()


def watch(port, longest_pause):
    last = None
    for _ in Api(port).stream("/v1/completions", prompt="Hi", max_tokens=100_000, ignore_eos=True):
        now = time.monotonic()
        longest_pause.value, last = max(longest_pause.value, now - (last or now)), now


def cases():
    """Each has a name, bodies to send first, the bodies to time, and the status that they get."""
    yield "A new 1080p screenshot", [chat([screenshot(0)])], [chat([screenshot(1 + n)]) for n in range(REPEATS)], 200
    yield "The same again", [], [chat([screenshot(1)])] * REPEATS, 200
    history = [screenshot(100 + n) for n in range(49 + REPEATS)]
    yield (
        "Turn 50, with 49 known screenshots",
        [chat(history[:49])],
        [chat([*history[:49], n]) for n in history[49:]],
        200,
    )
    yield "A 12-megapixel JPEG", [], [chat([photo(n, 4032, 3024)]) for n in range(REPEATS)], 200
    yield "Too many pixels", [], [chat([png(30_000, 30_000, [])])] * REPEATS, 400
    yield "A truncated screenshot", [], [chat([screenshot(0)[:-999]])] * REPEATS, 400
    yield "The most bytes, of noise", [], [chat([random.randbytes(2**25)])] * 2, 400
    yield "The most pixels, translucent", [], [chat([translucent(n)]) for n in range(2)], 200


def cpu_seconds(service):
    return sum(psutil.Process(service.process.pid).cpu_times()[:2])


def peak_megabytes(service):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def main():
    with tempfile.TemporaryDirectory() as folder, running_fleet(write_vision_model(folder), log_level="error") as fleet:
        router, tokenizer = measured = fleet.start("router"), fleet.start("tokenizer")
        mock = ["--image-token-id", IMAGE_TOKEN, "--vocab-size", IMAGE_TOKEN + 2, "--step-seconds", STEP_SECONDS]
        router.wait_for(tokenizer, fleet.start("detokenizer"), fleet.start("worker", *mock, program=STAND_IN_WORKER))
        pause = multiprocessing.Value("d")
        (watcher := multiprocessing.Process(target=watch, args=(router.port, pause), daemon=True)).start()
        print("| Request | Body MB | Reply ms | CPU ms: router | Tokenizer | Pause ms | Peak MB: router | Tokenizer |")
        for name, first, bodies, status in cases():

            def send(body, status=status):
                began, response = time.monotonic(), router.http.post("/v1/chat/completions", content=body)
                assert response.status_code == status, response.text
                return time.monotonic() - began

            for body in first:
                send(body)
            pause.value, before = 0, [*map(cpu_seconds, measured)]
            seconds = statistics.median(map(send, bodies))
            spent = [(cpu_seconds(each) - start) / len(bodies) for each, start in zip(measured, before, strict=True)]
            figures = [1000 * each for each in (seconds, *spent, pause.value)] + [*map(peak_megabytes, measured)]
            print(f"| {name} | {len(bodies[0]) / 1e6:.1f} |", *(f"{each:.0f} |" for each in figures), flush=True)
        watcher.kill()


if __name__ == "__main__":
    main()
