"""Images through a real fleet, against transformers' processor and model."""

import contextlib
import functools
import http.server
import io
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.clients import openai_client
from tests.support.fleets import running_fleet
from tests.support.pictures import as_base64, data_url, picture, png, saved
from tests.support.servers import eventually
from tests.support.vision import IMAGE_TOKEN, write_vision_model
from trunkline import Engine
from trunkline.common.fleet.store import lease_key
from trunkline.common.rpc.member_pb2 import Lease

CHAT, PAD = "/v1/chat/completions", "<|image_pad|>"
SLOT = f"<|vision_start|>{PAD}<|vision_end|>"
A, B, C = picture(200, 130, 1), picture(200, 130, 2), picture(70, 300, 3)
GREEDY = {"temperature": 0, "ignore_eos": True, "logit_bias": {IMAGE_TOKEN: -100}}


class Reference:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()

    def ids(self, text, images):
        first, *rest = text.split(PAD)
        counts = self._processor(images)["image_grid_thw"].prod(1) // 4
        return self.tokenizer.encode(first + "".join(PAD * n + each for n, each in zip(counts, rest, strict=True)))

    @torch.inference_mode()
    def check(self, ids, images, logprobs):
        """`logprobs` are those of the last ids."""
        ids, inputs = torch.tensor([ids]), self._processor(images, return_tensors="pt")
        logits = self._model(ids, mm_token_type_ids=(ids == IMAGE_TOKEN).long(), use_cache=False, **inputs).logits
        expected = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        np.testing.assert_allclose(logprobs, expected[-len(logprobs) :], atol=1e-3, rtol=0)

    def check_reply(self, reply, prompt_ids, images):
        assert reply["prompt_token_ids"] == prompt_ids
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        self.check(prompt_ids + reply["output_ids"], images, logprobs)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Serves A as /a.png."""
    A.save((files := tmp_path_factory.mktemp("files")) / "a.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=files)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def fleet(folder, host):
    with running_fleet(folder, "--chunked-prefill-size", "32", "--context-length", "2048") as fleet:
        router = fleet.start("router", "--max-images", "8", "--enable-cache-report")
        router.wait_for(
            fleet.start("tokenizer", "--image-url-hosts", host), *map(fleet.start, ("detokenizer", "worker"))
        )
        yield fleet


@pytest.fixture(scope="module")
def router(fleet):
    return fleet.services[0]


def scored(images, tokens=6, **body):
    sampling = GREEDY | {"max_new_tokens": tokens} | body.pop("sampling_params", {})
    fields = {"sampling_params": sampling, "return_logprob": True, "return_prompt_token_ids": True}
    return {"image_data": [each if isinstance(each, str) else as_base64(each) for each in images], **fields, **body}


def refusal(router, path="/generate", **body):
    response = router.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_generate_takes_a_text_or_ids_and_agrees_with_transformers(router, reference, host):
    text = f"Compare {SLOT} with {SLOT}."
    ids = reference.ids(text, [A, C])
    for prompt in ({"text": text}, {"input_ids": reference.tokenizer.encode(text)}, {"input_ids": ids}):
        reference.check_reply(router.generate(**scored([f"http://{host}/a.png", data_url(C)], **prompt)), ids, [A, C])
    assert router.http.get("/model_info").json()["has_image_understanding"]


def test_a_batch_has_images_for_each_prompt(router, reference):
    texts, data = [SLOT, "No image", SLOT * 2], [as_base64(B), None, [as_base64(C), {"url": data_url(B)}]]
    replies = router.generate(**scored([], text=texts, sampling_params={"n": 2}) | {"image_data": data})
    for index, images in ((0, [B]), (1, [B]), (4, [C, B]), (5, [C, B])):
        reference.check_reply(replies[index], reference.ids(texts[index // 2], images), images)


def test_only_the_same_pixels_are_a_hit(router, reference):
    text = "x" * 30 + SLOT + "y" * 60  # The image's first token is the last of the second page.

    def cached(image, sent=None, **body):
        reply = router.generate(**scored([sent or image], text=text, **body))
        reference.check_reply(reply, reference.ids(text, [image]), [image])
        return reply["meta_info"]["cached_tokens"]

    assert cached(A) == 0
    assert cached(A, saved(A, "WEBP", lossless=True)) >= 64
    assert cached(B) <= 16
    assert cached(A, cache_salt="another tenant") == 0


def test_the_three_apis_give_one_prompt_and_count_it(router, reference):
    question, limit = {"type": "text", "text": "What?"}, {"temperature": 0, "ignore_eos": True}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(C)}}, question]}]
    ids = reference.ids(
        reference.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True), [C]
    )
    assert router.post("/tokenize", messages=messages)["tokens"] == ids
    for extra in ({}, {"input_ids": ids}):
        body = {"messages": messages, "max_tokens": 6, "logprobs": True, "return_token_ids": True, **GREEDY, **extra}
        choice = router.post(CHAT, **body)["choices"][0]
        reference.check(ids + choice["token_ids"], [C], [each["logprob"] for each in choice["logprobs"]["content"]])

    source = {"type": "base64", "media_type": "image/png", "data": as_base64(C)}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, question]}]
    assert router.post("/v1/messages/count_tokens", messages=messages) == {"input_tokens": len(ids)}
    reply = router.post("/v1/messages", messages=messages, max_tokens=6, **GREEDY)
    assert reply["content"][0]["text"] == choice["message"]["content"] and reply["usage"]["cache_read_input_tokens"]

    items = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(C)}, question]}]
    assert router.post("/v1/responses/input_tokens", input=items)["input_tokens"] == len(ids)
    first = router.post("/v1/responses", input=items, max_output_tokens=6, **GREEDY)
    assert first["output"][0]["content"][0]["text"] == choice["message"]["content"]
    more = [{"role": "user", "content": "And?"}]
    stored = router.post("/v1/responses", input=more, previous_response_id=first["id"], max_output_tokens=6, **limit)
    resent = router.post("/v1/responses", input=items + first["output"] + more, max_output_tokens=6, **limit)
    assert stored["output"][0]["content"] == resent["output"][0]["content"]
    assert stored["usage"]["input_tokens"] == resent["usage"]["input_tokens"] > len(ids)


def test_an_agents_stored_screenshots_are_kept_once_for_any_router(fleet, router):
    """Together they are larger than a response may be, and a copy for each turn would not fit in the budget."""
    small = fleet.start("router", "--max-stored-responses-mib", "1")
    small.wait_for(*fleet.services[1:4])
    history, options = (
        [{"role": "user", "content": "Go."}],
        {"model": "m", "max_output_tokens": 2, "extra_body": GREEDY},
    )

    def turn(number):
        image = {"type": "input_image", "image_url": data_url(saved(picture(seed=number)) + bytes(60_000))}
        call = {"type": "function_call", "call_id": f"c{number}", "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": f"c{number}", "output": [image]}]

    with openai_client(small) as one, openai_client(router) as other:
        previous = first = one.responses.create(input=history, **options)
        for number in range(6):
            history += [*previous.output, *turn(number)]
            previous = one.responses.create(input=turn(number), previous_response_id=previous.id, store=True, **options)
        assert one.responses.retrieve(first.id)
        more = [{"role": "user", "content": "So?"}]
        stored = other.responses.create(input=more, previous_response_id=previous.id, **options)
        resent = other.responses.create(input=history + previous.output + more, store=False, **options)
        assert (stored.output_text, stored.usage.input_tokens) == (resent.output_text, resent.usage.input_tokens)
        assert resent.usage.input_tokens - resent.usage.input_tokens_details.cached_tokens <= 64
    going_on = {"input": turn(6), "previous_response_id": previous.id, "max_output_tokens": 1, "store": True}
    assert "the images of its input take" in refusal(small, "/v1/responses", **going_on)
    fleet.redis.client.delete(*fleet.redis.client.keys("*:response:image:*"))
    assert "was not found" in refusal(small, "/v1/responses", **going_on)
    small.kill()


def test_a_session_keeps_its_images_for_any_router(fleet, router, reference):
    other = fleet.start("router", "--image-cache-mib", "0")
    session, text = {"id": router.post("/open_session")}, f"See {SLOT}"
    first = router.generate(**scored([A], text=text, session_params=session, sampling_params={"n": 2}))[1]
    session["rid"] = first["meta_info"]["id"]
    second = router.generate(**scored([C], text=text, session_params=session))
    ids = reference.ids(text, [A]) + first["output_ids"] + reference.ids(text, [C])
    reference.check_reply(second, ids, [A, C])

    other.wait_for(*fleet.services[1:4])
    router.flush()
    session["rid"], ending = second["meta_info"]["id"], reference.tokenizer.encode("So?")
    third = other.generate(**scored([], text="So?", session_params=session))
    reference.check_reply(third, ids + second["output_ids"] + ending, [A, C])
    cut = other.generate(**scored([B], text=text, session_params=session | {"offset": 31}))
    session["rid"] = cut["meta_info"]["id"]
    after = other.generate(**scored([], text="So?", session_params=session))
    reference.check_reply(after, ids[:31] + reference.ids(text, [B]) + cut["output_ids"] + ending, [A, B])
    assert "inside an image" in refusal(other, text="So?", session_params=session | {"offset": 9})
    other.kill()


def test_truncation_drops_an_image_that_it_would_divide(router, reference):
    text = f"{SLOT} and {SLOT}"
    ids = reference.ids(text, [A, C])
    reply = router.generate(**scored([A, C], text=text, truncate_prompt_tokens=len(ids) - 5))
    reference.check_reply(reply, ids[25:], [C])


def test_a_bad_image_is_a_400_that_names_it(router, folder, host):
    def cause(*images, slots=None):
        return refusal(router, **scored(images, text=SLOT * (slots or len(images))))

    assert cause(A, saved(B)[:-99]).startswith("image_data[1] is a damaged image")
    assert "--max-image-pixels" in cause(png(60_000, 60_000, []))
    assert "--max-images" in cause(*[A] * 9)
    assert "2 image tokens" in cause(A, slots=2)
    assert "maximum context length" in cause(picture(2000, 2000))
    A.save(path := folder / "local.png")
    assert "never reads a local path" in cause(str(path)) and "never reads a local path" in cause(path.as_uri())
    assert "--image-url-hosts" in cause(f"http://{host.replace('127.0.0.1', 'localhost')}/a.png")
    block = {"type": "image", "source": {"type": "base64", "data": "QUJD"}}
    message = refusal(router, "/v1/messages", messages=[{"role": "user", "content": [block]}], max_tokens=1)
    assert message == "messages[0].content[0].source.data is not a PNG, JPEG, WebP or GIF image"


def test_another_family_refuses_an_image_by_name(server):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(A)}}]}]
    ending = "is not supported: the model 'tiny' (qwen3_moe) is served without images"
    assert refusal(server, CHAT, messages=messages) == f"messages[0].content[0].type is 'image_url', which {ending}"
    assert refusal(server, text="Hi", image_data=as_base64(A)) == f"image_data {ending}"
    assert server.generate(text=["Hi"], image_data=[None], sampling_params={"max_new_tokens": 1})


def test_oversized_images_are_refused_in_little_memory_while_a_stream_goes_on(fleet, router):
    bombs = [png(20_000, 20_000, itertools.repeat(bytes(2500), 20_000), depth=1), png(11_000, 11_000, [], 8, 6)]
    tokenizer = psutil.Process(fleet.services[1].process.pid)
    limits = tokenizer.rlimit(psutil.RLIMIT_DATA)
    sampling = GREEDY | {"max_new_tokens": 2000}
    with contextlib.closing(router.stream("/generate", text="Hi", sampling_params=sampling)) as stream:
        next(stream)
        router.generate(**scored([picture(seed=7)], text=SLOT))  # Its threads exist from here on.
        tokenizer.rlimit(psutil.RLIMIT_DATA, (tokenizer.memory_info().data + 100 * 2**20, limits[1]))
        try:
            with ThreadPoolExecutor(8) as pool:
                bodies = [scored([bomb + bytes(index)], text=SLOT) for index in range(16) for bomb in bombs]
                assert all(
                    "--max-image-pixels" in each for each in pool.map(lambda body: refusal(router, **body), bodies)
                )
        finally:
            tokenizer.rlimit(psutil.RLIMIT_DATA, limits)
        assert router.engine()["running"] == 1 and next(stream)["meta_info"]["finish_reason"] is None


@pytest.mark.slow
def test_a_request_with_images_survives_its_worker_and_its_tokenizer(folder, reference):
    with running_fleet(folder) as fleet:
        router = fleet.start("router", "--image-cache-mib", "0")
        _, *tokenizers, one, two = fleet.join(router, "detokenizer", "tokenizer", "tokenizer", "worker", "worker")
        text = f"{SLOT} or {SLOT}?"
        stream = router.stream("/generate", **scored([A, C], 300, text=text))
        next(stream)
        tokenizers[0].kill()
        busy = one if router.entry(one)["in_flight"] else two
        busy.kill()
        reference.check_reply([*stream][-1], reference.ids(text, [A, C]), [A, C])
        assert "lost worker" in router.log


@pytest.mark.slow
def test_an_image_that_was_decoded_before_is_decoded_again_if_its_tokenizer_dies(folder, reference):
    with running_fleet(folder) as fleet, ThreadPoolExecutor(1) as pool:
        router = fleet.start("router", "--image-cache-mib", "0", "--failover-timeout", "60")
        tokenizer, *_ = fleet.join(router, "tokenizer", "detokenizer", "worker")
        body = scored([A], input_ids=(ids := reference.ids(SLOT, [A])))
        router.generate(**body)
        router.flush()
        tokenizer.signal(signal.SIGSTOP)
        reply = pool.submit(router.generate, **body)
        eventually(lambda: router.entry(tokenizer)["in_flight"])
        tokenizer.kill()
        fleet.start("tokenizer")
        reference.check_reply(reply.result(), ids, [A])


@pytest.mark.slow
def test_a_prefill_worker_computes_the_images(folder, reference):
    with running_fleet(folder) as fleet:
        router = fleet.start("router", "--disaggregation-threshold", "16")
        workers = [fleet.start("worker", "--disaggregation-mode", mode) for mode in ("prefill", "decode")]
        router.wait_for(*workers, *map(fleet.start, ("tokenizer", "detokenizer")))
        text = f"{'x' * 70}{SLOT} or {SLOT}"  # The pages that move end inside the second image.
        key = lease_key(router.entry(workers[1])["id"])
        for images in ([A, C], [B, C]):
            reference.check_reply(router.generate(**scored(images, text=text)), reference.ids(text, images), images)
        eventually(lambda: Lease.FromString(fleet.redis.client.get(key)).transfers.completed == 2)


@pytest.mark.slow
def test_the_engine_takes_pil_images_and_bytes(folder, reference):
    exif = Image.Exif()
    exif[0x0112] = 3
    turned = Image.open(io.BytesIO(saved(A.rotate(180), exif=exif)))
    with Engine(folder, device="cpu", dtype="float32") as engine:
        replies = engine.generate([SLOT, SLOT], **scored([]) | {"image_data": [turned, saved(C)]})
        for reply, image in zip(replies, (A, C), strict=True):
            reference.check_reply(reply, reference.ids(SLOT, [image]), [image])
        reply = engine.chat([{"role": "user", "content": [{"type": "image", "image": A}]}], max_tokens=1)
        assert reply["usage"]["prompt_tokens"] > 24
