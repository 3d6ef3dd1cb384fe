"""What every API does with an error: its status, its headers, and the log of our own faults."""

import logging
import traceback

from hotstage.config.policy.types import CLASS_HEADER
from hotstage.router import Json
from hotstage.router.errors import ApiError, ErrorKind, Receipt

log = logging.getLogger(__name__)

HTTP_STATUSES = {
    ErrorKind.INVALID: 400,
    ErrorKind.UNAUTHENTICATED: 401,
    ErrorKind.FORBIDDEN: 403,
    ErrorKind.NOT_FOUND: 404,
    ErrorKind.TIMEOUT: 408,
    ErrorKind.CONFLICT: 409,
    ErrorKind.TOO_LARGE: 413,
    ErrorKind.OVERLOADED: 429,
    ErrorKind.HEADERS_TOO_LARGE: 431,
    ErrorKind.INTERNAL: 500,
    ErrorKind.UNAVAILABLE: 503,
}


def status_of(error: ApiError) -> int:
    return HTTP_STATUSES[error.kind]


def error_body(error: ApiError) -> Json:
    """An error in OpenAI's form, which the server's own routes use too."""
    kind = "server_error" if status_of(error) >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def receipt_headers(receipt: Receipt) -> dict[str, str]:
    return {
        "x-request-id": receipt.request_id,
        "x-route": receipt.route,
        CLASS_HEADER: receipt.traffic_class,
    }


def headers_of(error: ApiError) -> dict[str, str]:
    """An error's headers, which gRPC sends as trailing metadata."""
    headers = {}
    if error.retry_after_s is not None:
        headers["retry-after"] = str(error.retry_after_s)
    if error.kind is ErrorKind.UNAUTHENTICATED:
        headers["www-authenticate"] = "Bearer"
    if error.forbids_retry:
        headers["x-should-retry"] = "false"  # OpenAI's clients obey it.
    return headers | (receipt_headers(error.receipt) if error.receipt else {})


def our_fault(error: Exception, occasion: str) -> ApiError:
    """Logs where an unexpected exception arose, but not its message, which may quote a prompt."""
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s met %s:\n%s", occasion, type(error).__name__, place)
    return ApiError("Hotstage failed. See the router's log.", ErrorKind.INTERNAL)


def forget_request(error: BaseException) -> None:
    """Frees the body that an error's frames would keep until the next collection of cycles."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = error.__context__ = None
