"""The forms in which vision models are stored and updated, and when their tower is left out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.checkpoints import CONFIGS
from tests.support.engines import Engine
from tests.support.image_prompts import Prompt
from tests.support.image_runs import FLAGS
from tests.support.tiered import TieredEngine, from_each_tier
from tests.support.updates import rewritten, tensors_of, upside_down
from tests.support.vision import PROCESSOR, VisionReference, write_vision_model
from trunkline.common.models.report import Devices
from trunkline.common.settings import Settings
from trunkline.worker.engine.messages import ControlCall, ControlReply
from trunkline.worker.execution import control_ops
from trunkline.worker.inspection.model import inspect_model
from trunkline.worker.step import WeightsTag

PROMPT = Prompt(20, (3, 5, 0), 14)
QKV = "model.visual.blocks.1.attn.qkv.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl_moe")


def assert_serves(engine, folder):
    [answer] = engine.generate([PROMPT], 4)
    VisionReference(folder).assert_agrees(PROMPT, answer.tokens, answer.logprobs)


def without_tower(tensors):
    return {name: each for name, each in tensors.items() if ".visual." not in name}


def untransposed(tensors):
    return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}


def test_a_checkpoint_and_a_processor_as_transformers_saves_them(folder, tmp_path):
    VisionReference(folder).model.save_pretrained(tmp_path)
    processor = PROCESSOR | {"image_mean": [0.2, 0.4, 0.7], "image_std": [0.3, 0.6, 0.9]}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    assert_serves(Engine(tmp_path, **FLAGS), tmp_path)


def test_a_square_stack_of_experts_is_transposed_if_the_other_is(tmp_path):
    published = write_vision_model(tmp_path, "qwen3_vl_moe", moe_intermediate_size=32)
    plain = rewritten(published, tmp_path / "plain", untransposed)  # transformers misreads the published form.
    for stored in (published, plain):
        assert_serves(engine := TieredEngine(stored, **FLAGS), plain)
    for number, source in enumerate((published, plain)):
        assert not control(engine, *sent(tensors_of(source)), committed(number))
        assert_serves(engine, plain)
    lone = {name: each for name, each in tensors_of(published).items() if name.endswith("gate_up_proj")}
    assert "is square and may be transposed" in control(engine, *sent(lone))


def test_transposed_fp8_experts_with_their_scales(tmp_path):
    folder = write_vision_model(tmp_path, "qwen3_vl_moe", hidden_size=384, moe_intermediate_size=128)
    stored, wide = tensors_of(folder), tensors_of(folder)
    for name in [name for name in stored if ".experts." in name]:
        experts, inputs, outputs = stored[name].shape
        scales = 2.0 ** torch.randint(-9, -4, (experts, inputs // 128, outputs // 128), generator=torch.Generator())
        spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        stored |= {name: (stored[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        wide[name] = stored[name].float() * spread
    twin, quantized = (rewritten(folder, tmp_path / name, lambda _, t=t: t) for name, t in (("a", wide), ("b", stored)))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (quantized / "config.json").write_text(json.dumps(config))
    assert_serves(Engine(quantized, **FLAGS), twin)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (without_tower, ""),
        (lambda tensors: {name: each for name, each in tensors.items() if name != QKV}, f"lacks the tensor {QKV}"),
        (lambda tensors: tensors | {QKV: tensors[QKV].to(torch.float8_e4m3fn)}, "must be unquantised"),
        (lambda tensors: tensors | {QKV: tensors[QKV][:5]}, "has the shape"),
    ],
)
def test_text_is_served_if_the_tower_cannot_be(folder, tmp_path, caplog, change, warning):
    engine, text = Engine(rewritten(folder, tmp_path, change), **FLAGS), Prompt(9)
    assert engine._executor.metadata.images is None
    assert warning in caplog.text and ("text only" in caplog.text) == bool(warning)
    [answer] = engine.generate([text], 3)
    VisionReference(folder).assert_agrees(text, answer.tokens, answer.logprobs)


def test_language_model_only_runs_what_a_checkpoint_without_a_tower_runs(folder, tmp_path):
    def calls(model, **flags):
        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                found.append(op)
                return op(*args, **kwargs or {})

        engine, found = Engine(model, **FLAGS | flags), []
        with Recorder():
            engine.generate([Prompt(9)], 3)
        return engine._executor.metadata.weight_bytes, found

    plain = calls(rewritten(folder, tmp_path, without_tower))
    assert calls(folder, language_model_only=True) == plain != calls(folder)


def control(engine, *ops):
    """The error of the first op that fails."""
    for op in ops:
        engine.core.handle(ControlCall(0, op))
        while not (replies := [event for event in engine.core.step() if isinstance(event, ControlReply)]):
            pass
        if error := replies[0].result.error:
            return error
    return ""


def sent(tensors):
    return control_ops.AddFileChunk(True, save(tensors)), control_ops.StageFiles()


def committed(number):
    return control_ops.Commit(WeightsTag(str(number), ""), False)


def test_a_trainer_of_text_need_not_have_the_tower_unless_an_update_has_changed_it(tmp_path):
    def new_text(tensors):
        return tensors | upside_down({name: each for name, each in without_tower(tensors).items() if "proj" in name})

    folder = write_vision_model(tmp_path)
    engine, whole = TieredEngine(folder, **FLAGS), rewritten(folder, tmp_path / "whole", new_text)
    config = json.loads(((text := rewritten(whole, tmp_path / "text", without_tower)) / "config.json").read_text())
    del config["vision_config"]
    (text / "config.json").write_text(json.dumps(config))
    for number, source in enumerate((text, folder, text)):
        assert not control(engine, control_ops.StageDisk(str(source)), committed(number))
    assert_serves(engine, whole)

    snapshot, reset, compare = map(control_ops.CheckWeights, ("snapshot", "reset_tensors", "compare"))
    assert not control(engine, snapshot, reset, *sent(tensors_of(text)), committed(3), compare)
    one = upside_down({QKV: tensors_of(folder)[QKV]})
    assert "have not been sent" in control(engine, *sent(one), committed(4), compare)
    assert "lacks the vision tower" in control(engine, control_ops.StageDisk(str(text)))
    part = rewritten(text, tmp_path / "part", lambda tensors: tensors | one)
    shutil.copy(folder / "config.json", part)
    assert "lacks the tensor model.visual." in control(engine, control_ops.StageDisk(str(part)))


def test_updates_in_either_form_replace_the_tower_and_its_cached_outputs(folder, tmp_path):
    engine = TieredEngine(folder, **FLAGS)
    assert_serves(engine, folder)
    other = rewritten(folder, tmp_path / "other", lambda tensors: untransposed(upside_down(tensors)))
    assert not control(engine, control_ops.StageDisk(str(other)), committed(1))
    assert_serves(engine, other)
    for number, source in enumerate((folder, other), 2):
        assert not control(engine, *sent(tensors_of(source)), committed(number))
        assert_serves(engine, source)

    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = [0, 2]
    (shutil.copytree(folder, tmp_path / "moved") / "config.json").write_text(json.dumps(config))
    assert "vision_config" in control(engine, control_ops.StageDisk(str(tmp_path / "moved")))


def test_a_prompt_with_an_image_comes_back_from_each_tier(folder, tmp_path):
    disk = {"hicache_ratio": 2, "hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path)}
    prompt, reference = Prompt(152, (5, 9, 0), seed=1), VisionReference(folder)  # Its hit ends inside the image.
    for tier, [answer] in from_each_tier(TieredEngine(folder, **FLAGS | disk), [prompt]).items():
        assert answer.cached_tokens == (0 if tier == "nowhere" else 196)
        reference.assert_agrees(prompt, answer.tokens, answer.logprobs)


def test_check_counts_the_tower_and_its_buffers():
    def size(**flags):
        folder, h200 = CONFIGS / "Qwen3-VL-30B-A3B-Instruct", Devices("H200", 1, 140 << 30, (9, 0))
        return inspect_model(Settings(model_path=str(folder), **flags), folder, None, h200, False).given

    whole, text = size(), size(language_model_only=True)
    assert whole.weight_bytes - text.weight_bytes == 2 * 538_631_408
    buffers = 2 * (32_769 * 4 * 2048 + 65_536 * 3 * 1152)
    assert whole.working_bytes - text.working_bytes == buffers and whole.dense_bytes == text.dense_bytes
