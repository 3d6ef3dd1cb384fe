"""Reads a policy file. An error names the file, the line and the key."""

from pathlib import Path

from hotstage.config.policy.document import explain, parse_document
from hotstage.config.policy.file import TOP_KEYS, Config
from hotstage.config.policy.keys import read_keys
from hotstage.config.policy.kinds import PolicyError
from hotstage.config.policy.resolve import resolve
from hotstage.errors import SetupError


def load_config(path: Path | None) -> Config:
    """What the policy file at `path` says. With no file, every key has its default."""
    return parse_config(read_file(path), path) if path else Config()


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def parse_config(content: bytes, path: Path) -> Config:
    """What a policy file says, given the `content` that was read from `path`."""
    document = parse_document(content, path)
    try:
        return resolve(read_keys(TOP_KEYS, {} if document is None else document), path.parent)
    except PolicyError as error:
        raise SetupError(explain(error, document, path)) from None
