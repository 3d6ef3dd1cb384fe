"""Streams a request's text, holding back what is not yet certain.

That is the bytes of an incomplete character, and whatever could be the start of a stop string.
"""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], context: list[int]) -> None:
        """`context` is tokens that the text continues, which decide on a leading space."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._stream = DecodeStream(skip_special_tokens=True)
        if context:
            self._stream.step(tokenizer, context)
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token_id: int) -> str:
        piece: str | None = self._stream.step(self._tokenizer, token_id)
        if piece is None:
            self._undecoded.append(token_id)
            return ""
        self._undecoded.clear()
        return self._release(piece) if self._stops else piece

    def flush(self) -> str:
        text = self._release(self._tokenizer.decode(self._undecoded))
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
