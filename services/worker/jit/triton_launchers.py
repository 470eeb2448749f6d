"""Keeps threads that load Triton kernels at once from getting each other's launchers.

Triton 3.6 builds a C extension for each kernel's signature, and gives them all one name. When CPython loads such a
file for a second time, it writes the file's functions into the module that `sys.modules` has under that name.
"""

import sys
import threading
from types import ModuleType

from triton.runtime import build

_load = build._load_module_from_path
_lock = threading.Lock()


def _load_into_new_module(name: str, path: str) -> ModuleType:
    with _lock:
        sys.modules.pop(name, None)
        return _load(name, path)


def isolate_launchers() -> None:
    build._load_module_from_path = _load_into_new_module
