"""Finds a separate draft model's files, and builds it beside the target."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate
from trunkline.common.models.config import read_config
from trunkline.common.models.draft_models import DFlashSpec, DraftSpec, Eagle3Spec, read_draft_spec
from trunkline.common.models.specs import ModelSpec
from trunkline.common.settings import Settings
from trunkline.common.settings.speculation import MAX_DRAFTS
from trunkline.common.stored_tensors import StoredTensor, list_tensors_anywhere
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_models.dflash import DFlash
from trunkline.worker.models.draft_models.eagle3 import Eagle3
from trunkline.worker.quantization.registry import Quantization, read_quantization


class DraftCheckpoint(NamedTuple):
    path: str
    spec: DraftSpec
    quantization: Quantization
    stored: dict[str, StoredTensor] | None

    def attach(self, target: Decoder) -> None:
        """Its weights load with the target's, and its KV cache entries join the target's."""
        theirs, spec = target.builder, self.spec
        weights = Weights(self.stored, theirs.weights.dtype, theirs.weights.device)
        builder = dataclasses.replace(
            theirs, spec=spec.model, weights=weights, quantization=self.quantization, stage_layers=None
        )
        builder.limits = dataclasses.replace(builder.limits, lora=None)  # Adapters change only the target.
        with _naming(self.path):
            if isinstance(spec, Eagle3Spec):
                target.attach(Eagle3(builder, spec, target.embed_head))
            elif isinstance(spec, DFlashSpec):
                target.attach(DFlash(builder, spec, target.embed_head))
            weights.verify()
        theirs.weights.companions.append(weights)


def read_draft_checkpoint(
    settings: Settings, target: ModelSpec, *, download: bool
) -> tuple[Settings, DraftCheckpoint | None]:
    """The settings get the number of drafts that the model was trained for, unless a flag gives one."""
    if not (path := settings.separate_draft_model):
        return settings, None
    assert settings.speculative_algorithm
    for flag, size in ("--pp-size", settings.pp_size), ("--attn-cp-size", settings.attn_cp_size):
        if size > 1:
            raise StartupError(f"--speculative-algorithm {settings.speculative_algorithm} does not work with {flag}")
    is_dummy = settings.load_format == "dummy"
    with _naming(path):
        folder = locate(path, None, weights=download and not is_dummy)
        config = read_config(folder, {})
        spec = read_draft_spec(settings.speculative_algorithm.upper(), config, target)
        stored = None if is_dummy else list_tensors_anywhere(path, folder)
        quantization = read_quantization(folder, config.replace({"model_type": "llama"}), None)
    if isinstance(spec, DFlashSpec) and not (settings.speculative_num_steps or settings.speculative_num_draft_tokens):
        settings = dataclasses.replace(settings, speculative_num_steps=min(spec.block_size - 1, MAX_DRAFTS))
    return settings, DraftCheckpoint(path, spec, quantization, stored)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--speculative-draft-model-path {path}: {error}") from None
