"""Asks the worker's and the tokenizer's code about a model, from its config, its tokenizer and its files' headers."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from trunkline.cli.check.child import call_in_child
from trunkline.cli.errors import CommandError
from trunkline.common.errors import StartupError
from trunkline.common.models.report import Devices, ModelReport
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.common.stored_tensors import list_tensors_anywhere

logger = logging.getLogger(__name__)


class Findings(NamedTuple):
    model: ModelReport
    parsers: tuple[str, str] | None
    header_problem: str | None  # If the headers cannot be read, the sizes are estimated from the config.
    tokenizer_problem: str | None


def examine(settings: Settings, folder: Path, planned: Devices | None = None, *, search: bool = False) -> Findings:
    stored = parsers = header_problem = tokenizer_problem = None
    with ThreadPoolExecutor(1) as pool:
        if not settings.skip_tokenizer_init:
            tokenizer = pool.submit(call_in_child, "trunkline.tokenizer.inspection.chosen_parsers", settings)
        try:
            stored = None if settings.load_format == "dummy" else list_tensors_anywhere(settings.model_path, folder)
        except StartupError as error:
            header_problem = str(error)
        arguments = resolve_parallel(settings), folder, stored, planned, search
        model = call_in_child("trunkline.worker.inspection.model.inspect_model", *arguments)
        try:
            parsers = None if settings.skip_tokenizer_init else tokenizer.result()
        except StartupError as error:
            tokenizer_problem = str(error)
    return Findings(model, parsers, header_problem, tokenizer_problem)


def require_servable(settings: Settings, folder: Path) -> None:
    """Refuses only what is sure to stop the start later. The worker checks the rest once it has the weights."""
    logger.info("Checking the model before its weights are downloaded")
    try:
        model, _, header_problem, tokenizer_problem = examine(settings, folder)
    except CommandError as error:
        logger.warning("Downloading unchecked: %s", error)
        return
    if header_problem:
        logger.warning("The tensors are checked after the download: %s", header_problem)
    if problems := [*([] if header_problem else model.problems), *filter(None, [tokenizer_problem])]:
        more = f". `trunkline check` lists {len(problems) - 1} more" if len(problems) > 1 else ""
        raise StartupError(problems[0] + more)
