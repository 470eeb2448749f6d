"""Settings of speculative decoding."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import TypeVar

from trunkline.common.errors import StartupError
from trunkline.common.settings.option import option

log = logging.getLogger(__name__)

NGRAM, EAGLE3, DFLASH, NONE = "NGRAM", "EAGLE3", "DFLASH", "NONE"
AUTO = "AUTO"  # A worker's start turns an unset flag into this or into NONE.
MTP_ALGORITHMS = (AUTO, "NEXTN", "EAGLE")
_DEFAULT_DRAFTS, MAX_DRAFTS = 3, 15


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings:
    speculative_algorithm: str | None = option(
        None,
        "`AUTO`, the default: draft with the checkpoint's MTP head, if it has one that loads and fits. `NEXTN` or "
        "`EAGLE`: the same, or else stop. `EAGLE3` or `DFLASH`: draft with a separate model. `NGRAM`: draft by n-gram "
        "lookup in the sequence. `NONE`: no drafts.",
    )
    speculative_num_steps: int | None = option(
        None,
        f"The most draft tokens for each sequence in a step. By default {_DEFAULT_DRAFTS}, or one less than a DFlash "
        "model's block size.",
        minimum=1,
        maximum=MAX_DRAFTS,
    )
    speculative_num_draft_tokens: int | None = option(
        None,
        "Tokens verified in a step: one more than `--speculative-num-steps`, which wins if both are given.",
        minimum=2,
        maximum=MAX_DRAFTS + 1,
    )
    speculative_eagle_topk: int = option(1, "Ignored: drafts form a chain, not a tree.", minimum=1)
    speculative_draft_model_path: str | None = option(
        None,
        "For `EAGLE3` and `DFLASH`: a directory or a Hugging Face repo id.",
        aliases=("--speculative-draft-model",),
    )
    speculative_max_batch_size: int = option(32, "Steps with more sequences than this do not draft.", minimum=1)
    speculative_disable_backoff: bool = option(False, "Always try all drafts, even when fewer or none are faster.")

    @property
    def drafts(self) -> int:
        if (self.speculative_algorithm or NONE).upper() == NONE:
            return 0
        return self.speculative_num_steps or (self.speculative_num_draft_tokens or _DEFAULT_DRAFTS + 1) - 1

    @property
    def drafts_are_optional(self) -> bool:
        """No flag asks for drafts, so they must not be the cause of any refusal."""
        return (self.speculative_algorithm or AUTO).upper() == AUTO

    @property
    def separate_draft_model(self) -> str | None:
        is_needed = (self.speculative_algorithm or "").upper() in (EAGLE3, DFLASH)
        return self.speculative_draft_model_path if is_needed else None


SettingsT = TypeVar("SettingsT", bound=SpeculationSettings)


def without_drafts(settings: SettingsT) -> SettingsT:
    return dataclasses.replace(settings, speculative_algorithm=NONE)


def require_room_for_optional_drafts(settings: SpeculationSettings, tokens: int, wanted: int) -> None:
    """Where memory limits a sequence to fewer `tokens` than the flags do, an MTP head would shorten it further."""
    if settings.drafts and settings.drafts_are_optional and tokens < wanted:
        raise StartupError(
            f"Too little memory: with it a sequence may have {tokens:,} tokens, not {wanted:,}. "
            "A lower --context-length leaves room"
        )


def resolve_speculation(settings: SettingsT, model_path: str) -> SettingsT:
    if not (settings.speculative_algorithm and settings.drafts):
        return dataclasses.replace(settings, speculative_algorithm=None)
    algorithm, drafts = settings.speculative_algorithm.upper(), settings.drafts
    if algorithm not in (known := (*MTP_ALGORITHMS, EAGLE3, DFLASH, NGRAM, NONE)):
        raise StartupError(
            f"--speculative-algorithm {settings.speculative_algorithm!r} is not supported; {', '.join(known)} are"
        )
    if algorithm in (EAGLE3, DFLASH) and not settings.speculative_draft_model_path:
        raise StartupError(f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path")
    if not settings.separate_draft_model and settings.speculative_draft_model_path not in (None, model_path):
        raise StartupError(f"--speculative-draft-model-path is for {EAGLE3} and {DFLASH}, not for {algorithm}")
    is_tree = settings.speculative_eagle_topk > 1 or settings.speculative_num_draft_tokens not in (None, drafts + 1)
    if is_tree and algorithm != AUTO:
        log.warning("One chain of %d drafts is used in place of the tree that the --speculative flags describe", drafts)
    return dataclasses.replace(
        settings,
        speculative_algorithm=algorithm,
        speculative_num_steps=drafts,
        speculative_num_draft_tokens=drafts + 1,
        speculative_eagle_topk=1,
    )
