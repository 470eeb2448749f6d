"""The one exception of the offline API."""

from typing import Any


class EngineError(RuntimeError):
    """The engine could not start, has stopped, or refused a call. `status` is a refusal's HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def error_message(reply: dict[str, Any]) -> str:
    """The routes put the cause in `error`, as text or as an object, or else in `message`."""
    error = reply.get("error", reply)
    return error if isinstance(error, str) else error["message"]
