"""The least time that a device needs for a step, from the model's config and the device's two rates."""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from trunkline.cli.errors import CommandError
from trunkline.common import model_files

_FAMILIES = ("llama", "qwen3", "qwen3_moe", "granitemoe", "qwen3_next", "gpt_oss")
_DEEPSEEK = ("deepseek_v3", "deepseek_v32", "deepseek_v4")
_BF16_BYTES, _FLOAT32_BYTES = 2, 4
# Per dense weight and per expert weight, four-bit scales included.
_FORMAT_BYTES = {None: (2.0, 2.0), "fp8": (1.0, 1.0), "modelopt": (9 / 16, 9 / 16), "mxfp4": (2.0, 17 / 32)}


class _Reader(NamedTuple):
    """One layer's attention, or its indexer, over one kind of cached row."""

    row_width: int
    products: int  # Multiplications for a token and a row.
    most_rows: float = math.inf
    tokens_per_row: int = 1

    def rows(self, context: float) -> float:
        return min(self.most_rows, context / self.tokens_per_row)


@dataclass(frozen=True)
class ModelShape:
    """What a step reads and computes. Weights are counted over all layers."""

    vocab_size: int
    experts: int  # 0 for a dense model.
    experts_per_token: int
    dense_weights: int  # Attention projections, dense MLPs and shared experts.
    expert_weights: int  # One expert in each layer that has experts.
    wide_weights: int  # Routers, and what else a quantised model keeps in bfloat16.
    head_weights: int
    bytes_per_weight: tuple[float, float]  # Dense and expert. The head and the cache are bfloat16.
    readers: tuple[_Reader, ...]
    state_bytes: int = 0  # What a step both reads and writes for a sequence.
    float32_weights: int = 0

    @classmethod
    def load(cls, path_or_repo: str, overrides: dict[str, Any] | None = None) -> "ModelShape":
        path = model_files.locate(path_or_repo, None, weights=False) / "config.json"
        try:
            config = json.loads(path.read_bytes()) | (overrides or {})
            if path.with_name("hf_quant_config.json").exists():
                config["quantization_config"] = {"quant_method": "modelopt"}
            return cls.from_config(config)
        except KeyError as error:
            raise CommandError(f"{path} lacks {error}") from error
        except (OSError, ValueError, TypeError) as error:
            raise CommandError(f"cannot use {path}: {error}") from error

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelShape":
        if config["model_type"] not in (known := _FAMILIES + _DEEPSEEK):
            raise ValueError(f"floors are known for {', '.join(known)}, not for {config['model_type']}")
        quantization = (config.get("quantization_config") or {"quant_method": None})["quant_method"]
        if quantization not in _FORMAT_BYTES:
            raise ValueError(f"floors are known for 16-bit, FP8, NVFP4 and MXFP4 weights, not for {quantization}")
        if config["model_type"] in _DEEPSEEK:
            return (_deepseek_v4 if config["model_type"] == "deepseek_v4" else _deepseek_v3)(config, quantization)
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
            wide_weights=hidden * experts * expert_layers,
            head_weights=hidden * config["vocab_size"],
            bytes_per_weight=_FORMAT_BYTES[quantization],
            readers=tuple(_Reader(2 * key_width, 2 * query_width, window) for window in windows),
            state_bytes=state_bytes,
        )

    def uniform_distinct_experts(self, tokens: float) -> float:
        """The experts of a layer that so many tokens reach, if each token picks at random."""
        return self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens) if self.experts else 0

    def step_bytes(self, sequences: int, tokens: int, context: float) -> float:
        dense_bytes, expert_bytes = self.bytes_per_weight
        cached = sum(reader.rows(context) * reader.row_width for reader in self.readers)
        return (
            self.dense_weights * dense_bytes
            + self.uniform_distinct_experts(tokens) * self.expert_weights * expert_bytes
            + (self.wide_weights + self.head_weights) * _BF16_BYTES
            + self.float32_weights * _FLOAT32_BYTES
            + sequences * (cached * _BF16_BYTES + 2 * self.state_bytes)
        )

    def step_flops(self, sequences: int, tokens: int, mean_context: float) -> float:
        weights = self.dense_weights + self.wide_weights + self.float32_weights
        weights += self.experts_per_token * self.expert_weights
        attention = sum(reader.rows(mean_context) * reader.products for reader in self.readers)
        return 2 * (tokens * (weights + attention) + sequences * self.head_weights)


def _windows(config: dict[str, Any]) -> tuple[float, ...]:
    layers = config["num_hidden_layers"]
    period = config.get("full_attention_interval", 4) if config["model_type"] == "qwen3_next" else 1
    kinds = config.get("layer_types") or ["full_attention"] * (layers // period)
    sizes = {"full_attention": math.inf, "sliding_attention": config.get("sliding_window") or math.inf}
    return tuple(sizes[kind] for kind in kinds[:layers] if kind in sizes)


def _deepseek_v3(config: dict[str, Any], quantization: str | None) -> ModelShape:
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    query_rank, rank, rotated = config["q_lora_rank"], config["kv_lora_rank"], config["qk_rope_head_dim"]
    plain, value = config["qk_nope_head_dim"], config["v_head_dim"]
    dense = hidden * (query_rank + rank + rotated + heads * value)
    dense += heads * (query_rank * (plain + rotated) + rank * (plain + value))
    # The arithmetic is that of expanded keys and values, which is the lesser.
    readers, wide = [_Reader(rank + rotated, heads * (plain + rotated + value))], 0
    if config["model_type"] == "deepseek_v32":
        indexer = _indexer(config, 1)
        readers, wide = [readers[0]._replace(most_rows=config["index_topk"]), indexer], config["index_n_heads"]
        dense += query_rank * indexer.products + hidden * indexer.row_width
    expert_layers = max(layers - config["first_k_dense_replace"], 0)
    experts, expert = config["n_routed_experts"], 3 * hidden * config["moe_intermediate_size"] * expert_layers
    mlps = 3 * hidden * config["intermediate_size"] * (layers - expert_layers) + config["n_shared_experts"] * expert
    return ModelShape(
        vocab_size=config["vocab_size"],
        experts=experts,
        experts_per_token=config["num_experts_per_tok"],
        dense_weights=layers * dense + mlps,
        expert_weights=expert,
        wide_weights=hidden * (experts * expert_layers + wide * layers),
        head_weights=hidden * config["vocab_size"],
        bytes_per_weight=_FORMAT_BYTES[quantization],
        readers=tuple(readers * layers),
    )


def _deepseek_v4(config: dict[str, Any], quantization: str | None) -> ModelShape:
    hidden, layers, streams = config["hidden_size"], config["num_hidden_layers"], config["hc_mult"]
    width, rank, narrowed = config["head_dim"], config["q_lora_rank"], config["o_lora_rank"]
    queries, ratios = config["num_attention_heads"] * width, config["compress_ratios"][:layers]
    sparse, heavy, indexer = ratios.count(4), ratios.count(128), _indexer(config, 4)
    experts, expert = config["n_routed_experts"], 3 * hidden * config["moe_intermediate_size"] * layers
    attention = hidden * (rank + width + config["o_groups"] * narrowed) + queries * (rank + narrowed)
    compressor_inputs = 2 * (sparse * 2 * (width + indexer.row_width) + heavy * width)
    dense_bytes, expert_bytes = _FORMAT_BYTES[quantization]
    if quantization == "fp8" and config.get("expert_dtype", "fp4") == "fp4":
        expert_bytes = _FORMAT_BYTES["mxfp4"][1]
    window = _Reader(width, 2 * queries, config["sliding_window"])
    return ModelShape(
        vocab_size=config["vocab_size"],
        experts=experts,
        experts_per_token=config["num_experts_per_tok"],
        dense_weights=layers * attention + sparse * rank * indexer.products + expert,
        expert_weights=expert,
        wide_weights=hidden * (experts * layers + compressor_inputs + sparse * config["index_n_heads"]),
        head_weights=hidden * config["vocab_size"],
        bytes_per_weight=(dense_bytes, expert_bytes),
        readers=(window,) * layers
        + (_Reader(width, window.products, config["index_topk"], 4), indexer) * sparse
        + (_Reader(width, window.products, tokens_per_row=128),) * heavy,
        state_bytes=compressor_inputs * _FLOAT32_BYTES,
        float32_weights=streams * hidden * (2 * layers * (2 + streams) * streams + streams),
    )


def _indexer(config: dict[str, Any], tokens_per_row: int) -> _Reader:
    width = config["index_head_dim"]
    return _Reader(width, config["index_n_heads"] * width, tokens_per_row=tokens_per_row)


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
