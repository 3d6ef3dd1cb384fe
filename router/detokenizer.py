"""Streams a request's text, holding back what is not yet certain.

That is the bytes of an incomplete character, and whatever could be the start of a stop string.
"""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CONTEXT_LENGTHS = range(4, 8)  # A character is four tokens at most, so one of these starts on one.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], context: list[int]) -> None:
        """`context` is tokens that the text continues, which decide on a leading space."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._stream = self._stream_after(context)
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token_id: int) -> str:
        self._undecoded.append(token_id)
        try:
            piece: str | None = self._stream.step(self._tokenizer, token_id)
        except Exception:  # tokenizers raises nothing narrower.
            # SentencePiece spoils a whole run of bytes if one is invalid, even those already sent.
            piece = self._tokenizer.decode(self._undecoded)
            self._stream = self._stream_after([token_id])
        if piece is None:
            return ""
        self._undecoded.clear()
        return self._release(piece) if self._stops else piece

    def flush(self) -> str:
        text = self._release(self._tokenizer.decode(self._undecoded))
        return text if self.stopped else text + self._held

    def _stream_after(self, context: list[int]) -> DecodeStream:
        stream = DecodeStream(skip_special_tokens=True)
        # Start from whole characters, or the context's stray bytes would leak into the text.
        for length in CONTEXT_LENGTHS:
            tail = context[-length:]
            if tail and "\N{REPLACEMENT CHARACTER}" not in self._tokenizer.decode(tail):
                stream.step(self._tokenizer, tail)
                break
        return stream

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
