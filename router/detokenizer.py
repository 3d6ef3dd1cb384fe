"""Streams a request's text, holding back what is not yet certain.

That is the bytes of an incomplete character, and whatever could be the start of a stop string.
It works on each token's bytes, since the tokenizer's own stream decodes several tokens for
each new one, and fails on some invalid bytes that a model can sample.
"""

import codecs
from collections.abc import Callable, Sequence


class Detokenizer:
    def __init__(
        self,
        bytes_of: Callable[[int], bytes],
        stops: Sequence[str],
        drops_leading_space: bool,
        min_tokens: int,
    ) -> None:
        """No stop string that begins in the first `min_tokens` tokens counts."""
        self.stopped = False
        self._bytes_of = bytes_of
        self._stops = stops
        self._drops_space = drops_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._unstoppable_tokens = min_tokens

    def push(self, token_id: int) -> str:
        piece = self._decoder.decode(self._bytes_of(token_id))
        if self._drops_space and piece:
            self._drops_space = False
            piece = piece.removeprefix(" ")
        if not self._stops:
            return piece
        self._unstoppable_tokens -= 1
        return piece if self._unstoppable_tokens >= 0 else self._release(piece)

    def flush(self) -> str:
        text = self._release(self._decoder.decode(b"", final=True))
        return text if self.stopped else text + self._held

    def _release(self, piece: str) -> str:
        text = self._held + piece
        found = [index for stop in self._stops if (index := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)]
        certain = next(index for index in range(len(text) + 1) if self._may_stop(text[index:]))
        self._held = text[certain:]
        return text[:certain]

    def _may_stop(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)


class Offsets:
    """Counts the characters of a text that comes as the bytes of its tokens."""

    def __init__(self, start: int = 0) -> None:
        self._decoded = start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, piece: bytes) -> int:
        """The offset of this token. A character belongs to the token in which it begins."""
        unfinished, _ = self._decoder.getstate()
        offset = self._decoded + bool(unfinished)
        self._decoded += len(self._decoder.decode(piece))
        return offset
