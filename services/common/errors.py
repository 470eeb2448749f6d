"""Errors that are shown to the operator as one line, without a traceback."""


class StartupError(Exception):
    """A service cannot start. The message names the cause and, where there is one, the remedy."""


class TensorError(StartupError):
    """One tensor of a checkpoint or an update cannot be used. `name` is the one that it has in the checkpoint."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name, self._message = name, message

    def __str__(self) -> str:
        return self._message


class FinalStartupError(StartupError):
    """An MTP head cannot be its cause, so the worker does not load the model again without one."""
