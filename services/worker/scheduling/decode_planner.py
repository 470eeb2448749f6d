"""A step's decodes, with or without drafts. Each function returns None, and changes nothing, if pages are short."""

from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.microbatches import Microbatches
from trunkline.worker.scheduling.output_processor import Step
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.step import StepPlan


def plan_decodes(number: int, decodes: list[Sequence], cache: KVCacheManager) -> Step | None:
    page_size = cache.page_sizes.tokens_per_hash
    growing = [(each, each.num_scheduled + 1) for each in decodes if each.num_scheduled % page_size == 0]
    if growing and not cache.has_room(growing):
        return None
    step = Step(number, StepPlan(decode_slots=[sequence.slot for sequence in decodes]), decodes)
    for sequence, end in growing:
        cache.grow(sequence, end, step.plan)
    for sequence in decodes:
        sequence.num_scheduled += 1
        sequence.last_step = number
    return step


def plan_drafts(
    number: int, decodes: list[Sequence], drafts: int, cache: KVCacheManager, microbatches: Microbatches | None
) -> Step | None:
    counts = [min(drafts, cache.draft_end(sequence) - sequence.num_scheduled - 1) for sequence in decodes]
    work = [(sequence, sequence.num_scheduled + 1 + count) for sequence, count in zip(decodes, counts, strict=True)]
    if microbatches:
        work = [(sequence, microbatches.pages_end(sequence, end)) for sequence, end in work]
    if not (any(counts) and cache.has_room(work)):
        return None
    plan = StepPlan(decode_slots=[sequence.slot for sequence in decodes], drafts=counts)
    for (sequence, end), count in zip(work, counts, strict=True):
        cache.grow(sequence, end, plan)
        sequence.num_scheduled, sequence.last_step = sequence.num_scheduled + 1 + count, number
        sequence.num_drafts_in_flight += count
    return Step(number, plan, decodes)
