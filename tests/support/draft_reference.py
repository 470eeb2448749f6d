"""An MTP head's logits from transformers, which drops those tensors: its layer is loaded as a model of one layer."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import Reference


class _PlainResidual(torch.nn.Module):
    """In place of a hyper-connection, over one stream."""

    def forward(self, streams):
        return torch.ones(streams.shape[:3]), torch.ones(*streams.shape[:3], 1), streams[:, :, 0]


def _body(model):
    return getattr(model.model, "language_model", model.model)


class DraftReference:
    def __init__(self, folder, scratch):
        """`folder` holds unquantised weights."""
        published = json.loads((folder / "config.json").read_text())
        config = published.get("text_config", published)
        self._weights = weights = load_file(folder / "model.safetensors")
        self._kind, self._eps = config["model_type"], config.get("rms_norm_eps") or config["layer_norm_epsilon"]
        body = "model." if config is published else "model.language_model."
        self._reuses_selection = config.get("index_share_for_mtp_iteration", self._kind == "qwen4_exp_text")
        self._v3_layer = f"{body}layers.{config['num_hidden_layers']}."
        if self._kind.startswith("qwen"):
            renames = {f"mtp.{part}": body + part for part in ("layers.0.", "norm.", "hyper_connection_mixer.")}
            config |= {"layer_types": ["full_attention"], "ple_layer_ids": []}
        elif self._kind == "nemotron_h":
            self._v3_layer = "mtp.layers.0."
            parts = ("0.norm", "0.mixer", "1.norm", "1.mixer")
            renames = {f"mtp.layers.{part}": f"backbone.layers.{part}" for part in parts}
            renames |= {"mtp.layers.1.final_layernorm": "backbone.norm_f", "backbone.embed": "backbone.embed"}
            config |= {"hybrid_override_pattern": "*E"}
        elif self._kind == "deepseek_v4":
            renames = {f"mtp.0.{part}": part for part in ("hc_head", "norm.")}
            renames |= {f"mtp.0.{part}": f"layers.0.{part}" for part in ("attn", "ffn", "hc_attn", "hc_ffn")}
            config |= {"compress_ratios": [0, 0], "num_hash_layers": 0}
        else:
            parts = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")
            renames = {self._v3_layer + part: f"{body}layers.0.{part}" for part in parts}
            renames |= {f"{self._v3_layer}shared_head.norm.": f"{body}norm."}
            config |= {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
            config |= {"layer_types": ["full_attention"]} if self._kind == "glm5_next_text" else {}
        renames |= {table: table for table in (f"{body}embed_tokens.", "lm_head.", "embed.", "head.")}
        moved = {
            new + name.removeprefix(old): tensor
            for name, tensor in weights.items()
            for old, new in renames.items()
            if name.startswith(old)
        }
        save_file(moved, scratch / "model.safetensors", metadata={"format": "pt"})
        config |= {"num_hidden_layers": 1}
        (scratch / "config.json").write_text(json.dumps(published))
        self._main, self._head = Reference(folder).model, Reference(scratch).model
        if self._kind == "glm5_next_text":
            layer = _body(self._head).layers[0]
            layer.attn_hc = layer.ffn_hc = _PlainResidual()

    @torch.inference_mode()
    def logits(self, tokens, count):
        """Of the `count` greedy drafts that follow `tokens`."""
        _, states = self._run(self._main, tokens[:-1])
        following, chain = list(tokens[1:]), []
        first, hooks = len(following) - 1, []

        def reuse_selection(_, __, rows):
            rows[0, first + 1 :] = rows[0, first]

        if self._reuses_selection:
            hooks.append(_body(self._head).layers[0].self_attn.indexer.register_forward_hook(reuse_selection))
        for _ in range(count):
            embedded = self._main.get_input_embeddings()(torch.tensor(following))
            logits, own = self._run(self._head, following, self._inlet(embedded, states))
            chain.append(logits[-1])
            following.append(int(logits[-1].argmax()))
            states = torch.cat([states, own[-1:]])
        for hook in hooks:
            hook.remove()
        return torch.stack(chain)

    def _run(self, model, tokens, first_residual=None):
        """The logits, and the states that a head reads."""
        states, body = [], _body(model)
        if mixer := getattr(body, "hc_head" if self._kind == "deepseek_v4" else "hyper_connection_mixer", None):
            hooks = [mixer.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))]
        else:
            norm = body.norm_f if self._kind == "nemotron_h" else body.norm
            hooks = [norm.register_forward_hook(lambda _, __, normed: states.append(normed[0]))]
        if first_residual is not None:
            hooks.append(body.layers[0].register_forward_pre_hook(lambda _, rest: (first_residual[None], *rest[1:])))
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return logits, states[0]

    def _inlet(self, embedded, states):
        def norm(x, name, offset=0.0):
            return x * (x.square().mean(-1, keepdim=True) + self._eps).rsqrt() * (offset + weight(name))

        def weight(name):
            return self._weights[f"{name}.weight"].float()

        if self._kind.startswith("qwen3"):
            both = [norm(embedded, "mtp.pre_fc_norm_embedding", 1.0), norm(states, "mtp.pre_fc_norm_hidden", 1.0)]
            return torch.cat(both, -1) @ weight("mtp.fc").T
        if self._kind == "qwen4_exp_text":
            of_embedding = norm(embedded, "mtp.pre_fc_norm_embedding", 1.0) @ weight("mtp.fc_embedding").T
            streams = norm(states, "mtp.pre_fc_norm_hidden", 1.0).unflatten(1, (-1, embedded.shape[1]))
            return (streams @ weight("mtp.fc_hidden").T + of_embedding[:, None]).flatten(1)
        if self._kind == "deepseek_v4":
            of_embedding = norm(embedded, "mtp.0.enorm") @ weight("mtp.0.e_proj").T
            return norm(states, "mtp.0.hnorm") @ weight("mtp.0.h_proj").T + of_embedding[:, None]
        both = [norm(embedded, f"{self._v3_layer}enorm"), norm(states, f"{self._v3_layer}hnorm")]
        inlet = torch.cat(both, -1) @ weight(f"{self._v3_layer}eh_proj").T
        return inlet[:, None] if self._kind == "glm5_next_text" else inlet
