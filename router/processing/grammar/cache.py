"""Keeps recent grammars, since an application sends the same schema or tools again and again."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import orjson

from hotstage.router.processing.chat.layout import Layout

MAX_KEPT_CHARACTERS = 16 << 20


def grammar_key(layout: Layout, stop_ids: Sequence[int]) -> bytes:
    return hashlib.sha256(orjson.dumps([layout, stop_ids])).digest()


class GrammarCache:
    """A least-recently-used cache, bounded by the total length of its grammars."""

    def __init__(self) -> None:
        self._grammars: OrderedDict[bytes, str] = OrderedDict()
        self._characters = 0

    def get(self, key: bytes) -> str | None:
        if key in self._grammars:
            self._grammars.move_to_end(key)
        return self._grammars.get(key)

    def keep(self, key: bytes, grammar: str) -> None:
        self._characters += len(grammar) - len(self._grammars.get(key, ""))
        self._grammars[key] = grammar
        while self._characters > MAX_KEPT_CHARACTERS:
            self._characters -= len(self._grammars.popitem(last=False)[1])
