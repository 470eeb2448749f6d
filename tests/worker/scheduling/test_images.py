"""The scheduling of images, with a stand-in for the ranks that checks each plan."""

import random
from array import array
from collections import deque

import pytest

from tests.support.simulated_executor import MODELS, settings_for
from trunkline.common.images import PromptImage
from trunkline.worker.scheduling import images as image_scheduling
from trunkline.worker.scheduling.cost_model import StepSize
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sequence import SequenceStatus
from trunkline.worker.scheduling.step_budget import StepTimer
from trunkline.worker.step import ImageLimits, StepResult

IMAGE_TOKEN, BLOCKS = 1, 3
# A token of one block is one unit of the cost model's `tower_work`.
LIMITS = {"token_id": IMAGE_TOKEN, "token_side": 1, "max_tokens": 128, "blocks": BLOCKS}
LIMITS |= {"token_flops": 6 * 10**9, "pair_flops": 0}


class Ranks:
    """An image's pixels are its name, which stands for its features too."""

    def __init__(self, model="full", cache_pages=8, whole_blocks=False, **flags):
        flags = {"context_length": 1024, "chunked_prefill_size": 200, "max_total_tokens": 4096} | flags
        settings, limits = (
            settings_for(**flags),
            ImageLimits(cache_pages=cache_pages, whole_blocks=whole_blocks, **LIMITS),
        )
        self.timer = StepTimer(settings)
        states = [state for state in MODELS[model] if state.name != "routed_experts"]
        layout = size_cache(states, 1 << 30, settings)
        self.scheduler = Scheduler(layout, settings, timer=self.timer, images=limits)
        self.requests, self.plans, self.encoded, self.finishes = [], [], [], {}
        self.asked, self._in_flight = [], deque()
        self._pages, self._tower, self._by_slot = {}, None, {}

    def submit(self, *parts, new_tokens=3, **options):
        """A part is a list of tokens, or an image's name and length."""
        ids, images = [], []
        for part in parts:
            if isinstance(part, tuple):
                images.append(PromptImage(len(ids), 1, part[1], part[0].encode()))
            ids += part if isinstance(part, list) else [IMAGE_TOKEN] * part[1]
        sizes = {"prompt_length": len(ids), "max_new_tokens": new_tokens, "images": tuple(images)}
        request = SequenceRequest(id=len(self.requests), packed_ids=array("i", ids).tobytes(), **sizes, **options)
        self.requests.append(request)
        self.scheduler.submit(request)
        return request.id

    def supply(self):
        while self.asked:
            key = self.asked.pop(0).key
            self.scheduler.images.take_pixels(key, key.digest)

    def advance(self):
        """Plans a step or retires one. False if there is nothing to do."""
        plan = self.scheduler.plan() if len(self._in_flight) < 2 else None
        self.asked += self.scheduler.images.take_requests()
        if plan:
            self._check(plan)
            self.plans.append(plan)
            self._in_flight.append(len(plan.decode_slots) + sum(chunk.samples for chunk in plan.chunks))
        elif self._in_flight:
            self.scheduler.retire(StepResult([7] * self._in_flight.popleft()))
        else:
            return False
        updates = self.scheduler.take_output().updates
        self.finishes |= {number: update.finish for number, update in updates.items() if update.finish}
        return True

    def run(self):
        while not self.scheduler.idle:
            assert self.advance() or self.asked, "there is work, but no step"
            self.supply()

    def drain(self):
        while self._in_flight:
            self.scheduler.retire(StepResult([7] * self._in_flight.popleft()))

    def prefilled_tokens(self):
        return sum(len(chunk.token_ids) for plan in self.plans for chunk in plan.chunks)

    def _check(self, plan):
        for chunk in plan.encoder_chunks:
            name, done = self._tower if chunk.start else (chunk.pixels, 0)
            assert name and chunk.start == done < chunk.stop <= BLOCKS * chunk.image.columns
            self._tower, is_whole = (name, chunk.stop), chunk.stop == BLOCKS * chunk.image.columns
            self._pages |= {page: is_whole and (name, index) for index, page in enumerate(chunk.image.pages)}
            self.encoded += [name.decode()] * is_whole
        self._by_slot |= {each.slot: each for each in self.scheduler.sequences() if each.status.name == "RUNNING"}
        for chunk in plan.chunks:
            end, images = chunk.start + len(chunk.token_ids), self._by_slot[chunk.slot].request.images
            touched = [image for image in images if image.start < end and chunk.start < image.end]
            assert chunk.token_ids
            for image, cached in zip(touched, chunk.images, strict=True):
                pages = range(-(-image.length // 64))
                assert [self._pages[page] for page in cached.pages] == [(image.digest, index) for index in pages]


def test_an_image_is_encoded_once_for_each_salt_until_the_cache_is_reset():
    ranks = Ranks()
    for text, salt in ((2, ""), (3, ""), (4, "other")):
        ranks.submit([text], ("a", 100), [5], cache_salt=salt)
        ranks.run()
    assert ranks.encoded == ["a", "a"]
    ranks.scheduler.reset_prefix_cache("new weights")
    ranks.submit([2], ("a", 100), [5])
    ranks.run()
    assert ranks.encoded == ["a"] * 3


def test_images_under_a_prefix_hit_are_not_fetched_and_other_images_miss():
    ranks, history = Ranks(cache_pages=2), [("a", 100), [2] * 20, ("b", 100), [3] * 20]
    ranks.submit(*history)
    ranks.run()
    ranks.submit(*history, ("c", 100), [4])
    ranks.run()
    assert ranks.encoded == ["a", "b", "c"]
    before = ranks.prefilled_tokens()
    ranks.submit(("d", 100), *history[1:])
    ranks.run()
    assert ranks.prefilled_tokens() == before + 240


def test_the_samples_of_a_prompt_share_its_prefill():
    ranks = Ranks(page_size=4)
    for _ in range(4):
        ranks.submit([2] * 9, ("a", 120), [3] * 4)
    ranks.run()
    assert ranks.encoded == ["a"] and ranks.prefilled_tokens() == 133 + 3


def test_others_run_while_pixels_are_awaited_and_nobody_is_preempted():
    ranks = Ranks(cache_pages=2)
    long = ranks.submit(("a", 100), [2], ("b", 100), [3])
    ranks.advance()
    ranks.supply()
    waiting, text = ranks.submit(("c", 10), [2]), ranks.submit([4] * 30)
    while ranks.advance():
        pass
    assert [*ranks.finishes] == [text] and [each.key.digest for each in ranks.asked] == [b"b"]
    ranks.run()
    assert [ranks.finishes[number].preemptions for number in (long, waiting)] == [0, 0]


def test_a_large_batch_mostly_stays_in_the_queue_and_holds_up_no_single_image():
    ranks = Ranks()
    for number in range(600):
        ranks.submit((str(number), 100), [2], request_key=7, request_size=600)
    ranks.advance()
    assert sum(each.status is SequenceStatus.WAITING_FOR_IMAGES for each in ranks.scheduler.sequences()) == 256
    single = ranks.submit(("single", 100), [2], request_key=8, request_size=1)
    ranks.run()
    assert len(ranks.finishes) == 601 and [*ranks.finishes].index(single) < 16


def test_pixels_that_one_sequence_could_not_get_are_asked_of_the_next():
    ranks = Ranks()
    first, second = (ranks.submit(("a", 10), [2], image_source=source) for source in "xy")
    ranks.advance()
    [request] = ranks.asked
    ranks.scheduler.images.take_pixels(ranks.asked.pop().key, b"")
    ranks.scheduler.abort(request.sequence_id)
    ranks.advance()
    assert (request.sequence_id, request.source, [each.source for each in ranks.asked]) == (first, "x", ["y"])
    ranks.run()
    assert ranks.finishes[second].kind == "length"


@pytest.mark.parametrize(("whole_blocks", "longest"), [(False, 32), (True, 128)])
def test_beside_decodes_the_tower_keeps_to_the_time_limit(whole_blocks, longest):
    ranks = Ranks(max_step_ms=50, whole_blocks=whole_blocks)
    ranks.timer.cost_model.seconds = lambda size: StepSize(*size).tower_work / 1000
    ranks.submit([2] * 5, new_tokens=60)
    ranks.advance()
    ranks.submit(("a", 128), [3])
    ranks.run()
    busy = [plan for plan in ranks.plans if plan.encoder_chunks]
    assert all(plan.decode_slots for plan in busy)
    assert max(chunk.stop - chunk.start for plan in busy for chunk in plan.encoder_chunks) == longest


@pytest.mark.parametrize("seed", range(12))
def test_random_schedules_end_and_read_only_their_own_images(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(image_scheduling, "_MOST_WAITING", [1, 2, 256][seed % 3])
    flags = {"max_total_tokens": rng.choice([1024, 4096]), "max_running_requests": rng.choice([1, 3, 8])}
    flags |= {"disable_radix_cache": rng.random() < 0.3, "chunked_prefill_size": rng.choice([17, 200])}
    ranks = Ranks(rng.choice([*MODELS]), rng.choice([2, 3, 8]), **flags)
    images = [(name, rng.choice([1, 30, 64, 65, 128])) for name in "abcdefg"]
    for _ in range(400):
        action = rng.random()
        if action < 0.06:
            parts = [rng.choice([*images, [2] * 9, [3] * 40]) for _ in range(rng.randint(1, 6))]
            ranks.submit(
                *parts, new_tokens=rng.randint(1, 30), priority=rng.choice([0, 0, 1]), request_key=rng.randrange(3)
            )
        elif action < 0.08 and ranks.requests:
            ranks.scheduler.abort(rng.choice(ranks.requests).id)
        elif action < 0.09:
            ranks.drain()
            ranks.scheduler.retract()
            ranks.scheduler.reset_prefix_cache(str(action))
        elif action < 0.3:
            ranks.supply()
        else:
            ranks.advance()
    ranks.run()
    assert ranks.encoded
