"""The offline API: a model that a Python program holds, with no server to start by hand."""

from trunkline.offline.engine import Engine
from trunkline.offline.errors import EngineError

__all__ = ["Engine", "EngineError"]
