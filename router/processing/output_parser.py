"""Splits an answer, as it streams, into its thinking, its text and its tool calls.

It holds back only what could be the start of a tag, so the pieces add up to the same whole
however the text was cut. The grammar has already made sure that every call is well formed.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import regex

from hotstage.router.processing.chat.layout import Layout, Thinking
from hotstage.router.processing.chat.tool_formats import END_THINK, GAP, THINK, as_regex

THINKING_STARTS = regex.compile(GAP + THINK)
THINKING_ENDS = regex.compile(GAP + END_THINK)
# Patterns that listed a request's own tools would have to be compiled on the event loop.
ANY_NAME = r"[\w.:/-]+"


class Kind(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()  # The start of a call. The piece's text is the tool's name.
    ARGUMENTS = auto()  # Part of the latest call's arguments.
    MARKUP = auto()  # All the rest: tags, the space around them, and the wrapping of calls.


class Piece(NamedTuple):
    kind: Kind
    text: str


class OutputParser:
    """A state machine that cuts one answer's text into pieces of each kind.

    Each `_in_...` method is a state. It reads what it can, and returns True if the state changed.
    """

    def __init__(self, layout: Layout, keeps_markup: bool = False) -> None:
        self.calls = 0  # The number of calls whose arguments are complete.
        self.thinking_tokens = 0
        self._layout = layout
        self._keeps_markup = keeps_markup
        self.unread = ""
        self._has_stopped = False
        self._pieces: list[Piece] = []
        self._skips_space = layout.thinking is Thinking.BEGUN
        self._arguments = _JsonObject()
        first_states: dict[Thinking, Callable[[], bool]] = {
            Thinking.NEVER: self._in_answer,
            Thinking.OPTIONAL: self._in_opening,
            Thinking.BEGUN: self._in_thinking,
        }
        self._state = first_states[layout.thinking]
        if layout.tools.allowed:
            call_format = layout.call_format
            self._first_call = regex.compile(GAP + call_format.first_head(ANY_NAME))
            self._next_call = regex.compile(call_format.next_head(ANY_NAME))
            self._name_so_far = regex.compile(f'{GAP}{as_regex(call_format.before_name)}([^"]*"?)')

    @property
    def is_in_a_call(self) -> bool:
        return self._state == self._in_arguments

    @property
    def could_be_content(self) -> bool:
        """Whether the unread text would count as content if the answer were cut off here."""
        is_in_the_answer = self._state in (self._in_opening, self._in_answer)
        is_ambiguous = len(self.unread.strip()) <= 1  # Such as a line break, or "<".
        return is_in_the_answer and is_ambiguous and not self._layout.tools.is_required

    def read(self, text: str, finish_reason: str = "") -> list[Piece]:
        """Takes one token's text, and returns the pieces that are now certain."""
        self.unread += text
        # In an answer that is cut short, the start of some markup is still taken for markup.
        self._has_stopped = finish_reason == "stop"
        was_thinking = self._state == self._in_thinking
        while self._has_text() and self._state():
            pass
        is_thinking = self._state == self._in_thinking
        if finish_reason and (is_thinking or self.could_be_content):
            self._take(len(self.unread), Kind.REASONING if is_thinking else Kind.CONTENT)
        self.thinking_tokens += was_thinking or is_thinking
        pieces, self._pieces = self._pieces, []
        return pieces

    def _has_text(self) -> bool:
        if self._skips_space:
            self._take(len(self.unread) - len(self.unread.lstrip()), Kind.MARKUP)
            self._skips_space = not self.unread
        return bool(self.unread)

    def _in_opening(self) -> bool:
        start = THINKING_STARTS.match(self.unread, partial=not self._has_stopped)
        if start is None:
            self._state = self._in_answer
        elif start.partial:
            return False
        else:
            self._take(start.end(), Kind.MARKUP)
            self._state, self._skips_space = self._in_thinking, True
        return True

    def _in_thinking(self) -> bool:
        if not self._take_until(THINKING_ENDS, Kind.REASONING):
            return False
        self._state, self._skips_space = self._in_answer, True
        return True

    def _in_answer(self) -> bool:
        if self._layout.tools.allowed and self._may_hold_a_call():
            return self._start_call(self._take_until(self._first_call, Kind.CONTENT))
        self._state = self._in_text
        return True

    def _may_hold_a_call(self) -> bool:
        if self._layout.calls_follow_text:
            return True
        if not self._first_call.match(self.unread, partial=not self._has_stopped):
            return False
        if self._layout.call_format.marker or not (name := self._name_so_far.match(self.unread)):
            return True
        # With no marker, only the name of a tool tells a call from other JSON.
        return any(f'{tool.name}"'.startswith(name[1]) for tool in self._layout.tools.allowed)

    def _in_text(self) -> bool:
        self._take(len(self.unread), Kind.CONTENT)
        return False

    def _in_arguments(self) -> bool:
        length = self._arguments.length_in(self.unread)
        self._take(length or len(self.unread), Kind.ARGUMENTS)
        if length:
            self.calls += 1
            self._state = self._in_between
        return bool(length)

    def _in_between(self) -> bool:
        return self._start_call(self._take_until(self._next_call, Kind.MARKUP))

    def _start_call(self, head: regex.Match[str] | None) -> bool:
        if head:
            self._pieces.append(Piece(Kind.CALL, head[1]))
            self._state, self._skips_space = self._in_arguments, True
        return bool(head)

    def _take_until(self, pattern: regex.Pattern[str], kind: Kind) -> regex.Match[str] | None:
        """Emits the text that surely precedes the pattern, and returns a complete match."""
        match = pattern.search(self.unread, partial=not self._has_stopped)
        self._take(match.start() if match else len(self.unread), kind)
        if match is None or match.partial:
            return None
        self._take(len(match[0]), Kind.MARKUP)
        return match

    def _take(self, length: int, kind: Kind) -> None:
        text, self.unread = self.unread[:length], self.unread[length:]
        if text and (self._keeps_markup or kind is not Kind.MARKUP):
            self._pieces.append(Piece(kind, text))


class _JsonObject:
    """Finds where each object ends, in text that comes in parts."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def length_in(self, part: str) -> int | None:
        """The number of this part's characters that end the object, or None if it goes on."""
        for length, character in enumerate(part, start=1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if self._depth == 0:
                    return length
        return None
