"""Translates a schema's `pattern`, which is about a string's value, into one about its JSON.

Groups, choices and repeats stay as they are. Whatever stands for one character becomes the regex
for every way to write such a character.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import regex

from hotstage.router.chat.json_schema import strings
from hotstage.router.chat.json_schema.faults import Budget, MalformedError, UnenforceableError

PART = regex.compile(
    r"""
      (?P<start> \^ | \\A )
    | (?P<end> \$ | \\[zZ] )
    | (?P<unenforceable> \\[bBk1-9] | \(\?(?! : | P?<\w+> ) | [*+?]\+ )
    | (?P<open> \( (?: \?: | \?P?<\w+> )? )
    | (?P<close> \) )
    | (?P<bar> \| )
    | (?P<repeat> (?: [*+?] | \{\d+(?:,\d*)?\} ) \?? )
    | (?P<set> \[ \^? (?: \[:\w+:\] | \\. | [^\]\\] )* \] | \.
        | \\[pPux]\{[^}]*\} | \\[pP]\w | \\u\w{4} | \\U\w{8} | \\x\w\w | \\\w )
    | \\? (?P<literal> . )
    """,
    regex.VERBOSE | regex.DOTALL,
)
LEADING_FLAGS = regex.compile(r"\^?\(\?([is]+)\)")
# In JSON Schema, as in JavaScript, these know only ASCII.
ASCII_CLASSES = {
    "d": "0-9",
    "D": r"\x00-/:-\U0010ffff",
    "w": "_0-9A-Za-z",
    "W": r"\x00-/:-@\[-^`{-\U0010ffff",
}
BEYOND_ASCII = regex.compile(r"\\[pPsSuUx]|\[:|\(\?\w*i|[^\x00-\x7f]")
STEPS_PER_SEARCH = 1000  # Of all of Unicode, for the characters in a set.
ANYTHING = strings.ANY_CHARACTER + "*"


@dataclass(frozen=True, slots=True)
class _Part:
    kind: str  # "start", "end", "group" or "regex".
    regex: str = ""
    branches: tuple[tuple["_Part", ...], ...] = ()


def translate(pattern: str, budget: Budget) -> str:
    """A terminal for the JSON strings in whose value the pattern is found."""
    flags = ""
    if leading := LEADING_FLAGS.match(pattern):
        flags = f"(?{leading[1]})"
        pattern = pattern.replace(flags, "", 1)
    whole = _Parser(pattern, flags, budget).group(is_outermost=True)
    return strings.quoted(_regex_of(whole, is_first=True, is_last=True))


class _Parser:
    def __init__(self, pattern: str, flags: str, budget: Budget) -> None:
        self._matches: Iterator[regex.Match[str]] = PART.finditer(pattern)
        self._flags = flags
        self._budget = budget
        self._sets: dict[str, str] = {}

    def group(self, is_outermost: bool = False) -> _Part:
        branches: list[list[_Part]] = [[]]
        is_closed = False
        for match in self._matches:
            if match.lastgroup == "close":
                is_closed = True
                break
            if match.lastgroup == "bar":
                branches.append([])
            elif match.lastgroup == "repeat":
                branches[-1].append(_repeated(branches[-1], match[0]))
            else:
                branches[-1].append(self._part(match))
        if is_closed == is_outermost:
            raise MalformedError("a pattern's brackets do not match")
        return _Part("group", branches=tuple(map(tuple, branches)))

    def _part(self, match: regex.Match[str]) -> _Part:
        match match.lastgroup:
            case "start" | "end" as anchor:
                return _Part(anchor)
            case "open":
                return self.group()
            case "unenforceable":
                raise UnenforceableError(f"a pattern has {match[0]}, which a grammar cannot match")
            case "literal" if match[0] in ("[", "\\"):
                raise MalformedError(f"a pattern has a stray {match[0]}")
            case "literal" if "i" not in self._flags:
                return _Part("regex", strings.spelled(match["literal"]))
        return _Part("regex", self._one_character(match[0]))

    def _one_character(self, source: str) -> str:
        if source not in self._sets:
            expression = self._flags + _in_pythons_syntax(source)
            self._budget.spend(STEPS_PER_SEARCH if BEYOND_ASCII.search(expression) else 1)
            self._sets[source] = strings.one_of(_spans_of(expression))
        return self._budget.spend_on(self._sets[source])


def _repeated(branch: list[_Part], repeat: str) -> _Part:
    """Takes the last part off the branch. Whether a repeat is lazy changes no match's existence."""
    if not branch:
        raise MalformedError(f"a pattern has nothing before {repeat}")
    greedy = repeat[0] + repeat[1:].removesuffix("?")
    return _Part("regex", f"(?:{_regex_of(branch.pop(), is_first=False, is_last=False)}){greedy}")


def _regex_of(part: _Part, is_first: bool, is_last: bool) -> str:
    """Any text may come before the first part and after the last, unless that is an anchor."""
    if part.kind == "group":
        branches = (branch or (_Part("regex"),) for branch in part.branches)
        return f"(?:{'|'.join(_joined(branch, is_first, is_last) for branch in branches)})"
    if (part.kind == "start" and not is_first) or (part.kind == "end" and not is_last):
        raise UnenforceableError("a pattern has an anchor in its middle")
    before = ANYTHING if is_first and part.kind != "start" else ""
    after = ANYTHING if is_last and part.kind != "end" else ""
    return before + part.regex + after


def _joined(branch: tuple[_Part, ...], is_first: bool, is_last: bool) -> str:
    return "".join(
        _regex_of(part, is_first and index == 0, is_last and index == len(branch) - 1)
        for index, part in enumerate(branch)
    )


def _in_pythons_syntax(source: str) -> str:
    def rewrite(escape: regex.Match[str]) -> str:
        dash = r"\-" if escape["dash"] else ""  # Next to a class, a dash makes no range.
        if escape["letter"] in ASCII_CLASSES:
            return dash + ASCII_CLASSES[escape["letter"]]
        return rf"{escape['dash']}\U{escape['code']:0>8}" if escape["code"] else escape[0]

    if source in ("[^]", "[]"):
        return "(?s:.)" if source == "[^]" else strings.NOTHING
    if source.startswith("\\"):
        source = f"[{source}]"
    return regex.sub(r"(?P<dash>-?)\\(?:[ux]\{(?P<code>\w+)\}|(?P<letter>.))", rewrite, source)


@functools.lru_cache(256)
def _spans_of(expression: str) -> list[strings.Span]:
    try:
        runs = regex.compile(f"{expression}+", cache_pattern=False)
    except regex.error as error:
        raise MalformedError(f"a pattern has a bad set of characters: {error}") from None
    # Most sets treat all that is beyond ASCII alike, and then one such character stands for all.
    last = strings.LAST_CODE_POINT if BEYOND_ASCII.search(expression) else 0x80
    characters = np.arange(last + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    spans = [(run.start(), run.end() - 1) for run in runs.finditer(characters, concurrent=True)]
    return [(low, strings.LAST_CODE_POINT if high == last else high) for low, high in spans]
