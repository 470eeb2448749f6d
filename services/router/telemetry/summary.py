"""A finished generation request, as the fields of its log line and as the attributes of its span."""

from typing import Any

from trunkline.common.rpc.worker_pb2 import FINISH_KIND_LENGTH, FINISH_KIND_STOP
from trunkline.router.log.sample import Sample
from trunkline.router.requests.types import GenerationRequest
from trunkline.router.telemetry.record import RequestRecord

_FINISH_REASONS = {FINISH_KIND_STOP: "stop", FINISH_KIND_LENGTH: "length"}


def finish_reason(sample: Sample) -> str:
    return _FINISH_REASONS.get(sample.end.finish.kind, "abort") if sample.end else "abort"


def generation_fields(record: RequestRecord, now: float) -> dict[str, Any]:
    """With several samples, a phase lasts until the last of them has left it. Each prompt is counted once."""
    prompt_tokens = cached_tokens = output_tokens = 0
    by_tier: dict[str, int] = {}
    left_queue = left_prefill = ended = record.admitted_at
    for sample in record.samples:
        if sample.sample_index == 0:
            prompt_tokens += sample.prompt.length
            cached_tokens += sample.cached_tokens
            for tier, tokens in sample.cached_by_tier.items():
                if tier != "device":
                    by_tier[f"cached_{tier}"] = by_tier.get(f"cached_{tier}", 0) + tokens
        output_tokens += len(sample.output_ids)
        own_end = sample.ended_at or now
        own_start = own_end if sample.queue_seconds is None else record.admitted_at + sample.queue_seconds
        left_queue = max(left_queue, own_start)
        left_prefill = max(left_prefill, left_queue, sample.first_token_at or own_end)
        ended = max(ended, left_prefill, own_end)
    fields = {
        "model": record.model_name,
        "finish": finish_reason(record.samples[0]),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        **by_tier,
        "output_tokens": output_tokens,
        "queue_ms": round((left_queue - record.admitted_at) * 1e3),
        "prefill_ms": round((left_prefill - left_queue) * 1e3),
        "decode_ms": round((ended - left_prefill) * 1e3),
        "worker": record.samples[0].worker_id or "",
    }
    if len(record.samples) > 1:
        fields["samples"] = len(record.samples)
    if record.failovers:
        fields["failovers"] = record.failovers
    return fields


def genai_attributes(record: RequestRecord, request: GenerationRequest, fields: dict[str, Any]) -> dict[str, Any]:
    """OpenTelemetry's GenAI conventions, and the `gen_ai.latency` names that SGLang and vLLM add to them."""
    prompt = record.samples[0].prompt
    sampling, first_token_at = prompt.params.decoding.sampling, record.samples[0].first_token_at
    attributes = {
        "gen_ai.operation.name": "chat" if prompt.params.is_chat else "text_completion",
        "gen_ai.provider.name": "trunkline",
        "gen_ai.request.model": request.model_name or record.model_name,
        "gen_ai.request.max_tokens": prompt.max_new_tokens,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.choice.count": request.n,
        "gen_ai.response.id": request.id,
        "gen_ai.response.model": record.model_name,
        "gen_ai.response.finish_reasons": [finish_reason(sample) for sample in record.samples],
        "gen_ai.usage.input_tokens": fields["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": fields["cached_tokens"],
        "gen_ai.usage.output_tokens": fields["output_tokens"],
        "gen_ai.latency.time_in_queue": fields["queue_ms"] / 1e3,
        "gen_ai.latency.time_in_model_prefill": fields["prefill_ms"] / 1e3,
        "gen_ai.latency.time_in_model_decode": fields["decode_ms"] / 1e3,
        "gen_ai.latency.e2e": fields["total_ms"] / 1e3,
        "trunkline.failovers": record.failovers,
    }
    if first_token_at:
        attributes["gen_ai.latency.time_to_first_token"] = first_token_at - record.arrived_at
    return attributes
