"""Errors that are returned to the client. Each API renders them in its own format."""


class RequestError(Exception):
    """The message is for the client, and names the field at fault if there is one.

    `code` is OpenAI's name for a failure that clients handle by name.
    """

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code


class MalformedError(RequestError):
    """The body is not JSON, or a field has the wrong type."""


class ContextOverflowError(RequestError):
    """The prompt and the requested output do not fit in the context.

    Agents shorten their history on this error, and many detect it by its wording. Claude Code reads the two numbers
    after "prompt is too long"; litellm and opencode look for "this model's maximum context length is"; inside a
    stream, LangChain looks for "exceeds the context window".
    """

    def __init__(self, context_length: int, cause: str) -> None:
        message = (
            f"{cause}. The request exceeds the context window: this model's maximum context length is "
            f"{context_length} tokens"
        )
        super().__init__(message, 400, "context_length_exceeded")

    @classmethod
    def of_prompt(cls, context_length: int, field: str, length: int, longest: int) -> "ContextOverflowError":
        cause = f"prompt is too long: {length} tokens > {longest} maximum ({field} has at least that many)"
        return cls(context_length, cause)


class UnavailableError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, 503)
