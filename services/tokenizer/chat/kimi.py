"""From K2.5 on, Kimi was trained on tools declared in TypeScript. Code in the checkpoint writes those."""

import json
import logging
import runpy
from pathlib import Path
from typing import Any

from trunkline.common.errors import StartupError
from trunkline.common.model_files import KIMI_TOOL_ENCODER
from trunkline.common.settings import Settings
from trunkline.tokenizer.chat.capabilities import Message, Tool
from trunkline.tokenizer.chat.template import ChatTemplate

log = logging.getLogger(__name__)

TOOLS_VARIABLE = "tools_ts_str"  # Without it, the template writes the tools as JSON.


class KimiTemplate(ChatTemplate):
    def __init__(self, tokenizer: Any, source: str, settings: Settings, call_format: str, directory: Path) -> None:
        self._declare = None
        if not settings.trust_remote_code:
            log.warning("Tools are shown as JSON. This model expects TypeScript, which needs --trust-remote-code")
        else:
            path = directory / KIMI_TOOL_ENCODER
            try:
                self._declare = runpy.run_path(str(path))["encode_tools_to_typescript_style"]
            except Exception as error:  # The checkpoint's code may raise anything.
                raise StartupError(f"cannot load {path}, which writes this model's tools: {error!r}") from error
        super().__init__(tokenizer, source, settings, call_format)
        self._reserved |= {TOOLS_VARIABLE}  # A request may not set it, since its text would not be escaped.

    def _apply(self, messages: list[Message], tools: list[Tool] | None, options: dict[str, Any]) -> str:
        tools = json.loads(json.dumps(tools, sort_keys=True))  # As the model's own tokenizer orders them.
        if tools and self._declare:
            try:
                options = options | {TOOLS_VARIABLE: self._declare(tools)}
            # That code supports only part of JSON Schema. The model's own tokenizer also falls back to JSON.
            except Exception as error:
                log.debug("Tools are shown as JSON, since TypeScript cannot declare them: %r", error)
        return super()._apply(messages, tools, options)
