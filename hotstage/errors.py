"""Errors that are the user's to fix."""


class SetupError(Exception):
    """A command cannot go on. The message is one line: the cause, then the cure."""
