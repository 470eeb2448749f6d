"""trunkline: a server for mixture-of-experts language models. Only `Engine` and `EngineError` are public."""

import importlib
from typing import Any

__all__ = ["Engine", "EngineError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports the offline API at its first use, so that importing this package stays quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("trunkline.offline"), name)
