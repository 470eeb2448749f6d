"""transformers' answers, to compare ours with."""

import contextlib
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_ONLY_MULTIMODAL = ("kimi_k25", "glm5_next", "minimax_m3_vl", "muse_spark", "qwen3_vl_moe")

# transformers leaves these norms at 1e-6. The engines that the publisher supports use the config's epsilon.
_CONFIG_EPSILON_IN_LATENTS = ("glm_moe_dsa", "glm4_moe_lite")


class Forward(NamedTuple):
    logprobs: torch.Tensor  # [positions, vocabulary]: row i scores the token at position i + 1.
    routes: torch.Tensor | None  # [positions, layers, top_k], best first. Dense layers hold 0.
    router_logits: dict  # By layer: [positions, experts]. For DeepSeek, what ranks the experts in their place.
    indexer_topk: list  # For each indexer: [positions, up to index_topk], best first.


def _own_scores(router, logits):
    """DeepSeek and MiniMax score each expert by itself. None for a softmax router."""
    if hasattr(router, "routed_scaling_factor") or type(router).__name__.startswith("MiniMax"):
        return getattr(router, "score_fn", torch.sigmoid)(logits)
    return None


def _merits(router, inputs, scores, ids):
    if hasattr(router, "tid2eid"):
        return torch.zeros_like(scores).scatter(1, ids, 1)
    return scores + (router.e_score_correction_bias if len(inputs) == 1 else inputs[1])


def _selected_positions(rows):
    """In transformers 5.17, Qwen3.8-Flash-Next's indexer returns an attention mask: boolean, or 0 where it attends."""
    if rows.dtype != torch.bool and not rows.is_floating_point():
        return rows
    [attends] = rows if rows.dtype == torch.bool else rows == 0
    return torch.where(attends, torch.arange(attends.shape[-1]), -1)


def _keep_on_cpu(module, device):
    def moved(values, target):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(target), values)

    module.cpu().register_forward_pre_hook(lambda _, *inputs: moved(inputs, "cpu"), with_kwargs=True)
    module.register_forward_hook(lambda _, __, output: moved(output, device))


def auto_class(config):
    return AutoModelForImageTextToText if config.model_type in _ONLY_MULTIMODAL else AutoModelForCausalLM


class Reference:
    def __init__(self, model, dtype=torch.float32, device="cpu"):
        auto = auto_class(AutoConfig.from_pretrained(model))
        self.model = auto.from_pretrained(model, dtype=dtype).to(device).eval()
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length.
        if self.model.config.model_type in _CONFIG_EPSILON_IN_LATENTS:
            for name, module in self.model.named_modules():
                if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
                    module.variance_epsilon = self.model.config.rms_norm_eps
        for module in self.model.modules():
            # In transformers 5.17 it waits for the device once for each token, which is slow on a GPU that tests share.
            if type(module).__name__ == "Qwen4ExpTextQSAIndexer":
                _keep_on_cpu(module, device)
        self._routers = {
            int(name.partition("layers.")[2].split(".")[0]): module
            for name, module in self.model.named_modules()
            if type(module).__name__.endswith("Router")
        }
        self.has_experts = bool(self._routers)
        self.has_indexer = any(name.endswith(".indexer") for name, _ in self.model.named_modules())

    def selections(self, token_ids):
        """As `indexer_topk`: [positions, indexers, top_k], rising and ending in -1. Groups are given by number."""
        config, layers = self.model.config.get_text_config(), []
        if top_k := getattr(config, "index_topk_blocks", 0):  # Each head's blocks, side by side.
            by_head = torch.stack([rows.flatten(0, -3) for rows in self.forward(token_ids).indexer_topk])
            padded = [sorted(set(row) - {-1}) + [-1] * top_k for row in by_head.flatten(0, 2).tolist()]
            return torch.tensor([row[:top_k] for row in padded]).unflatten(0, by_head.shape[:3]).permute(2, 0, 1, 3)
        group = getattr(config, "index_kpool", getattr(config, "indexer_compress_ratio", 1))
        top_k = (getattr(config, "indexer_budget", None) or config.index_topk) // group
        for rows in self.forward(token_ids).indexer_topk:
            if group > 1:  # transformers lists the groups' tokens, and those of the unfinished group.
                complete = torch.arange(1, len(rows) + 1)[:, None] // group
                rows = (rows // group).masked_fill(rows // group >= complete, -1)
            chosen = [sorted(set(row) - {-1}) for row in rows.tolist()]
            layers.append([row + [-1] * (top_k - len(row)) for row in chosen])
        return torch.tensor(layers).transpose(0, 1)

    @torch.inference_mode()
    def greedy(self, prompt_ids, count):
        """The next `count` tokens, going on past any stop token."""
        ids, cache, output = list(prompt_ids), None, []
        while len(output) < count:
            step = self.model(torch.tensor([ids], device=self.model.device), past_key_values=cache, use_cache=True)
            ids, cache = [int(step.logits[0, -1].argmax())], step.past_key_values
            output += ids
        return output

    @torch.inference_mode()
    def forward(self, token_ids, replay=None):
        """One pass over all the tokens. `replay` gives routes to take in place of the model's own."""
        logits, chosen, indexed = {}, {}, []

        def watch(layer):
            def hook(router, inputs, output):
                if hasattr(router, "per_expert_scale"):  # Gemma's router returns probabilities.
                    output = (output[0].log(), *output[1:])
                scores = _own_scores(router, output[0].float())
                logits[layer] = (
                    (output[0] if scores is None else _merits(router, inputs, scores, output[2])).float().cpu()
                )
                ids_at = next(index for index, part in enumerate(output) if not part.is_floating_point())
                if replay is None:
                    chosen[layer] = output[ids_at].cpu()
                    return None
                ids = torch.as_tensor(replay)[:, layer].long().to(output[0].device)
                chosen[layer] = ids.cpu()
                weights = (output[0].float().softmax(-1) if scores is None else scores).gather(1, ids)
                if getattr(router, "norm_topk_prob", True):
                    weights = weights / weights.sum(-1, keepdim=True)
                if hasattr(router, "per_expert_scale"):
                    weights = weights * router.per_expert_scale[ids]
                weights = (weights * getattr(router, "routed_scaling_factor", 1)).to(inputs[0].dtype)
                return (output[0], weights, ids) if ids_at == 2 else (output[0], ids, weights)

            return hook

        with contextlib.ExitStack() as hooks:
            for layer, router in self._routers.items():
                hooks.enter_context(router.register_forward_hook(watch(layer)))
            for name, module in self.model.named_modules():
                if name.endswith(".indexer"):
                    hooks.enter_context(module.register_forward_hook(lambda _, __, rows: indexed.append(rows[0].cpu())))
                elif getattr(module, "skip_topk", False):  # It shares the previous layer's selection.
                    hooks.enter_context(module.register_forward_hook(lambda *_: indexed.append(indexed[-1])))
            output = self.model(torch.tensor([list(token_ids)], device=self.model.device), use_cache=False)
        routes = None
        if chosen:
            dense = torch.zeros_like(next(iter(chosen.values())))
            layers = range(self.model.config.get_text_config().num_hidden_layers)
            routes = torch.stack([chosen.get(layer, dense) for layer in layers], 1)
        indexed = map(_selected_positions, indexed)
        # transformers 5.17 fills a short row with later positions, which its attention then masks.
        indexed = [rows.masked_fill(rows > torch.arange(rows.shape[-2])[:, None], -1) for rows in indexed]
        return Forward(output.logits[0].float().log_softmax(-1), routes, logits, indexed)
