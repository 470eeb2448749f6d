"""Pages held for a transfer. The simulated executor fails on any page that holds another prefix's state."""

import random

import pytest

from tests.support.simulated_executor import MODELS, POISON, fingerprints, routes, undisturbed
from tests.worker.scheduling import harness as plain
from trunkline.worker.scheduling.messages import Filled


class Harness(plain.Harness):
    """Notes what each sequence was told of its hold."""

    def __init__(self, *arguments, **flags):
        super().__init__(*arguments, **flags)
        take_output = self.scheduler.take_output

        def take_and_note():
            output = take_output()
            for sequence_id, update in output.updates.items():
                self.logs[sequence_id].held = update.held or self.logs[sequence_id].held
            return output

        self.scheduler.take_output = take_and_note

    def submit(self, *arguments, **options):
        log = super().submit(*arguments, **options)
        log.held = None
        return log

    def advance(self, overlap=True):
        if not self.in_flight:
            if not (plan := self.scheduler.plan()):
                assert not self.scheduler.load().running, "there is work, but no step"
                return self._collect()
            self.plans.append(plan)
            self.executor.forward([plan])
            self.in_flight.append(self.executor.sample(None))
            return self._collect()
        return super().advance(overlap)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(1, POISON), k=length)


def prefix_of(harness, prompt):
    return prompt[: harness.layout.page_sizes.align(len(prompt) - 1)]


def held(harness, log):
    while not (log.held or log.finish):
        harness.advance()
    return log.held


def copy_state(sender, computed, receiver, empty):
    for index, pool in enumerate(receiver.layout.pools):
        (their_first, theirs), (first, ours) = computed.tables[index], empty.tables[index]
        for number, page in enumerate(ours, first):
            if pool.name == "recurrent" or number * pool.page_tokens >= empty.start:
                source = theirs[number - their_first]
                cells = {key[2]: value for key, value in sender.executor.memory.items() if key[:2] == (index, source)}
                receiver.executor.memory |= {(index, page, row): value for row, value in cells.items()}
                if index == 0:
                    for name, pages in receiver.scheduler.host_pages.items():
                        pages[page] = sender.scheduler.host_pages[name][source]


def transfer(sender, receiver, prefix, weights_id=""):
    computed, empty = sender.submit(prefix, 0, hold="computed"), receiver.submit(prefix, 0, hold="empty")
    copy_state(sender, held(sender, computed), receiver, held(receiver, empty))
    sender.scheduler.end_hold(computed.request.id)
    receiver.scheduler.end_hold(empty.request.id, weights_id)
    return empty.held.start


@pytest.mark.parametrize("model", MODELS)
def test_a_transferred_prefix_is_hit_and_then_extended(model):
    sender, receiver, prompt, start = Harness(model), Harness(model), prompt_of(200), 0
    for length in (101, 200):
        prefix = prefix_of(receiver, prompt[:length])
        assert transfer(sender, receiver, prefix) == start
        log, start = receiver.run(prompt[:length], 1, routed_experts_start=0), len(prefix)
        assert log.cached_tokens == len(prefix) and log.tokens == undisturbed(prompt[:length], length + 1)
        assert log.rows == b"".join(map(routes, fingerprints(prompt[:length])[1:]))
    sender.drain()


@pytest.mark.parametrize("weights_id", [None, "others"])
def test_pages_that_are_unfilled_or_of_other_weights_are_freed(weights_id):
    receiver, prompt = Harness("everything"), prompt_of(100)
    transfer(Harness("everything"), receiver, prefix_of(receiver, prompt), weights_id)
    assert all(pool.free == pool.total for pool in receiver.pools.values())
    assert receiver.run(prompt, 4).cached_tokens == 0


def test_a_flush_forgets_pages_that_are_being_filled():
    receiver = Harness()
    hold = receiver.submit(prompt_of(96), 0, hold="empty")
    held(receiver, hold)
    receiver.scheduler.forget_prefixes("")
    assert receiver.run(prompt_of(100), 4, filled=Filled(hold.request.id, "")).cached_tokens == 0


def test_an_earlier_transfer_that_waits_for_room_does_not_evict_a_filled_prefix():
    sender, receiver, prompt = Harness(), Harness(max_total_tokens=256), prompt_of(201)
    empty = receiver.submit(prompt[:200], 0, hold="empty")
    held(receiver, empty)
    rival = receiver.submit(prompt_of(200, 1), 0, hold="empty")
    copy_state(sender, held(sender, sender.submit(prompt[:200], 0, hold="computed")), receiver, empty.held)
    log = receiver.submit(prompt, 4, filled=Filled(empty.request.id, ""))
    held(receiver, rival)
    assert log.finish and log.cached_tokens == 200


def test_a_prefix_computed_across_a_change_of_weights_says_so():
    sender = Harness()
    log = sender.submit(prompt_of(200), 0, hold="computed")
    sender.advance(overlap=False)
    sender.retire()
    sender.scheduler.forget_prefixes("new")
    assert held(sender, log).weights_id is None


def test_a_sequence_rests_until_a_hold_leaves_it_room():
    harness = Harness(max_total_tokens=256)
    hold = harness.submit(prompt_of(200), 0, hold="empty")
    held(harness, hold)
    log = harness.submit(prompt_of(100, 1), 4)
    harness.advance()
    assert not harness.scheduler.flush() and not harness.plans
    harness.scheduler.end_hold(hold.request.id)
    harness.drain()
    assert log.tokens == undisturbed(prompt_of(100, 1), 104)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(6))
def test_transfers_among_preemptions(model, seed):
    rng, flags = random.Random(seed), {"max_total_tokens": 288, "max_running_requests": 4}
    sender, receiver, pulls, logs = Harness(model, **flags), Harness(model, **flags), [], []

    def finish(pull, is_filled):
        pulls.remove(pull)
        prompt, computed, empty = pull
        sender.scheduler.end_hold(computed.request.id)
        if empty:
            if is_filled:
                copy_state(sender, computed.held, receiver, empty.held)
            receiver.scheduler.end_hold(empty.request.id, "" if is_filled else None)
        logs.append((prompt, receiver.submit(prompt, 60, priority=rng.randrange(2))))

    while len(logs) < 20 or pulls:
        if len(logs) < 20 and rng.random() < 0.05:
            prompt = prompt_of(rng.choice([0, 48]), rng.randrange(2)) + prompt_of(rng.randrange(30, 90), rng.random())
            pulls.append([prompt, sender.submit(prefix_of(sender, prompt), 0, hold="computed"), None])
        rng.choice([sender, receiver]).advance()
        for pull in list(pulls):
            prompt, computed, empty = pull
            if rng.random() < 0.001:
                finish(pull, False)
            elif computed.held and not empty:
                pull[2] = receiver.submit(prefix_of(receiver, prompt), 0, hold="empty", priority=rng.randrange(2))
            elif empty and empty.held and rng.random() < 0.2:
                finish(pull, True)
    sender.drain()
    receiver.drain()
    assert all(log.tokens == undisturbed(prompt, len(prompt) + 60) for prompt, log in logs)
    assert any(log.cached_tokens > 48 for _, log in logs) and receiver.scheduler.load().preemptions
