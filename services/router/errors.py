"""Why a request is not served. Each HTTP dialect puts these in its own shape."""


class RequestError(Exception):
    """The message is for the client, and names the field at fault if there is one."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.status = status


class MalformedError(RequestError):
    """The body is not JSON, or a field has the wrong type."""


class UnavailableError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, 503)
