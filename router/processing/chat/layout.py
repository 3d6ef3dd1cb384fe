"""What an answer may hold. The grammar and the reader both follow from it."""

from dataclasses import dataclass
from enum import Enum, auto

from hotstage.router import Json
from hotstage.router.processing.chat.conversation import NO_TOOLS, ToolUse
from hotstage.router.processing.chat.tool_formats import CALL_TAGS, QWEN, THINKING_TAGS, CallFormat


class Thinking(Enum):
    NEVER = auto()
    OPTIONAL = auto()
    BEGUN = auto()  # By the prompt.


@dataclass(frozen=True, slots=True)
class AnswerSchema:
    json: Json
    strict: bool = False


ANY_OBJECT = AnswerSchema({"type": "object"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """Thinking, then text or JSON, then calls. JSON and calls exclude each other."""

    thinking: Thinking = Thinking.NEVER
    schema: AnswerSchema | None = None
    tools: ToolUse = NO_TOOLS
    call_format: CallFormat = QWEN

    @property
    def needs_grammar(self) -> bool:
        return self.schema is not None or bool(self.tools.allowed)

    @property
    def calls_follow_text(self) -> bool:
        return self.schema is None and bool(self.call_format.marker)

    @property
    def tags(self) -> tuple[str, ...]:
        """Those that the reader must see, even if they are special tokens."""
        tags = () if self.thinking is Thinking.NEVER else THINKING_TAGS
        return tags + CALL_TAGS if self.tools.allowed else tags

    @property
    def is_only_text(self) -> bool:
        return self.thinking is Thinking.NEVER and not self.tools.allowed


ONLY_TEXT = Layout()
