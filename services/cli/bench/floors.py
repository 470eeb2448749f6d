"""The least time that a device needs for a step, from the model's config and the device's two rates."""

import json
from dataclasses import dataclass
from typing import Any

from trunkline.cli.errors import CommandError
from trunkline.common import model_files

_FAMILIES = ("llama", "qwen3", "qwen3_moe", "granitemoe")
_BF16_BYTES = 2


@dataclass(frozen=True)
class ModelShape:
    """What a step reads and computes. Weights are counted over all layers."""

    vocab_size: int
    experts: int  # 0 for a dense model.
    experts_per_token: int
    dense_weights: int  # Attention projections and dense MLPs.
    expert_weights: int  # One expert in each layer that has experts.
    router_weights: int
    head_weights: int
    bytes_per_weight: int  # Of dense and expert weights. The routers, the head and the cache are bfloat16.
    query_width: int  # Heads x head size x layers.
    cache_bytes_per_token: int

    @classmethod
    def load(cls, path_or_repo: str) -> "ModelShape":
        path = model_files.locate(path_or_repo, None, weights=False) / "config.json"
        try:
            return cls.from_config(json.loads(path.read_bytes()))
        except KeyError as error:
            raise CommandError(f"{path} lacks {error}") from error
        except (OSError, ValueError, TypeError) as error:
            raise CommandError(f"cannot use {path}: {error}") from error

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelShape":
        if config["model_type"] not in _FAMILIES:
            raise ValueError(f"floors are known for {', '.join(_FAMILIES)}, not for {config['model_type']}")
        quantization = (config.get("quantization_config") or {"quant_method": None})["quant_method"]
        if quantization not in (None, "fp8"):
            raise ValueError(f"floors are known for 16-bit and fp8 weights, not for {quantization}")
        hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden // heads
        query_width = layers * heads * head_size
        key_width = layers * (config.get("num_key_value_heads") or heads) * head_size
        experts = config.get("num_experts") or config.get("num_local_experts") or 0
        expert_layers = sum(
            layer not in (config.get("mlp_only_layers") or ())
            and (layer + 1) % config.get("decoder_sparse_step", 1) == 0
            for layer in range(layers if experts else 0)
        )
        mlp_width = config["intermediate_size"]
        return cls(
            vocab_size=config["vocab_size"],
            experts=experts,
            experts_per_token=config["num_experts_per_tok"] if experts else 0,
            dense_weights=hidden * (2 * query_width + 2 * key_width + 3 * mlp_width * (layers - expert_layers)),
            expert_weights=3 * hidden * config.get("moe_intermediate_size", mlp_width) * expert_layers,
            router_weights=hidden * experts * expert_layers,
            head_weights=hidden * config["vocab_size"],
            bytes_per_weight=1 if quantization else _BF16_BYTES,
            query_width=query_width,
            cache_bytes_per_token=2 * key_width * _BF16_BYTES,
        )

    def uniform_distinct_experts(self, tokens: float) -> float:
        """The experts of a layer that so many tokens reach, if each token picks at random."""
        return self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens) if self.experts else 0

    def step_bytes(self, tokens: int, cached_tokens: float) -> float:
        weights = self.dense_weights + self.uniform_distinct_experts(tokens) * self.expert_weights
        return (
            weights * self.bytes_per_weight
            + (self.router_weights + self.head_weights) * _BF16_BYTES
            + cached_tokens * self.cache_bytes_per_token
        )

    def step_flops(self, sequences: int, tokens: int, mean_context: float) -> float:
        weights = self.dense_weights + self.router_weights + self.experts_per_token * self.expert_weights
        return 2 * (tokens * (weights + 2 * self.query_width * mean_context) + sequences * self.head_weights)


@dataclass(frozen=True)
class Floors:
    model: ModelShape
    terabytes_per_second: float
    teraflops: float | None

    def decode_step_seconds(self, batch: int, context: float) -> float:
        return self._seconds(
            self.model.step_bytes(batch, batch * context), self.model.step_flops(batch, batch, context)
        )

    def prefill_seconds(self, batch: int, prompt: int) -> float | None:
        """None without the matrix rate, which is what bounds a prefill."""
        if self.teraflops is None:
            return None
        tokens = batch * prompt
        return self._seconds(self.model.step_bytes(tokens, tokens), self.model.step_flops(batch, tokens, prompt / 2))

    def _seconds(self, bytes_moved: float, flops: float) -> float:
        return max(bytes_moved / self.terabytes_per_second, flops / self.teraflops if self.teraflops else 0) / 1e12
