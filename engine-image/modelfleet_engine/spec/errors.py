"""The failures that a user can fix."""


class StartupError(Exception):
    """The engine can't start. The message names the cause and the fix."""


class UnsupportedModelError(StartupError):
    """The model is sound, but the engine would run it wrongly."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The bundled engine does not support {what}. Use runtime vllm for this model.")


class RequestError(Exception):
    """A request is refused, or failed. It reaches the client in OpenAI's shape."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after_seconds: int | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after_seconds = retry_after_seconds
