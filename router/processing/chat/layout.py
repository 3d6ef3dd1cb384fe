"""The parts that an answer may have. Its grammar and its output parser both follow from this."""

from dataclasses import dataclass
from enum import Enum, auto

from hotstage.router import Json
from hotstage.router.processing.chat.conversation import NO_TOOLS, ToolUse
from hotstage.router.processing.chat.tool_formats import CALL_TAGS, QWEN, THINKING_TAGS, CallFormat


class Thinking(Enum):
    NEVER = auto()
    OPTIONAL = auto()
    BEGUN = auto()  # The prompt ends with the opening tag.


@dataclass(frozen=True, slots=True)
class AnswerSchema:
    json: Json
    strict: bool = False


ANY_OBJECT = AnswerSchema({"type": "object"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """An answer is thinking, then text or JSON, then tool calls. It never has JSON and calls."""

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
        """The tags that the output parser must see, even if they are special tokens."""
        tags = () if self.thinking is Thinking.NEVER else THINKING_TAGS
        return tags + CALL_TAGS if self.tools.allowed else tags

    @property
    def is_only_text(self) -> bool:
        return self.thinking is Thinking.NEVER and not self.tools.allowed


ONLY_TEXT = Layout()
