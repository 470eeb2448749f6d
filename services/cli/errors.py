class CommandError(Exception):
    """A command cannot go on. The message is shown as one line, without a traceback."""
