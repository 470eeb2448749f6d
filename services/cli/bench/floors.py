"""The least time that a device needs for a step, from the model's config and the device's two rates."""

import json
import math
from dataclasses import dataclass
from typing import Any

from trunkline.cli.errors import CommandError
from trunkline.common import model_files

_FAMILIES = ("llama", "qwen3", "qwen3_moe", "granitemoe", "qwen3_next", "gpt_oss")
_BF16_BYTES, _FLOAT32_BYTES = 2, 4
# Per dense weight and per expert weight, four-bit scales included.
_FORMAT_BYTES = {None: (2.0, 2.0), "fp8": (1.0, 1.0), "modelopt": (9 / 16, 9 / 16), "mxfp4": (2.0, 17 / 32)}


@dataclass(frozen=True)
class ModelShape:
    """What a step reads and computes. Weights are counted over all layers."""

    vocab_size: int
    experts: int  # 0 for a dense model.
    experts_per_token: int
    dense_weights: int  # Attention projections, dense MLPs and shared experts.
    expert_weights: int  # One expert in each layer that has experts.
    router_weights: int
    head_weights: int
    bytes_per_weight: tuple[float, float]  # Dense and expert. The routers, the head and the cache are bfloat16.
    query_width: int  # Heads x head size.
    key_width: int
    windows: tuple[float, ...]  # The most positions that each attention layer reads.
    state_bytes: int  # A sequence's recurrent state.

    @classmethod
    def load(cls, path_or_repo: str) -> "ModelShape":
        path = model_files.locate(path_or_repo, None, weights=False) / "config.json"
        try:
            config = json.loads(path.read_bytes())
            if path.with_name("hf_quant_config.json").exists():
                config["quantization_config"] = {"quant_method": "modelopt"}
            return cls.from_config(config)
        except KeyError as error:
            raise CommandError(f"{path} lacks {error}") from error
        except (OSError, ValueError, TypeError) as error:
            raise CommandError(f"cannot use {path}: {error}") from error

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelShape":
        if config["model_type"] not in _FAMILIES:
            raise ValueError(f"floors are known for {', '.join(_FAMILIES)}, not for {config['model_type']}")
        quantization = (config.get("quantization_config") or {"quant_method": None})["quant_method"]
        if quantization not in _FORMAT_BYTES:
            raise ValueError(f"floors are known for 16-bit, FP8, NVFP4 and MXFP4 weights, not for {quantization}")
        hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden // heads
        query_width, key_width = heads * head_size, (config.get("num_key_value_heads") or heads) * head_size
        experts = config.get("num_experts") or config.get("num_local_experts") or 0
        expert_layers = sum(
            layer not in (config.get("mlp_only_layers") or ())
            and (layer + 1) % config.get("decoder_sparse_step", 1) == 0
            for layer in range(layers if experts else 0)
        )
        windows, is_hybrid = _windows(config), config["model_type"] == "qwen3_next"
        mlp_width, shared_width = config["intermediate_size"], config.get("shared_expert_intermediate_size", 0)
        dense_width = len(windows) * ((3 if is_hybrid else 2) * query_width + 2 * key_width)  # Its queries have gates.
        dense_width += 3 * (mlp_width * (layers - expert_layers) + shared_width * expert_layers)
        state_bytes = 0
        if is_hybrid:
            value_heads, key_size = config["linear_num_value_heads"], config["linear_key_head_dim"]
            keys, values = config["linear_num_key_heads"] * key_size, value_heads * config["linear_value_head_dim"]
            dense_width += (layers - len(windows)) * (2 * keys + 3 * values + 2 * value_heads)
            state_bytes = (layers - len(windows)) * key_size * values * _FLOAT32_BYTES
        return cls(
            vocab_size=config["vocab_size"],
            experts=experts,
            experts_per_token=config["num_experts_per_tok"] if experts else 0,
            dense_weights=hidden * dense_width,
            expert_weights=3 * hidden * config.get("moe_intermediate_size", mlp_width) * expert_layers,
            router_weights=hidden * experts * expert_layers,
            head_weights=hidden * config["vocab_size"],
            bytes_per_weight=_FORMAT_BYTES[quantization],
            query_width=query_width,
            key_width=key_width,
            windows=windows,
            state_bytes=state_bytes,
        )

    def uniform_distinct_experts(self, tokens: float) -> float:
        """The experts of a layer that so many tokens reach, if each token picks at random."""
        return self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens) if self.experts else 0

    def step_bytes(self, sequences: int, tokens: int, context: float) -> float:
        dense_bytes, expert_bytes = self.bytes_per_weight
        return (
            self.dense_weights * dense_bytes
            + self.uniform_distinct_experts(tokens) * self.expert_weights * expert_bytes
            + (self.router_weights + self.head_weights) * _BF16_BYTES
            + sequences * 2 * (self._positions_read(context) * self.key_width * _BF16_BYTES + self.state_bytes)
        )

    def step_flops(self, sequences: int, tokens: int, mean_context: float) -> float:
        weights = self.dense_weights + self.router_weights + self.experts_per_token * self.expert_weights
        attention = 2 * self.query_width * self._positions_read(mean_context)
        return 2 * (tokens * (weights + attention) + sequences * self.head_weights)

    def _positions_read(self, context: float) -> float:
        return sum(min(window, context) for window in self.windows)


def _windows(config: dict[str, Any]) -> tuple[float, ...]:
    layers = config["num_hidden_layers"]
    period = config.get("full_attention_interval", 4) if config["model_type"] == "qwen3_next" else 1
    kinds = config.get("layer_types") or ["full_attention"] * (layers // period)
    sizes = {"full_attention": math.inf, "sliding_attention": config.get("sliding_window") or math.inf}
    return tuple(sizes[kind] for kind in kinds[:layers] if kind in sizes)


@dataclass(frozen=True)
class Floors:
    model: ModelShape
    terabytes_per_second: float
    teraflops: float | None

    def decode_step_seconds(self, batch: int, context: float) -> float:
        return self._seconds(self.model.step_bytes(batch, batch, context), self.model.step_flops(batch, batch, context))

    def prefill_seconds(self, batch: int, prompt: int) -> float | None:
        """None without the matrix rate, which is what bounds a prefill."""
        if self.teraflops is None:
            return None
        tokens = batch * prompt
        return self._seconds(
            self.model.step_bytes(batch, tokens, prompt), self.model.step_flops(batch, tokens, prompt / 2)
        )

    def _seconds(self, bytes_moved: float, flops: float) -> float:
        return max(bytes_moved / self.terabytes_per_second, flops / self.teraflops if self.teraflops else 0) / 1e12
