"""What "agrees" means in 16 bits or fewer.

With our routes replayed in the float32 reference, our error is at most twice that of a plain torch forward pass at the
same precision. Our routes may differ from the reference's own only at near-ties.
"""

import base64

import numpy as np
import torch

from tests.support.large_references import turn_for
from tests.support.quantize import round_activations
from tests.support.reference import Reference

SCORED = {"return_logprob": True, "top_logprobs_num": 5}


def rows_of(meta, field):
    return np.frombuffer(base64.b64decode(meta[field], validate=True), "<i4").reshape(meta[f"{field}_shape"])


def routes_of(meta):
    return torch.tensor(rows_of(meta, "routed_experts")) if "routed_experts" in meta else None


class Judge:
    def __init__(self, model, device="cuda"):
        self.exact = Reference(model, torch.float32, device)
        self.plain = Reference(model, torch.bfloat16, device)
        round_activations(self.plain.model, model)
        torch.cuda.empty_cache()  # Drawing the checkpoint's weights took gigabytes, which other tests need.

    def check(self, prompts, answers):
        """`answers` come from /generate with `SCORED`."""
        with turn_for(max(map(len, prompts))):
            self._check(prompts, answers)

    def _check(self, prompts, answers):
        ours, plains = [], []
        for prompt, answer in zip(prompts, answers, strict=True):
            meta, inputs = answer["meta_info"], (prompt + answer["output_ids"])[:-1]
            routes = routes_of(meta)
            exact, plain = (reference.forward(inputs, routes) for reference in (self.exact, self.plain))
            chosen = [*meta.get("input_token_logprobs", [])[1:], *meta["output_token_logprobs"]]
            best = [*meta.get("input_top_logprobs", [])[1:], *meta["output_top_logprobs"]]
            rows = [[token, *others] for token, others in zip(chosen, best, strict=True)]
            ids = torch.tensor([[token_id for _, token_id, _ in row] for row in rows]).to(exact.logprobs.device)
            truth = exact.logprobs[-len(rows) :].gather(1, ids).cpu()
            ours.append(torch.tensor([[logprob for logprob, _, _ in row] for row in rows]) - truth)
            plains.append(plain.logprobs[-len(rows) :].gather(1, ids).cpu() - truth)
            for layer, logits in exact.router_logits.items():
                taken = logits.gather(1, routes[:, layer].long())
                shortfall = logits.topk(taken.shape[1]).values[:, -1] - taken.min(1).values
                # Two logits swap if each is off by half their gap.
                assert shortfall.max() <= 2 * 2 * (plain.router_logits[layer] - logits).abs().max()
        ours, plains = torch.cat(ours), torch.cat(plains)
        typical = [errors.square().mean().sqrt().item() for errors in (ours, plains)]
        worst = [errors.abs().max().item() for errors in (ours, plains)]
        print(f"logprob error, ours and plain torch's: rms {typical}, worst {worst}")
        assert typical[0] <= 2 * typical[1]
        assert worst[0] <= 2 * worst[1]
