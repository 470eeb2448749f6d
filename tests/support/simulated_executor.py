"""A `RankModel` with no weights, which knows what every page really holds.

The state that a token leaves is a fingerprint of the whole prefix up to it. Each step reads its state back through the
page tables and asserts that it is the right one, so a page that was freed, shared or restored wrongly fails at once.
Tokens, logprobs and routed experts derive from the fingerprint: `undisturbed` gives them with no cache at all.
"""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from trunkline.common.captures import CAPTURES, ROUTED_EXPERTS
from trunkline.common.settings import Settings
from trunkline.worker.layout import RankInfo
from trunkline.worker.state import PagedState, RecurrentState
from trunkline.worker.step import DraftOutcome, LogprobArrays, ModelMetadata, StepPlan, StepResult

VOCAB_SIZE = 50
POISON = 49  # Never drawn. A sequence that ends with it has logits that are not finite.


def paged(name, **details):
    return PagedState(name=name, shape=(4,), dtype="float32", value_bytes=4, **details)


ROUTES = PagedState(name=ROUTED_EXPERTS, shape=(2, 2), dtype="uint8", value_bytes=1, on_host=True)
RECURRENT = RecurrentState(name="delta", shape=(64,), dtype="float32", value_bytes=4)
MODELS = {
    "full": [paged("kv"), ROUTES],
    "window": [paged("near", window=7), paged("kv"), ROUTES],
    "compressed": [
        paged("near", window=9),
        paged("inputs", window=4),
        paged("by_2", compress_ratio=2),
        paged("by_8", compress_ratio=8),
        ROUTES,
    ],
    "hybrid": [RECURRENT, paged("kv"), ROUTES],
    "everything": [RECURRENT, paged("near", window=6, compress_ratio=2), paged("by_3", compress_ratio=3), ROUTES],
}


def settings_for(**flags):
    defaults = {"context_length": 256, "max_running_requests": 8, "chunked_prefill_size": 64, "page_size": 4}
    return Settings(**{**defaults, "max_total_tokens": 4096, "skip_tokenizer_init": True, **flags})


def fingerprints(tokens):
    """The i-th covers the first i tokens."""
    prints = [0]
    for token in tokens:
        prints.append(hash((prints[-1], token)))
    return prints


def draw(fingerprint, seed):
    return hash((fingerprint, seed)) % POISON


def logprob(fingerprint, token):
    return -(hash((fingerprint, token, 1)) % 1024) / 64


def routes(fingerprint):
    return (fingerprint % 2**32).to_bytes(4, "little")


def undisturbed(tokens, max_length, seed=0, stop_ids=()):
    """`tokens` and what follows them."""
    tokens, fingerprint = list(tokens), fingerprints(tokens)[-1]
    while len(tokens) < max_length and tokens[-1] != POISON:
        tokens.append(draw(fingerprint, seed))
        fingerprint = hash((fingerprint, tokens[-1]))
        if tokens[-1] in stop_ids:
            break
    return tokens


@dataclass
class Slot:
    admission: object
    tokens: list
    prints: list
    length: int | None = None
    tables: dict = field(default_factory=dict)  # By (pool, index).


@dataclass
class Pending:
    """Computes as late as it can, like a GPU that is behind."""

    executor: object
    plan: object
    masks: object

    def is_done(self):
        return False

    def result(self):
        return self.executor.run(self.plan, self.masks)


class SimulatedExecutor:
    def __init__(self, states, settings, budget=1 << 30, rank_info=None):
        self.states, self.settings, self.budget, self.rank_info = states, settings, budget, rank_info or RankInfo()
        self.metadata = ModelMetadata("simulated", ("Simulated",), VOCAB_SIZE, (0,), {"top_p": 0.5}, 123, experts=256)
        if ROUTES in states:
            self.metadata.captures[ROUTED_EXPERTS] = replace(CAPTURES[ROUTED_EXPERTS], shape=(2, 2), dtype="uint8")
        self.kernel_choices = {"attention": "simulated"}
        self.slots = {}
        self.memory = {}  # By (pool, page, row).
        self.computed_tokens = 0
        self.rounding = (
            None  # If a random.Random: it flips near-ties, so routes differ each time that they are computed.
        )

    def cache_budget(self):
        return self.budget

    def allocate(self, pools):
        self.pools = pools

    def forward(self, plans):
        assert len(plans) == self.settings.attn_dp_size and any(plan != StepPlan() for plan in plans)
        self.unsampled = plans[self.rank_info.attention_group]

    def sample(self, masks):
        return Pending(self, self.__dict__.pop("unsampled"), masks)

    def start_profiler(self, path, **options):
        return lambda: path.write_text("trace")

    def run(self, plan, masks):
        if plan == StepPlan():
            return StepResult([])
        self._prepare(plan)
        for slot, given in zip(map(self.slots.get, plan.decode_slots), plan.decode_inputs, strict=False):
            assert (given.token, given.position) == (slot.tokens[-1], slot.length)
        if plan.drafts:
            return self._run_drafts(plan, masks)
        spans = [(slot, self.slots[slot].length, self.slots[slot].length + 1) for slot in plan.decode_slots]
        spans += [(chunk.slot, chunk.start, chunk.start + len(chunk.token_ids)) for chunk in plan.chunks]
        assert len({slot for slot, _, _ in spans}) == len(spans) > 0
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= self.settings.chunked_prefill_size
        assert {admission.slot for admission in plan.admissions} <= {chunk.slot for chunk in plan.chunks}
        for slot, start, end in spans:
            assert start < end <= self.settings.context_length and self.slots[slot].length in (None, start)
            self._write(self.slots[slot], start, end)
        for slot, start, end in spans:
            self._read(self.slots[slot], start, end)
        self.computed_tokens += sum(end - start for _, start, end in spans)

        given = {(chunk.slot, position): row for chunk in plan.chunks for position, row in _replayed(chunk)}
        places = [(slot, position) for slot, start, end in spans for position in range(start, end)]
        rows = b"".join(self._route(*place, given.get(place)) for place in places)
        result = StepResult([], captured={ROUTED_EXPERTS: np.frombuffer(rows, np.uint8).reshape(-1, 2, 2)})
        for chunk in plan.chunks:
            slot = self.slots[chunk.slot]
            assert chunk.token_ids == slot.tokens[chunk.start : slot.length]
            if chunk.logprob_ids:
                prints = slot.prints[chunk.start + chunk.logprob_offset + 1 : slot.length + 1]
                result.prompt_logprobs[chunk.slot] = _scores(slot, prints[: len(chunk.logprob_ids)], chunk.logprob_ids)
        for slot in plan.decode_slots + [chunk.slot for chunk in plan.chunks if chunk.samples]:
            self._sample(slot, result, masks)
        return result

    def _run_drafts(self, plan, masks):
        """Any number of a sequence's drafts are right, and the others leave wrong rows behind."""
        assert not (plan.chunks and plan.decode_inputs) and len(plan.drafts) == len(plan.decode_slots)
        total, rows = StepResult([]), []
        for index, allowed in zip(plan.decode_slots, plan.drafts, strict=True):
            slot = self.slots[index]
            end, accepted = slot.length + 1 + allowed, min(allowed, hash((slot.prints[-1], self.computed_tokens)) % 5)
            assert end <= self.settings.context_length
            steps = [self.run(StepPlan(decode_slots=[index]), masks) for _ in range(1 + accepted)]
            wrong = Slot(None, [], [None] * (end + 1), tables=slot.tables)
            self.memory.update(self._cells(wrong, slot.length, end, reading=False))
            total.tokens += [step.tokens[0] for step in steps]
            total.drafts.append(DraftOutcome(allowed, accepted))
            rows += [step.captured[ROUTED_EXPERTS] for step in steps]
            if slot.admission.logprobs is not None:
                total.sample_logprobs[index] = _scores(
                    slot, slot.prints[-2 - accepted : -1], slot.tokens[-1 - accepted :]
                )
        if plan.chunks:
            prompts = self.run(StepPlan(chunks=plan.chunks), masks)
            total.tokens += prompts.tokens
            total.sample_logprobs |= prompts.sample_logprobs
            total.prompt_logprobs = prompts.prompt_logprobs
            rows.append(prompts.captured[ROUTED_EXPERTS])
        total.captured[ROUTED_EXPERTS] = np.concatenate(rows)
        return total

    def routes_behind_cache(self, slot, start, end):
        return b"".join(self.memory[self._route_cell(slot, position)] for position in range(start, end))

    def _route(self, slot, position, given):
        row = routes(self.slots[slot].prints[position + 1])
        if self.rounding and self.rounding.random() < 0.1:
            row = self.rounding.randbytes(4)
        self.memory[self._route_cell(slot, position)] = given or row
        return given or row

    def _route_cell(self, slot, position):
        page, row = divmod(position, self.pools[0].page_tokens)
        return ROUTED_EXPERTS, self.slots[slot].tables.get((0, page)), row

    def _prepare(self, plan):
        for admission in plan.admissions:
            assert 0 <= admission.slot < self.settings.max_running_requests
            self.slots[admission.slot] = Slot(admission, list(admission.token_ids), fingerprints(admission.token_ids))
        for write in plan.page_writes:
            pool = self.pools[write.pool]
            assert (write.index + len(write.pages) - 1) * pool.page_tokens < self.settings.context_length
            for index, page in enumerate(write.pages, write.index):
                assert 0 < page < pool.pages
                self.slots[write.slot].tables[write.pool, index] = page
        for copy in plan.page_copies:
            assert 0 < copy.target < self.pools[copy.pool].pages
            block = 0 if copy.source is None else self.memory[copy.pool, copy.source, 0]
            self.memory[copy.pool, copy.target, 0] = block

    def _cells(self, slot, start, end, reading):
        """Each paged row that the tokens from `start` to `end` write or read, with the value that belongs there."""
        for index, pool in enumerate(self.pools):
            for entry in pool.entries:
                if isinstance(entry, PagedState) and not entry.on_host:
                    first = max(0, start - (entry.window or start + 1) + 1) if reading else start
                    for position in range(first, end):
                        if (position + 1) % entry.compress_ratio == 0:
                            page, row = divmod(position, pool.page_tokens)
                            yield (index, slot.tables[index, page], (entry.name, row)), slot.prints[position + 1]

    def _write(self, slot, start, end):
        self.memory.update(self._cells(slot, start, end, reading=False))
        for index, pool in enumerate(self.pools):
            if isinstance(pool.entries[0], RecurrentState):
                cell = (index, slot.tables[index, 0], 0)
                assert self.memory[cell] == slot.prints[start], "the recurrent state is not this prefix's"
                self.memory[cell] = slot.prints[end]
        slot.length = end

    def _read(self, slot, start, end):
        for cell, expected in self._cells(slot, start, end, reading=True):
            assert self.memory[cell] == expected, f"{cell} holds another prefix's row"

    def _sample(self, index, result, masks):
        slot = self.slots[index]
        assert slot.length == len(slot.tokens)
        token = -1 if slot.tokens[-1] in (POISON, -1) else draw(slot.prints[-1], slot.admission.sampling.seed)
        if slot.admission.sampling.constrained:
            row = np.frombuffer(masks.words, np.uint8).reshape(len(masks.slots), -1)[masks.slots.index(index)]
            allowed = np.flatnonzero(np.unpackbits(row, bitorder="little"))
            token = int(allowed[token % len(allowed)])
        result.tokens.append(token)
        if slot.admission.logprobs is not None:
            result.sample_logprobs[index] = _scores(slot, slot.prints[-1:], [token])
        slot.tokens.append(token)
        slot.prints.append(hash((slot.prints[-1], token)))


def _replayed(chunk):
    if not (run := chunk.replayed.get(ROUTED_EXPERTS)):
        return []
    assert (
        chunk.start <= run.start <= chunk.start + len(chunk.token_ids) - run.count and len(run.values) == 4 * run.count
    )
    return [(run.start + row, run.values[4 * row : 4 * row + 4]) for row in range(run.count)]


def _scores(slot, prints, tokens):
    options = slot.admission.logprobs

    def table(ids):
        return np.array([[logprob(fingerprint, token) for token in ids] for fingerprint in prints], np.float32)

    chosen = np.array([logprob(*pair) for pair in zip(prints, tokens, strict=True)], np.float32)
    top_ids = np.tile(np.arange(options.top_count), (len(tokens), 1))
    return LogprobArrays(chosen, top_ids, table(range(options.top_count)), table(options.probe_ids))
