"""Turns a policy file's bytes into a tree of text, and a place in that tree into a line."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from hotstage.config.policy.kinds import PolicyError
from hotstage.errors import SetupError

# The parser quotes the file's values after these words, and a value may be an API key.
_QUOTED_VALUES = re.compile(r"( with value |(?<=alias) |(?<=handle) ).*", re.DOTALL)


class _AsTyped(RoundTripConstructor):
    """Leaves scalars as text, so that a header's `1.10` or an API key's `007` stays as typed."""

    def construct_scalar(self, node: Any) -> str:
        """JSON spells an emoji as two escapes, which YAML alone would leave as two halves."""
        text: str = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")


for _kind in ("bool", "int", "float", "timestamp"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_kind}", _AsTyped.construct_scalar)


def parse_document(content: bytes, path: Path) -> Any:
    yaml = YAML()
    yaml.Constructor = _AsTyped
    try:
        return yaml.load(content)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        problem = _QUOTED_VALUES.sub("", error.problem or error.context)
        message = f"{path}, line {line}: not valid YAML: {problem}. {_syntax_cure(content)}"
        raise SetupError(printable(message)) from None
    except YAMLError:
        raise SetupError(f"{path} is not plain text in UTF-8. Save it as UTF-8.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} has a \\u escape of half a character. Mend it.") from None
    except (AssertionError, OverflowError, RecursionError, TypeError, ValueError):
        # The parser lets these out for a few faults, such as a mapping in a key's place.
        raise SetupError(f"{path} is not valid YAML. Check its brackets and quotes.") from None


def _syntax_cure(content: bytes) -> str:
    cure = "Check the colons, quotes and indents, and use plain spaces, not tabs."
    for number, line in enumerate(content.splitlines(), start=1):
        if "\N{NO-BREAK SPACE}".encode() in line:  # Pasted from a web page, and invisible.
            return f"{cure} Line {number} has a no-break space."
    return cure


def explain(error: PolicyError, document: Any, path: Path) -> str:
    """One line that gives the file, the line, the key and the fault."""
    node = document
    line = 0
    key_path = ""
    for step in error.place:
        if isinstance(step, str):
            key_path += f".{step}"
            is_present = isinstance(node, CommentedMap) and step in node
        else:
            is_present = isinstance(node, CommentedSeq)  # Or else one value stands for a list.
            key_path += f"[{step}]" if is_present else ""
        if is_present:
            positions = node.lc.data or {}  # A key merged in with `<<` has none.
            line = positions[step][0] if step in positions else line
        node = node[step] if is_present else None
    where = key_path.removeprefix(".") or "the file"
    return printable(f"{path}, line {line + 1}: {where}: {error}")


def printable(text: str) -> str:
    """Shows line breaks, control codes and invisible characters as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
