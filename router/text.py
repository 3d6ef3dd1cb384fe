"""The model's tokenizer and chat template."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch.
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hotstage.router.detokenizer import Detokenizer
from hotstage.router.request import ApiError, Json

BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
FIRST_PREFIX_CHARACTERS = 1 << 16
# As variables, these would be taken for transformers' own arguments, such as another template.
RESERVED_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
    "conversations",
    "messages",
}


class Text:
    def __init__(self, folder: Path, chat_template: str | None) -> None:
        self._templates = PreTrainedTokenizerFast.from_pretrained(folder)
        self._templates.chat_template = chat_template or self._templates.chat_template
        self._tokenizer: Tokenizer = self._templates.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: token_id for token_id, token in self._added.items()}
        self._bytes_showing = functools.cache(self._find_bytes_showing)
        self.is_byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self.eos_id: int | None = self._templates.eos_token_id
        self.template_source = str(self._templates.chat_template)  # Some models have several.
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_text = functools.cache(self._token_text)
        self.visible_bytes = self._bytes_showing(())

    def encode_prompt(
        self, prompt: str, add_special_tokens: bool = True, too_many: float = math.inf
    ) -> list[int]:
        """It is encoded only in part once that part is known to have too many tokens."""
        # Megabytes of text would take seconds and gigabytes, so try ever longer prefixes.
        length = FIRST_PREFIX_CHARACTERS
        while True:
            # Unlike `encode`, the batch call releases the GIL.
            (encoding,) = self._tokenizer.encode_batch_fast(
                [prompt[:length]], add_special_tokens=add_special_tokens
            )
            if length >= len(prompt) or len(encoding) >= too_many:
                return list(encoding.ids)
            length *= 4

    def encode_chat(self, messages: list[Json]) -> list[int]:
        prompt = self.render_chat(messages, tools=None, variables={})
        return self.encode_prompt(prompt, add_special_tokens=False)  # The template wrote any BOS.

    def render_chat(self, messages: list[Json], tools: list[Any] | None, variables: Json) -> str:
        if not self._templates.chat_template:
            raise ApiError(
                "messages: this model has no chat template. Use /v1/completions, or set "
                "model.chat_template in the policy file.",
                param="messages",
            )
        if reserved := RESERVED_VARIABLES.intersection(variables):
            message = f"chat_template_kwargs: {min(reserved)!r} is not yours to set. Leave it out."
            raise ApiError(message, param="chat_template_kwargs", code="invalid_value")
        try:
            rendered = self._templates.apply_chat_template(
                messages, tools, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            message = f"messages: the chat template refused them: {error!s:.500}"
            raise ApiError(message, param="messages") from None
        return str(rendered)

    def decode(self, token_ids: list[int]) -> str:
        (text,) = self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def detokenizer(
        self,
        stops: Sequence[str],
        continues_text: bool,
        tags: tuple[str, ...] = (),
        min_tokens: int = 0,
    ) -> Detokenizer:
        """It hides every special token but these tags."""
        # SentencePiece puts a space before the first word of a text, which is no part of it.
        drops_leading_space = not (continues_text or self.is_byte_level)
        return Detokenizer(self._bytes_showing(tags), stops, drops_leading_space, min_tokens)

    def added_id(self, tag: str) -> int | None:
        return self._added_ids.get(tag)

    def _token_bytes(self, token_id: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self._added:
            return piece.encode()
        if self.is_byte_level:
            return b"".join(BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def _token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def _find_bytes_showing(self, tags: tuple[str, ...]) -> Callable[[int], bytes]:
        hidden = {i for i, t in self._added.items() if t.special and t.content not in tags}
        return functools.cache(lambda i: b"" if i in hidden else self.token_bytes(i))
