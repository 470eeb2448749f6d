"""The status page in a real browser, on a real fleet. Its screenshots are left in pytest's temporary folder."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, PHONE, PUBLIC_NAME, chromium
from tests.support.checkpoints import write_checkpoint
from tests.support.fleets import STAND_IN_WORKER, running_fleet
from tests.support.servers import eventually

KEY = "key-51ac"
MODEL, VERSION, REQUEST_ID, MESSAGE = (f"<img src=x onerror=alert('{name}')>" for name in ("model", "v", "id", "chat"))
HEAT_MAP_COLORS = """canvas => new Set(new Uint32Array(
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer)).size"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    checkpoint = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")
    with running_fleet(
        checkpoint, "--weight-version", VERSION, "--max-total-tokens", 4096, "--context-length", 256
    ) as fleet:
        router = fleet.start("router", "--api-key", KEY, "--served-model-name", MODEL)
        router.http.headers.update({"authorization": f"Bearer {KEY}", "x-request-id": REQUEST_ID})
        members = [fleet.start(role) for role in ("tokenizer", "detokenizer", "worker", "worker")]
        router.wait_for(*members, fleet.start("worker", "--served-model-name", "second", program=STAND_IN_WORKER))
        yield fleet


@pytest.fixture(scope="module")
def pages(fleet):
    """A desktop's, and a phone's that knows the server by a public name. Both have given the key."""
    port, problems, pages = fleet.services[0].port, [], {}
    with chromium() as browser:
        for name, host, device in (("desktop", "127.0.0.1", DESKTOP), ("phone", PUBLIC_NAME, PHONE)):
            page = pages[name] = browser.new_page(**device)
            own = f"http://{host}:{port}/"
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.on("request", lambda request, own=own: request.url.startswith(own) or problems.append(request))
            page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line))
            page.goto(f"{own}status")
            for key, expected in (("wrong", "The API key was refused."), (KEY, "Members")):
                expect(page.locator("main")).to_be_hidden()
                assert "worker-" not in page.content()
                page.get_by_label("API key").fill(key)
                page.keyboard.press("Enter")
                expect(page.get_by_text(expected, exact=True)).to_be_visible()
        yield pages
    assert problems == []


def tile(page, label):
    return page.locator("#tiles .card", has_text=label).locator("b")


def test_the_chat_shows_the_models_reply_as_text(pages):
    page = pages["phone"]
    page.get_by_label("Message").fill(MESSAGE)
    page.get_by_role("button", name="Send").tap()
    expect(page.locator("#chat li.user")).to_have_text(MESSAGE)
    expect(page.locator("#chat li").last).to_contain_text(re.compile(r"\d+ tokens in"))
    assert page.locator("#chat .answer").text_content() and not page.locator("img").count()
    page.get_by_label("Message").fill("x" * 300)
    page.keyboard.press("Enter")
    expect(page.locator("#chat .failure")).to_contain_text("prompt is too long")


def test_each_model_has_its_own_view(fleet, pages):
    router, page = fleet.services[0], pages["desktop"]
    first_id, _, second_id = (router.entry(worker)["id"] for worker in fleet.alive("worker"))
    router.generate(model="second", input_ids=[5], sampling_params={"max_new_tokens": 2})
    for model, shown, hidden in (("second", second_id, first_id), (MODEL, first_id, second_id)):
        page.get_by_role("button", name=model).click()
        expect(page.locator("#members")).to_contain_text(shown)
        expect(page.locator("#members")).not_to_contain_text(hidden)
        expect(page.locator("#experts .note")).to_contain_text(
            "no experts" if model == "second" else "decode", ignore_case=True
        )
    counted = re.findall(
        r'^sglang:generation_tokens_total{model_name="second".* (.*)', router.http.get("/metrics").text, re.M
    )
    assert counted == ["2.0"]


def test_the_page_follows_the_fleet_while_workers_are_killed(fleet, pages, tmp_path):
    router, (lost, other), enough = fleet.services[0], fleet.alive("worker")[:2], threading.Event()
    lost_id, other_id = (router.entry(worker)["id"] for worker in (lost, other))

    def keep_generating(index):
        while not enough.is_set():
            router.generate(input_ids=[5 + index] * 40, sampling_params={"max_new_tokens": 200, "ignore_eos": True})

    with ThreadPoolExecutor(8) as pool:
        clients = pool.map(keep_generating, range(8))
        try:
            for page in pages.values():
                expect(page.locator("#members tr", has_text=lost_id)).to_contain_text(f"serving{VERSION}")
                expect(tile(page, "Running")).to_have_text(re.compile("[1-8]"))
            eventually(lambda: router.entry(lost)["in_flight"] > 1)
            lost.kill()
            for name, page in pages.items():
                expect(page.locator("#events li", has_text=f"Moved from {lost_id}")).to_contain_text(REQUEST_ID)
                expect(page.locator("#events")).to_contain_text(f"{lost_id} has left")
                expect(page.locator("#members")).not_to_contain_text(lost_id)
                expect(page.locator("#members tr", has_text=other_id)).to_contain_text("serving")
                expect(page.locator("#models button")).to_have_text([MODEL, "second"])
                expect(tile(page, "Output tok/s")).to_have_text(re.compile("^[1-9]"))
                expect(tile(page, "Cache hits")).to_have_text(re.compile("^[1-9]"))
                expect(page.locator("#experts .note")).to_contain_text("The busiest is layer")
                assert page.locator("#experts canvas").evaluate(HEAT_MAP_COLORS) > 8
                assert all(path.get_attribute("d") for path in page.locator(".chart path").all())
                assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
                assert not page.locator("img").count()
                page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
        finally:
            enough.set()
        list(clients)
    assert re.search(r"router: Load model=.* output_tokens_per_s=[1-9].* running=[1-8]", router.log)
    other.kill()
    expect(pages["desktop"].locator("#problem")).to_contain_text("no worker is serving")
    router.kill()
    expect(pages["desktop"].locator("#connection")).to_have_text("no answer from the router")
