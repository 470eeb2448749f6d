class UnusableInputError(Exception):
    """The client's input is at fault, and the client gets this message with a 400."""
