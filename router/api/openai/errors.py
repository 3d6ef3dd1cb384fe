"""An error as OpenAI's API words it."""

from hotstage.router import Json
from hotstage.router.api.errors import status_of
from hotstage.router.errors import ApiError


def error_body(error: ApiError) -> Json:
    kind = "server_error" if status_of(error) >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}
