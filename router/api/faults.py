"""What becomes of an exception that nobody expected."""

import logging
import traceback

from hotstage.router.request import ApiError

log = logging.getLogger(__name__)


def our_fault(error: Exception, occasion: str) -> ApiError:
    """Logs where it arose, but not its message, which may quote a prompt."""
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s met %s:\n%s", occasion, type(error).__name__, place)
    return ApiError("Hotstage failed. See the router's log.", status=500)


def forget_request(error: BaseException) -> None:
    """Frees the body that an error's frames would keep until the next collection of cycles."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = error.__context__ = None
