"""Calls a function of a service in a process of its own, so that the caller imports neither torch nor transformers."""

import gc
import logging
import os
import pickle
import pkgutil
import subprocess
import sys
from typing import Any

from trunkline.cli.errors import CommandError
from trunkline.common.errors import StartupError
from trunkline.common.processes import child_command, die_with_parent, exit_reason


def call_in_child(function: str, *arguments: object) -> Any:
    """`function` is a dotted name. Its StartupError is raised here, and any other failure is a CommandError."""
    child = subprocess.run(child_command(__name__), input=pickle.dumps((function, arguments)), stdout=subprocess.PIPE)
    if child.returncode:
        raise CommandError(f"the check {exit_reason(child.returncode)}")
    if isinstance(result := pickle.loads(child.stdout), StartupError):
        raise result
    return result


def _answer() -> None:
    die_with_parent(int(sys.argv[1]))
    gc.disable()  # A model's build makes millions of objects, and collections would take most of its time.
    function, arguments = pickle.load(sys.stdin.buffer)
    logging.disable(logging.WARNING)  # The services log the same warnings when they start.
    with open(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # What a library prints must not mix with the result.
        try:
            result = pkgutil.resolve_name(function)(*arguments)
        except StartupError as error:
            result = StartupError(str(error))
        pickle.dump(result, pipe)
    os._exit(0)  # Freeing a model's millions of objects would take a second.


if __name__ == "__main__":
    _answer()
