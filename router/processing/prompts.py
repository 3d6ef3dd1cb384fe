"""Turns a body's text into tokens that fit the model."""

from dataclasses import dataclass

from hotstage.router.api.openai.schemas.chat import ChatBody
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.api.openai.schemas.responses import ResponsesBody
from hotstage.router.api.openai.schemas.tokens import DetokenizeBody, TokenizeBody
from hotstage.router.errors import ApiError, invalid
from hotstage.router.processing.chat.chat_format import ChatFormat
from hotstage.router.processing.chat.layout import Layout
from hotstage.router.processing.tokenizer import Tokenizer
from hotstage.router.scheduling.request import Echo

Body = ChatBody | CompletionBody | ResponsesBody

MAX_CALL_TOKENS = 1 << 20  # Of all its prompts, each counted for every choice.
MAX_TOKENIZED = 1 << 18  # By /tokenize, unless the context is longer.
# Prose has about 4 characters a token. Megabytes of spaces take the tokenizer many seconds.
MAX_CHARACTERS_PER_TOKEN = 16
ALWAYS_READ_CHARACTERS = 1 << 18
ALWAYS_TOKENIZED_CHARACTERS = 1 << 21  # By /tokenize.


@dataclass(frozen=True, slots=True)
class Prompts:
    token_ids: list[list[int]]
    layout: Layout
    echoes: list[Echo]  # One for each prompt, if the reply is to repeat them.

    @property
    def longest(self) -> int:
        return max(map(len, self.token_ids))


class PromptReader:
    def __init__(self, text: Tokenizer, vocabulary: int, context: int) -> None:
        self._text = text
        self._dialect = ChatFormat(text)
        self._vocabulary = vocabulary
        self._context = context
        self._far_too_long = 2 * context  # Counting a prompt's tokens stops here.
        self._max_characters = max(MAX_CHARACTERS_PER_TOKEN * context, ALWAYS_READ_CHARACTERS)

    def check_length(self, body: Body | TokenizeBody) -> None:
        """Refuses a text that is far too long, without the cost of tokenizing it."""
        limit = self._max_characters
        if isinstance(body, TokenizeBody):
            limit = max(limit, ALWAYS_TOKENIZED_CHARACTERS)
        if body.prompt_characters > limit:
            code = "context_length_exceeded"
            raise ApiError(
                f"{body.prompt_field}: this model's maximum context length is {self._context} "
                f"tokens, and the prompt has over {limit:,} characters ({code}). Shorten it.",
                param=body.prompt_field,
                code=code,
            )

    def read(self, body: Body) -> Prompts:
        if isinstance(body, CompletionBody):
            encoded = map(self._encode, body.prompts)
            layout = Layout(schema=body.answer_schema)
        else:
            prompt, layout = self._dialect.write(body.conversation(), body.answer_schema)
            encoded = map(self._encode_chat, [prompt])
        prompts, total = [], 0
        for token_ids in encoded:
            self._check(token_ids, body.prompt_field)
            prompts.append(token_ids)
            total += body.n * len(token_ids)
            if total > max(MAX_CALL_TOKENS, self._context):
                cause = f"prompt tokens times n is over {MAX_CALL_TOKENS:,}. Split the request"
                raise invalid(body.prompt_field, cause)
        return Prompts(prompts, layout, self._echoes(body))

    def tokenize(self, body: TokenizeBody) -> list[int]:
        limit = max(MAX_TOKENIZED, self._context)
        if body.prompt is None:
            text, _ = self._dialect.write(body.conversation(), schema=None)
            token_ids = self._text.encode_rendered(text, too_many=limit + 1)
        else:
            token_ids = self._text.encode_prompt(body.prompt, body.add_special_tokens, limit + 1)
        if len(token_ids) > limit:
            raise invalid(body.prompt_field, f"comes to over {limit:,} tokens. Send it in parts")
        return token_ids

    def detokenize(self, body: DetokenizeBody) -> str:
        self.check_ids(body.tokens, "tokens")
        return self._text.decode(body.tokens)

    def check_ids(self, token_ids: list[int], field: str) -> None:
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= self._vocabulary):
            raise invalid(field, f"token ids go from 0 to {self._vocabulary - 1}")

    def too_long(self, field: str, prompt_tokens: int, cure: str) -> ApiError:
        at_least = "at least " if prompt_tokens >= self._far_too_long else ""
        code = "context_length_exceeded"  # LangChain looks for it in the message.
        return ApiError(
            f"{field}: this model's maximum context length is {self._context} tokens, and the "
            f"prompt has {at_least}{prompt_tokens} ({code}). {cure}",
            param=field,
            code=code,
        )

    def _encode(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        return self._text.encode_prompt(
            prompt, add_special_tokens=True, too_many=self._far_too_long
        )

    def _encode_chat(self, prompt: str) -> list[int]:
        return self._text.encode_rendered(prompt, too_many=self._far_too_long)

    def _echoes(self, body: Body) -> list[Echo]:
        if not (isinstance(body, CompletionBody) and body.echo):
            return []
        return [self._text.echo(prompt, body.logprobs is not None) for prompt in body.prompts]

    def _check(self, token_ids: list[int], field: str) -> None:
        if not token_ids:
            raise invalid(field, "comes to no tokens. Give some text")
        if len(token_ids) >= self._context:
            raise self.too_long(field, len(token_ids), "Shorten the prompt.")
        self.check_ids(token_ids, field)
