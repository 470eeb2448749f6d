"""Which model to serve."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model_path: str = option("", "A directory or a Hugging Face repo id.", aliases=("--model",))
    revision: str | None = option(None, "The repo's branch, tag or commit.")
    tokenizer_path: str | None = option(None, "Where the tokenizer is, if not with the model.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    language_model_only: bool = option(False, "Leave the vision tower out, and refuse images.")
    trust_remote_code: bool = option(False, "Let the checkpoint's own tokenizer code run.")
