"""Reads a policy file. An error names the file, the line and the key."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hotstage.config.policy.document import PolicyError, explain, parse_document
from hotstage.config.policy.resolve import resolve
from hotstage.config.policy.sections import PolicyFile
from hotstage.config.policy.types import Policy
from hotstage.errors import SetupError

# In place of pydantic's words, which speak of Python's types.
PLAIN_WORDS = {
    "dict_type": "expected names with values, each as `NAME: ...`",
    "list_type": "expected a list, with `- ` before each item",
    "missing": "is required",
    "too_short": "needs a value",
}


def load_policy(path: Path) -> Policy:
    return parse_policy(read_policy(path), path)


def read_policy(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def parse_policy(content: bytes, path: Path) -> Policy:
    """The policy in `content`, which was read from `path`."""
    document = parse_document(content, path)
    try:
        return resolve(_validate(document), path.parent)
    except PolicyError as error:
        raise SetupError(explain(error, document, path)) from None


def _validate(document: Any) -> PolicyFile:
    try:
        return PolicyFile.model_validate({} if document is None else document)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    place = tuple(step for step in error["loc"] if step != "[key]")
    cause = error.get("ctx", {}).get("error") or PLAIN_WORDS.get(error["type"], error["msg"])
    if isinstance(cause, PolicyError):
        place += cause.place
    raise PolicyError(place, str(cause))
