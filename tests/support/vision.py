"""Random checkpoints with a vision tower, in their published forms, with the processor's files.

    folder = write_vision_model(tmp_path, "qwen3_5_moe")

The tokenizer is the usual one of a token per byte, followed by `VISION_TOKENS`.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from tests.support import families, qwen3_next
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.from_config import meta_model
from tests.support.image_prompts import IMAGE_TOKEN, VIDEO_TOKEN, VISION_END, VISION_START, VISION_TOKENS

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if 'image' in part or 'image_url' in part or part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif 'text' in part %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As published, but for the least area, so that an image can be as small as four tokens.
PROCESSOR = {
    "size": {"longest_edge": 16_777_216, "shortest_edge": 4096},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
TOWER = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 40, "num_position_embeddings": 36}

# A low theta makes every frequency matter. The last ones follow time although their turn would be a row's or column's.
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_HYBRID = {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [4, 3, 1]}, "head_dim": 32}
_DENSE = {key: value for key, value in qwen3_next.TINY.items() if "expert" not in key} | {"intermediate_size": 96}
_VL = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_VL |= {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "max_position_embeddings": 4096}
_VL |= {"rope_theta": 100.0, "rope_scaling": _ROPE | {"mrope_section": [7, 5, 4]}}
SIZES = {"qwen3_5": _DENSE | _HYBRID, "qwen3_5_moe": qwen3_next.TINY | _HYBRID, "qwen3_vl_moe": _VL}


class VisionReference:
    """transformers' processor and model."""

    def __init__(self, folder, device="cpu", dtype=torch.float32):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device).eval()
        self._processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def image_inputs(self, prompt):
        options = {"do_resize": False, "input_data_format": "channels_last", "return_tensors": "pt"}
        return dict(self._processor(prompt.arrays(), **options).to(self.model.device)) if prompt.images else {}

    @torch.inference_mode()
    def features(self, prompt):
        """[1 + deepstack layers, image tokens, hidden]"""
        inputs = self.image_inputs(prompt)
        output = self.model.model.visual(inputs["pixel_values"].to(self.model.dtype), inputs["image_grid_thw"])
        return torch.stack([output.pooler_output, *output.deepstack_features]).float().cpu()

    @torch.inference_mode()
    def logprobs(self, prompt, tokens):
        """Of each of `tokens` but the first. They start with the prompt."""
        ids = torch.tensor([tokens], device=self.model.device)
        inputs, kinds = ids.clone(), torch.zeros_like(ids)
        for image in prompt.images:
            kinds[0, image.start : image.end] = 1
        # transformers would look for an image at a sampled image token, so it gets a stand-in with that embedding.
        table, strays = self.model.get_input_embeddings(), (ids == IMAGE_TOKEN) & (kinds == 0)
        inputs[strays], embedded = 0, table(ids)
        with table.register_forward_hook(lambda *_: embedded):
            output = self.model(inputs, mm_token_type_ids=kinds, use_cache=False, **self.image_inputs(prompt))
        return output.logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu().numpy()

    def assert_agrees(self, prompt, tokens, logprobs):
        assert len(logprobs) and tokens[: len(prompt)] == prompt
        np.testing.assert_allclose(logprobs, self.logprobs(prompt, tokens)[-len(logprobs) :], atol=1e-3, rtol=0)


def write_vision_model(folder, family="qwen3_5_moe", *, tower=TOWER, seed=0, **sizes):
    """Returns the checkpoint's folder. `tower` and `sizes` replace keys of the config, and `seed` is the tower's."""
    sizes = SIZES[family] | {"vocab_size": VOCAB_SIZE + len(VISION_TOKENS)} | sizes
    if family == "qwen3_5_moe":
        folder = qwen3_next.write_hybrid(Path(folder) / "published", qwen3_next.QWEN3_5, sizes)
    else:
        folder, _ = (families.QWEN3_5 if family == "qwen3_5" else families.QWEN3_VL_MOE).write(folder, sizes)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"].pop("num_hidden_layers", None)  # transformers would take it for the depth.
    deepstack = {"deepstack_visual_indexes": [0, 1] if family == "qwen3_vl_moe" else []}
    config["vision_config"] |= deepstack | tower | {"out_hidden_size": sizes["hidden_size"]}
    config |= {"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
    config |= {"image_token_id": IMAGE_TOKEN, "video_token_id": VIDEO_TOKEN}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each for name, each in load_file(folder / "model.safetensors").items() if ".visual." not in name}
    save_file(tensors | _tower_tensors(config, seed), folder / "with tower", metadata={"format": "pt"})
    (folder / "with tower").replace(folder / "model.safetensors")
    _write_processor(folder)
    return folder


def _tower_tensors(config, seed):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, each in meta_model(config, AutoModelForImageTextToText).state_dict().items():
        if ".visual." in name:
            noise = torch.randn(each.shape, generator=generator)
            if each.dim() == 1 or "pos_embed" in name:
                tensors[name] = (0.3 * noise + ("norm" in name and name.endswith("weight"))).bfloat16()
            else:
                tensors[name] = (noise * each[0].numel() ** -0.5).bfloat16()
    return tensors


def _write_processor(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(VISION_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
