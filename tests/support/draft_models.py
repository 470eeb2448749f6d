"""Random EAGLE3 and DFlash checkpoints in each published layout, and their logits from transformers' layers."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

from tests.support.checkpoints import _attention, _swiglu
from tests.support.engines import Engine
from tests.support.reference import Reference
from tests.support.speculation import FLAGS

_SIZES = {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# The epsilon and the base differ from any target's, so that it shows whose are used.
_SIZES |= {"rms_norm_eps": 1e-2, "rope_theta": 500.0, "max_position_embeddings": 2048, "hidden_act": "silu"}


class Layout(NamedTuple):
    algorithm: str
    layer: dict  # The keys of its layers.
    keys: dict  # The others.
    inputs_of: tuple  # The layers, of a target with six, whose inputs it reads.
    first_layer: str = "layers.0"
    has_embedding: bool = False


_LLAMA, _QWEN3 = {"model_type": "llama", "num_hidden_layers": 1}, {"model_type": "qwen3", "num_hidden_layers": 2}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
_SPECULATORS_DFLASH = {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [1, 3, 6], "mask_token_id": 7}
LAYOUTS = {
    "eagle3": Layout("EAGLE3", _LLAMA, {"draft_vocab_size": 96}, (2, 3, 3), "midlayer"),
    "eagle3 with outputs named": Layout(
        "EAGLE3",
        _LLAMA,
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 4]}, "norm_before_fc": True},
        (1, 3, 5),
    ),
    "speculators eagle3": Layout(
        "EAGLE3",
        _QWEN3,
        {"speculators_model_type": "eagle3", "draft_vocab_size": 96, "eagle_aux_hidden_state_layer_ids": [1, 2, 4, 5]}
        | {"norm_before_residual": True, "fc_norm": True, "norm_output": True},
        (1, 2, 4, 5),
        has_embedding=True,
    ),
    "dflash": Layout(
        "DFLASH", _QWEN3, {"block_size": 5, "dflash_config": {"target_layer_ids": [0, 3], "mask_token_id": 7}}, (1, 4)
    ),
    "speculators dflash": Layout(
        "DFLASH",
        _QWEN3 | _WINDOWED | {"sliding_window": 9},
        _SPECULATORS_DFLASH | {"block_size": 4, "draft_vocab_size": 96, "sliding_window_non_causal": True},
        (1, 3, 6),
    ),
    "speculators dflash, causal": Layout(
        "DFLASH", _QWEN3 | _WINDOWED | {"sliding_window": 512}, _SPECULATORS_DFLASH | {"block_size": 4}, (1, 3, 6)
    ),
}


def write_draft_model(folder, layout, target, **sizes):
    """Returns the flags that make it draft for the checkpoint in `target`."""
    theirs = json.loads((target / "config.json").read_text())
    layer = _SIZES | layout.layer | {key: theirs[key] for key in ("hidden_size", "vocab_size")} | sizes
    nested = {"transformer_layer_config": layer} if "speculators_model_type" in layout.keys else layer
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, shape in _shapes(layout, layer):
        noise = torch.randn(shape, generator=generator)
        tensors[name] = (1 + 0.3 * noise if "norm" in name else noise * shape[-1] ** -0.5).bfloat16()
    if count := layout.keys.get("draft_vocab_size"):
        kept = torch.randperm(layer["vocab_size"], generator=generator)[:count].sort().values
        tensors |= {"d2t": kept - torch.arange(count), "t2d": torch.isin(torch.arange(layer["vocab_size"]), kept)}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(nested | layout.keys))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return {"speculative_algorithm": layout.algorithm, "speculative_draft_model_path": str(folder)}


def draft_only(folder, *tokens):
    """Maps all of its 96 drafts to these tokens. A request that favours them then accepts some."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"d2t": torch.tensor(tokens * 96)[:96] - torch.arange(96)}, folder / "model.safetensors")


def _shapes(layout, config):
    hidden, count, is_eagle = config["hidden_size"], len(layout.inputs_of), layout.algorithm == "EAGLE3"
    norms = ["norm", f"{layout.first_layer}.hidden_norm" if is_eagle else "hidden_norm"]
    norms += [f"fc_norm.{index}" for index in range(count) if layout.keys.get("fc_norm")]
    yield "fc.weight", (hidden, count * hidden)
    if layout.keys.get("norm_before_fc"):
        yield "input_norm.weight", (count * hidden,)
    if layout.has_embedding:
        yield "embed_tokens.weight", (config["vocab_size"], hidden)
    if is_eagle or "draft_vocab_size" in layout.keys:
        yield "lm_head.weight", (layout.keys.get("draft_vocab_size", config["vocab_size"]), hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}" if index else layout.first_layer
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        for name, shape in [*_attention(config), *_swiglu("mlp", hidden, config["intermediate_size"])]:
            is_wide = is_eagle and not index and name[-13:] in ("q_proj.weight", "k_proj.weight", "v_proj.weight")
            yield f"{layer}.{name}", (shape[0], 2 * hidden) if is_wide else shape
    yield from ((f"{norm}.weight", (hidden,)) for norm in norms)


class DraftModelReference:
    """It keeps no cache: each draft runs over the whole sequence, under an explicit mask."""

    def __init__(self, folder, layout, target):
        self._layout, self._target = layout, Reference(target).model
        stored = load_file(folder / "model.safetensors")
        self._weights = {name.replace("midlayer", "layers.0"): tensor.float() for name, tensor in stored.items()}
        published = json.loads((folder / "config.json").read_text())
        self._config = AutoConfig.for_model(**published.get("transformer_layer_config", published))
        self._model = AutoModel.from_config(self._config, attn_implementation="eager")
        for name, parameter in self._model.named_parameters():
            parameter.data = self._weights.get(name, self._target.get_input_embeddings().weight)
        self._head = self._weights.get("lm_head.weight", self._target.lm_head.weight)

    def target_ids(self, logits):
        ids = logits.argmax(-1)
        return ids + self._weights["d2t"][ids].long() if "d2t" in self._weights else ids

    @torch.inference_mode()
    def residuals(self, tokens):
        outputs, layers = [], self._target.model.layers
        hooks = [layer.register_forward_hook(lambda _, __, output: outputs.append(output[0])) for layer in layers]
        self._target(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return [outputs[index - 1] for index in self._layout.inputs_of]

    @torch.inference_mode()
    def logits(self, tokens, count):
        """Of the `count` greedy drafts that follow `tokens`."""
        residuals = self.residuals(tokens[:-1])
        if self._layout.keys.get("fc_norm"):
            residuals = [self._norm(each, f"fc_norm.{index}") for index, each in enumerate(residuals)]
        joined = torch.cat(residuals, -1)
        joined = self._norm(joined, "input_norm") if self._layout.keys.get("norm_before_fc") else joined
        states = joined @ self._weights["fc.weight"].T
        return (self._chain if self._layout.algorithm == "EAGLE3" else self._block)(tokens, states, count)

    def _chain(self, tokens, states, count):
        following, chain, keys = list(tokens[1:]), [], self._layout.keys
        for _ in range(count):
            normed, causal = self._norm(states, "layers.0.hidden_norm"), torch.ones(len(states), len(states)).tril()
            x = normed if keys.get("norm_before_residual") else states
            for index, layer in enumerate(self._model.layers):
                entering = layer.input_layernorm(x if index else self._model.embed_tokens(torch.tensor(following)))
                x = x + self._attend(layer, entering if index else torch.cat([entering, normed], -1), causal)
                x = x + layer.mlp(layer.post_attention_layernorm(x))
            chain.append(self._head @ self._model.norm(x[-1]))
            following.append(int(self.target_ids(chain[-1])))
            states = torch.cat([states, self._model.norm(x[-1:]) if keys.get("norm_output") else x[-1:]])
        return torch.stack(chain)

    def _block(self, tokens, states, count):
        context, known = self._norm(states, "hidden_norm"), len(states)
        x = self._model.embed_tokens(torch.tensor([tokens[-1], *[7] * count]))
        for layer, kind in zip(self._model.layers, self._config.layer_types, strict=True):
            visible = torch.ones(known + len(x), known + len(x))
            if kind == "sliding_attention":
                visible = visible if self._layout.keys.get("sliding_window_non_causal") else visible.tril()
                visible[known:, : max(known - self._config.sliding_window, 0)] = 0
            x = x + self._attend(layer, torch.cat([context, layer.input_layernorm(x)]), visible)[known:]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self._model.norm(x[1:]) @ self._head.T

    def _attend(self, layer, x, visible):
        rope = self._model.rotary_emb(x, torch.arange(len(x))[None])
        return layer.self_attn(x[None], position_embeddings=rope, attention_mask=visible.log()[None, None])[0][0]

    def _norm(self, x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], self._config.rms_norm_eps)


def watched_drafts(seat, target, flags, prompts, truths):
    """Each pass's logits, by the tokens before its drafts. Some drafts are swapped for the true tokens."""
    engine, passes, known = Engine(target, seat, **FLAGS | flags), [], {}
    drafter, model = engine._executor._runner._drafter, engine._executor._model.draft_model
    admit, propose, logits, seen = drafter.admit, drafter.propose, model.logits, []

    def note_admissions(admissions):
        admit(admissions)
        known.update(
            {each.slot: next(t for t in truths if t[: len(each.token_ids)] == each.token_ids) for each in admissions}
        )

    def note_drafts(inputs):
        seen.clear()
        drafts = propose(inputs)
        by_draft = torch.cat(seen).unflatten(0, drafts.shape)
        for column, (slot, position) in enumerate(zip(*(each[0].tolist() for each in inputs), strict=True)):
            if count := int(inputs.positions[1:, column].count_nonzero()):
                own = drafts[:count, column].tolist()
                passes.append((known[slot][: position + 1], by_draft[:count, column].numpy(), own))
                right = min(count, position % 3)
                drafts[:right, column] = torch.tensor(known[slot][position + 1 :][:right])
        return drafts

    drafter.admit, drafter.propose = note_admissions, note_drafts
    model.logits = lambda hidden: seen.append(logits(hidden)) or seen[-1]
    count = len(truths[0]) - len(prompts[0])
    return engine.generate(prompts, count) + engine.generate(prompts, count, preempt_every=3), passes
