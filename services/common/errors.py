"""Errors that are shown to the operator as one line, without a traceback."""


class StartupError(Exception):
    """A service cannot start. The message names the cause and, where there is one, the remedy."""
