"""The two forms that logprobs take."""

from hotstage.protos.worker_pb2 import Token
from hotstage.router.request import Json
from hotstage.router.text import Text

CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # In UTF-8, these begin no character.


def chat_logprob(token: Token, text: Text) -> Json:
    def describe(token_id: int, logprob: float) -> Json:
        return {
            "token": text.token_text(token_id),
            "logprob": logprob,
            "bytes": list(text.token_bytes(token_id)),
        }

    top = list(map(describe, token.top_ids, token.top_logprobs))
    return describe(token.id, token.logprob) | {"top_logprobs": top}


def no_columns() -> dict[str, list[object]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


class LogprobColumns:
    """One choice's, in a text completion."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._offset = 0  # In characters of the choice's text.
        self._columns = no_columns()

    def add_prompt(self, prompt: str, tokens: list[Token]) -> None:
        encoded, position = prompt.encode(), 0
        for token in tokens:
            piece = self._text.token_bytes(token.id)
            # The tokenizer may have put a BOS or a space in front, which are not in the text.
            if not encoded.startswith(piece, position):
                piece = piece.removeprefix(b" ")
            if not encoded.startswith(piece, position):
                piece = b""
            self._add(token, piece)
            position += len(piece)
        self._offset = len(prompt)

    def add_output(self, token: Token) -> None:
        self._add(token, self._text.visible_bytes(token.id))

    def take(self) -> dict[str, list[object]]:
        """What has been added since the last time."""
        columns, self._columns = self._columns, no_columns()
        return columns

    def _add(self, token: Token, piece: bytes) -> None:
        is_scored = token.HasField("logprob")  # Nothing predicts a prompt's first token.
        self._columns["tokens"].append(self._text.token_text(token.id))
        self._columns["token_logprobs"].append(token.logprob if is_scored else None)
        self._columns["top_logprobs"].append(self._top(token) if is_scored else None)
        self._columns["text_offset"].append(self._offset)
        self._offset += len(piece.translate(None, CONTINUATION_BYTES))

    def _top(self, token: Token) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in zip(token.top_ids, token.top_logprobs, strict=True):
            top.setdefault(self._text.token_text(token_id), logprob)  # The better twin stays.
        top.setdefault(self._text.token_text(token.id), token.logprob)
        return top
