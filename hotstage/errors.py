"""Errors that are the user's to fix."""

import re


class SetupError(Exception):
    """A command cannot go on. The message is one line: the cause, then the cure."""


def last_line(error: BaseException | str | None) -> str:
    """Ray puts a whole traceback in the message of a remote error."""
    return str(error).strip().rpartition("\n")[2]


def setup_error_in(traceback: str) -> str | None:
    """The message of the SetupError that ended another process, if that is what ended it."""
    last_raised = traceback.rpartition("Traceback (most recent call last):")[2]
    found = re.search(r"^[\w.]*SetupError: (.+)", last_raised, re.MULTILINE | re.DOTALL)
    return " ".join(found[1].split()) if found else None
