"""Names the ways in which a request can end, and builds the gateway's own error replies."""

import json
from enum import StrEnum

RETRY_AFTER_SECONDS = 5


class RequestOutcome(StrEnum):
    OK = "ok"
    CLIENT_ERROR = "client_error"
    UNAUTHORIZED = "unauthorized"
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    WAKE_TIMEOUT = "wake_timeout"
    TIMEOUT = "timeout"
    ERROR = "error"
    DISCONNECTED = "disconnected"


class Refusal(Exception):
    """An error that the gateway itself answers with, in OpenAI's format."""

    def __init__(
        self, status: int, code: str, message: str, outcome: RequestOutcome = RequestOutcome.CLIENT_ERROR
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.outcome = outcome

    def body(self) -> bytes:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return json.dumps({"error": error}).encode()

    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(RETRY_AFTER_SECONDS)}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}


def no_such_model(namespace: str, name: str) -> Refusal:
    message = (
        f"There is no InferenceService {name[:253]!r} in the namespace {namespace}. "
        f"GET /{namespace}/v1/models lists them."
    )
    return Refusal(404, "model_not_found", message)
