"""How each family of models writes its tool calls."""

from dataclasses import dataclass, replace

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """Two calls are: opening NAME after_name ARGUMENTS between NAME after_name ARGUMENTS closing.

    The arguments are a JSON object.
    """

    marker: str  # The start of the opening. With none, a call cannot follow text.
    before_name: str
    after_name: str
    between: str | None  # None if there can be only one call.
    closing: str
    hidden_tag: str = ""  # A special token that may come before a call.

    @property
    def opening(self) -> str:
        return self.marker + self.before_name

    def write(self, name: str, arguments: str) -> str:
        return self.opening + name + self.after_name + arguments + self.closing


QWEN = CallFormat(
    marker="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)
MISTRAL_LIST = CallFormat(
    marker="[TOOL_CALLS]",
    before_name='[{"name": "',
    after_name='", "arguments": ',
    between='}, {"name": "',
    closing="}]",
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, before_name=' [{"name": "')
MISTRAL_TAGS = CallFormat(
    marker="[TOOL_CALLS]", before_name="", after_name="[ARGS]", between="[TOOL_CALLS]", closing=""
)
LLAMA = CallFormat(
    marker="",
    before_name='{"name": "',
    after_name='", "parameters": ',
    between=None,
    closing="}",
    hidden_tag="<|python_tag|>",
)

MISTRAL_FORMATS = (MISTRAL_LIST, MISTRAL_SPACED_LIST, MISTRAL_TAGS)
FORMATS = (QWEN, *MISTRAL_FORMATS, LLAMA)
# A tokenizer may have a token for each of these.
THINKING_TAGS = (THINK, END_THINK)
CALL_TAGS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")
TAGS = (*THINKING_TAGS, *CALL_TAGS, LLAMA.hidden_tag)
