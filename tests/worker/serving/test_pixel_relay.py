"""What a worker makes of the images that a router names, and of the pixels that it supplies."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.image_prompts import IMAGE_TOKEN, Prompt
from trunkline.common.images import image_messages
from trunkline.common.token_ids import pack_ids
from trunkline.worker.engine.messages import FetchPixels
from trunkline.worker.scheduling.messages import ImageKey, PixelRequest
from trunkline.worker.serving.pixel_relay import PixelRelay
from trunkline.worker.serving.pixels import PixelsUnavailableError
from trunkline.worker.serving.validation import BadSequence, checked_images
from trunkline.worker.step import ImageLimits

LIMITS = ImageLimits(IMAGE_TOKEN, 32, 20, cache_pages=1, blocks=1, whole_blocks=False, token_flops=1, pair_flops=1)
ENGINE = SimpleNamespace(metadata=SimpleNamespace(images=LIMITS))
PROMPT = Prompt(2, (2, 3, 0), (4, 5, 1))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"rows": 0}, "takes 1 to 20"),
        ({"rows": 2**31}, "--image-max-area"),
        ({"start": 8}, "overlap"),
        ({"start": 13}, "inside the prompt"),
        ({"start": 10}, "other tokens"),
        ({"digest": b"short"}, "SHA-256"),
    ],
)
def test_an_image_that_does_not_fit_its_prompt_is_refused(change, problem):
    messages = image_messages(PROMPT.images)
    assert checked_images(messages, pack_ids(PROMPT), ENGINE) == PROMPT.images
    for field, value in change.items():
        setattr(messages[1], field, value)
    with pytest.raises(BadSequence, match=problem):
        checked_images(messages, pack_ids(PROMPT), ENGINE)


def test_a_prefix_may_end_inside_an_image_and_a_text_model_takes_none():
    messages, ids = image_messages(PROMPT.images), pack_ids(PROMPT[:16])
    assert checked_images(messages, ids, ENGINE, is_prefix=True) == PROMPT.images
    with pytest.raises(BadSequence, match="serves llama without images"):
        checked_images(messages, ids, SimpleNamespace(metadata=SimpleNamespace(images=None, model_type="llama")))


@pytest.mark.parametrize(
    ("supplied", "error"),
    [pytest.param(bytes(6144), "", id="whole"), (b"short", "needs 6144"), (PixelsUnavailableError("gone"), "gone")],
)
def test_the_engine_gets_whole_pixels_or_an_error(supplied, error):
    async def answer():
        answers, request = asyncio.Queue(), PixelRequest(ImageKey("", b"digest", 1, 2), 5, "router")
        client = mock.Mock(info=ENGINE, send=lambda replica, command: answers.put_nowait(command))
        PixelRelay(client, mock.Mock(fetch=mock.AsyncMock(side_effect=[supplied])))
        client.subscribe.call_args.args[1](0, FetchPixels(0, request))
        return await answers.get()

    fetched = asyncio.run(answer())
    assert error in fetched.error and bool(error) == bool(fetched.error)
    assert fetched.pixels == (b"" if error else supplied)
