"""Defines the errors that are reported to the user."""

# The engine exits with this code when its GPU self-check fails. It is EX_SOFTWARE of sysexits.h.
SELF_CHECK_EXIT_CODE = 70


class StartupError(Exception):
    """The engine can't start. The message names the cause and the fix."""


class UnsupportedModelError(StartupError):
    """The model is valid, but uses a feature that the engine does not implement."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The bundled engine does not support {what}. Use runtime vllm for this model.")


class RequestError(Exception):
    """A request was refused or has failed. The client receives it in OpenAI's error format."""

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
