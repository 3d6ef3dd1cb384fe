"""The model's tokenizer and chat template."""

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch.
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hotstage.router.detokenizer import Detokenizer
from hotstage.router.request import ApiError

BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
FIRST_PREFIX_CHARACTERS = 1 << 16


class Text:
    def __init__(
        self, folder: Path, chat_template: str | None, too_many_tokens: float = math.inf
    ) -> None:
        """A text is encoded only in part once that part is known to have too many tokens."""
        self._too_many_tokens = too_many_tokens
        self._templates = PreTrainedTokenizerFast.from_pretrained(folder)
        self._templates.chat_template = chat_template or self._templates.chat_template
        self._tokenizer: Tokenizer = self._templates.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._is_byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._visible_bytes = functools.cache(self._bytes_unless_special)
        self.eos_id: int | None = self._templates.eos_token_id

    def encode_prompt(self, prompt: str) -> list[int]:
        return self._encode(prompt, add_special_tokens=True)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._templates.chat_template:
            raise ApiError(
                "messages: this model has no chat template. Use /v1/completions, or set "
                "model.chat_template in the policy file.",
                param="messages",
            )
        try:
            rendered = self._templates.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            message = f"messages: the chat template refused them: {error}"
            raise ApiError(message, param="messages") from None
        return self._encode(str(rendered), add_special_tokens=False)  # The template wrote any BOS.

    def detokenizer(self, stops: Sequence[str], continues_text: bool) -> Detokenizer:
        # SentencePiece puts a space before the first word of a text, which is no part of it.
        drops_leading_space = not (continues_text or self._is_byte_level)
        return Detokenizer(self._visible_bytes, stops, drops_leading_space)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self._added:
            return piece.encode()
        if self._is_byte_level:
            return b"".join(BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def _bytes_unless_special(self, token_id: int) -> bytes:
        is_special = token_id in self._added and self._added[token_id].special
        return b"" if is_special else self.token_bytes(token_id)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Megabytes of text would take seconds and gigabytes, so try ever longer prefixes.
        length = FIRST_PREFIX_CHARACTERS
        while True:
            # Unlike `encode`, the batch call releases the GIL.
            (encoding,) = self._tokenizer.encode_batch_fast(
                [text[:length]], add_special_tokens=add_special_tokens
            )
            if length >= len(text) or len(encoding) >= self._too_many_tokens:
                return list(encoding.ids)
            length *= 4
