"""Errors that are the user's to fix."""


class SetupError(Exception):
    """A command cannot go on. The message is one line: the cause, then the cure."""


def last_line(error: BaseException | None) -> str:
    """Ray puts a whole traceback in the message of a remote error."""
    return str(error).strip().rpartition("\n")[2]
