"""`/generate` on the trainer port, where it behaves as the patched SGLang that slime is written for."""

from dataclasses import replace
from typing import Any

from trunkline.common.captures import ROUTED_EXPERTS
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT
from trunkline.router.http.api.native.generate import NativeDialect, NativeReply
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import Parsed
from trunkline.router.log.sample import Sample
from trunkline.router.requests import limits
from trunkline.router.requests.types import Model, Prompt

_ASKS_FOR_SUPPORT = {"return_top_p_token_ids": True}


class _TrainerReply(NativeReply):
    def _take(self, sample: Sample) -> dict[str, Any]:
        output = super()._take(sample)
        # slime fails on routed experts that do not cover the prompt, as after an abort in the queue.
        if sample.finish_kind == FINISH_KIND_ABORT and not sample.output_ids:
            for name in (ROUTED_EXPERTS, f"{ROUTED_EXPERTS}_shape"):
                output["meta_info"].pop(name, None)
        return output


class TrainerDialect(NativeDialect):
    reply_type = _TrainerReply

    def parse(self, body: Field, model: Model) -> Parsed:
        given = body["sampling_params"]
        asks = [*map(_pop_support_request, given.items(limits.SAMPLES) if given.is_list else [given])]
        request, reply = super().parse(body, model)
        pairs = zip(request.prompts, asks * (len(request.prompts) // len(asks)), strict=True)
        prompts = [_for_trainer(prompt, wants, body["logprobs_mode"]) for prompt, wants in pairs]
        return replace(request, prompts=prompts), reply


def _pop_support_request(sampling: Field) -> bool:
    """Any other `custom_params` stay, to be refused."""
    asks = sampling["custom_params"].value == _ASKS_FOR_SUPPORT
    if asks:
        del sampling.value["custom_params"]
    return asks


def _for_trainer(prompt: Prompt, with_support: bool, mode: Field) -> Prompt:
    if with_support and (prompt.logprobs is None or mode.value == "raw"):
        mode.refuse("must be sampled or left out, and return_logprob true, for return_top_p_token_ids")
    if prompt.logprobs is None:
        return prompt
    # A trainer divides its logits by the temperature, and would take raw logprobs for a change of policy.
    is_tempered = not mode.is_set and prompt.decoding.sampling.temperature not in (0, 1)
    as_sampled = prompt.logprobs.as_sampled or with_support or is_tempered
    return replace(prompt, logprobs=replace(prompt.logprobs, as_sampled=as_sampled, with_support=with_support))
