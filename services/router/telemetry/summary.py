"""A finished request, as the fields of its log line and as the attributes of its span."""

from typing import Any

from trunkline.common.rpc.worker_pb2 import FINISH_KIND_LENGTH, FINISH_KIND_STOP
from trunkline.router.requests.types import GenerationRequest
from trunkline.router.telemetry.record import RequestRecord

_FINISH_REASONS: dict[int, str] = {FINISH_KIND_STOP: "stop", FINISH_KIND_LENGTH: "length"}


def log_fields(record: RequestRecord) -> dict[str, Any]:
    fields = {"id": record.id, "method": record.method, "route": record.route, "status": record.status}
    if record.outcomes:
        _add_generation_fields(record, fields)
    fields["total_ms"] = round((record.ended_at - record.arrived_at) * 1e3)
    if record.error:
        fields["error"] = record.error
    if record.span:
        fields["trace_id"] = record.span.trace_id
    return fields


def _add_generation_fields(record: RequestRecord, fields: dict[str, Any]) -> None:
    """With several samples, a phase lasts until the last of them has left it. Each prompt is counted once."""
    outcomes, admitted_at = record.outcomes, record.admitted_at
    fields["model"] = record.model_name
    if record.loras:
        fields["lora"] = record.loras
    fields["finish"] = _FINISH_REASONS.get(outcomes[0].finish_kind, "abort")
    fields["prompt_tokens"] = fields["cached_tokens"] = output_tokens = 0
    left_queue = left_prefill = ended = admitted_at
    for each in outcomes:
        if each.sample_index == 0:
            fields["prompt_tokens"] += each.prompt_tokens
            fields["cached_tokens"] += each.cached_tokens
            for tier, tokens in each.cached_by_tier.items():
                if tier != "device":
                    fields[f"cached_{tier}"] = fields.get(f"cached_{tier}", 0) + tokens
        output_tokens += each.output_tokens
        left_queue = max(left_queue, each.ended_at if each.queue_seconds is None else admitted_at + each.queue_seconds)
        left_prefill = max(left_prefill, left_queue, each.first_token_at or each.ended_at)
        ended = max(ended, left_prefill, each.ended_at)
    fields["output_tokens"] = output_tokens
    fields["queue_ms"] = round((left_queue - admitted_at) * 1e3)
    fields["prefill_ms"] = round((left_prefill - left_queue) * 1e3)
    fields["decode_ms"] = round((ended - left_prefill) * 1e3)
    fields["worker"] = outcomes[0].worker_id or ""
    if len(outcomes) > 1:
        fields["samples"] = len(outcomes)
    if record.failovers:
        fields["failovers"] = record.failovers
    if record.rid != record.id:
        fields["rid"] = record.rid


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
        "gen_ai.response.finish_reasons": [_FINISH_REASONS.get(each.finish_kind, "abort") for each in record.outcomes],
        "gen_ai.usage.input_tokens": fields["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": fields["cached_tokens"],
        "gen_ai.usage.output_tokens": fields["output_tokens"],
        "gen_ai.latency.time_in_queue": fields["queue_ms"] / 1e3,
        "gen_ai.latency.time_in_model_prefill": fields["prefill_ms"] / 1e3,
        "gen_ai.latency.time_in_model_decode": fields["decode_ms"] / 1e3,
        "gen_ai.latency.e2e": fields["total_ms"] / 1e3,
        "trunkline.failovers": record.failovers,
    }
    if record.loras:
        attributes["trunkline.lora"] = record.loras
    if first_token_at:
        attributes["gen_ai.latency.time_to_first_token"] = first_token_at - record.arrived_at
    return attributes
