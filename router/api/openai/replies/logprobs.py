"""The two forms that logprobs take."""

from collections.abc import Iterable

from hotstage.protos.worker_pb2 import Token
from hotstage.router import Json
from hotstage.router.processing.detokenizer import Offsets
from hotstage.router.processing.tokenizer import Tokenizer
from hotstage.router.scheduling.request import Echo


def chat_logprob(token: Token, text: Tokenizer) -> Json:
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

    def __init__(self, text: Tokenizer) -> None:
        self._text = text
        self._offsets = Offsets()
        self._columns = no_columns()

    def add_prompt(self, echo: Echo, tokens: Iterable[Token]) -> None:
        for token, offset in zip(tokens, echo.offsets, strict=True):
            self._add(token, offset)
        self._offsets = Offsets(start=len(echo.text))

    def add_output(self, token: Token) -> None:
        self._add(token, self._offsets.advance(self._text.visible_bytes(token.id)))

    def take(self) -> dict[str, list[object]]:
        """What has been added since the last time."""
        columns, self._columns = self._columns, no_columns()
        return columns

    def _add(self, token: Token, offset: int) -> None:
        is_scored = token.HasField("logprob")  # Nothing predicts a prompt's first token.
        self._columns["tokens"].append(self._text.token_text(token.id))
        self._columns["token_logprobs"].append(token.logprob if is_scored else None)
        self._columns["top_logprobs"].append(self._top(token) if is_scored else None)
        self._columns["text_offset"].append(offset)

    def _top(self, token: Token) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in zip(token.top_ids, token.top_logprobs, strict=True):
            top.setdefault(self._text.token_text(token_id), logprob)  # The better twin stays.
        top.setdefault(self._text.token_text(token.id), token.logprob)
        return top
