"""Settings of speculative decoding."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import TypeVar

from trunkline.common.errors import StartupError
from trunkline.common.settings.option import option

log = logging.getLogger(__name__)

NGRAM = "NGRAM"
_MTP_ALGORITHMS = ("NEXTN", "EAGLE")
_DEFAULT_DRAFTS, _MAX_DRAFTS = 3, 15


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings:
    speculative_algorithm: str | None = option(
        None,
        "`NEXTN` or `EAGLE`: draft with the checkpoint's MTP head. `NGRAM`: draft by n-gram lookup in the sequence.",
    )
    speculative_num_steps: int | None = option(
        None,
        f"Draft tokens for each sequence in a step. By default {_DEFAULT_DRAFTS}.",
        minimum=1,
        maximum=_MAX_DRAFTS,
    )
    speculative_num_draft_tokens: int | None = option(
        None,
        "Tokens verified in a step: one more than `--speculative-num-steps`, which wins if both are given.",
        minimum=2,
        maximum=_MAX_DRAFTS + 1,
    )
    speculative_eagle_topk: int = option(1, "Ignored: drafts form a chain, not a tree.", minimum=1)
    speculative_draft_model_path: str | None = option(
        None, "Only the model's own path: there are no separate draft models.", aliases=("--speculative-draft-model",)
    )
    speculative_max_batch_size: int = option(32, "Steps with more sequences than this do not draft.", minimum=1)
    speculative_disable_backoff: bool = option(False, "Always draft, even when plain decoding is faster.")

    @property
    def drafts(self) -> int:
        if not self.speculative_algorithm:
            return 0
        return self.speculative_num_steps or (self.speculative_num_draft_tokens or _DEFAULT_DRAFTS + 1) - 1


SettingsT = TypeVar("SettingsT", bound=SpeculationSettings)


def resolve_speculation(settings: SettingsT, model_path: str) -> SettingsT:
    if not settings.speculative_algorithm:
        return settings
    algorithm, drafts = settings.speculative_algorithm.upper(), settings.drafts
    if algorithm not in (*_MTP_ALGORITHMS, NGRAM):
        raise StartupError(
            f"--speculative-algorithm {settings.speculative_algorithm!r} is not supported; NEXTN, EAGLE and NGRAM are"
        )
    if settings.speculative_draft_model_path not in (None, model_path):
        raise StartupError("--speculative-draft-model-path: only the MTP head in the model's own checkpoint can draft")
    if settings.speculative_eagle_topk > 1 or settings.speculative_num_draft_tokens not in (None, drafts + 1):
        log.warning("One chain of %d drafts is used in place of the tree that the --speculative flags describe", drafts)
    return dataclasses.replace(
        settings,
        speculative_algorithm=algorithm,
        speculative_num_steps=drafts,
        speculative_num_draft_tokens=drafts + 1,
        speculative_eagle_topk=1,
    )
