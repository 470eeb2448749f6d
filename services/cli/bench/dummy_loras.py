"""LoRA adapters with no weights, to which a server with `--load-format dummy` gives random ones."""

import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from trunkline.cli.connection import ServerReply
from trunkline.common.model_files import LORA_FILES

_EXPERTS = "experts"
_EXPERT_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@asynccontextmanager
async def loaded(
    session: aiohttp.ClientSession, count: int, rank: int, modules: list[str], model: Any
) -> AsyncIterator[list[str]]:
    """Yields the adapters' names. The workers must see this machine's temporary folder."""
    names = [f"dummy-{index}" for index in range(count)]
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [module for module in modules if module != _EXPERTS],
        "target_parameters": _EXPERT_PARAMETERS if _EXPERTS in modules else None,
    }
    async with AsyncExitStack() as stack:
        for name in names:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trunkline-lora-"))
            # Adapters with the same files would be one adapter.
            Path(folder, LORA_FILES[0]).write_text(json.dumps(config | {"revision": name}))
            body = {"lora_name": name, "model": model}
            await ServerReply.post(session, "load_lora_adapter", body | {"lora_path": folder})
            stack.push_async_callback(ServerReply.post, session, "unload_lora_adapter", body)
        yield names
