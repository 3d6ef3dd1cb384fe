"""How each family of models writes its tool calls."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"
# A tokenizer may have a token for each of these.
THINKING_TAGS = (THINK, END_THINK)
CALL_TAGS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")
TAGS = (*THINKING_TAGS, *CALL_TAGS, PYTHON_TAG)

# Enough to indent JSON, but a model cannot lose itself in it.
SPACE = r"(?:[ \t]{1,8}|[ \t]?(?:\r?\n){1,2}[ \t]{0,40})?"
GAP = r"[ \t\r\n]{0,8}"  # The space around a tag belongs to neither side.

# Each part is a tag, or a regex in which a space stands for any spacing. The grammar and the
# parser are both made from these, so the regexes keep to the syntax that the two have in common.
Markup = tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """One family's markup for tool calls. Two calls look like this, with JSON for arguments:

    marker before_name NAME after_name ARGUMENTS between NAME after_name ARGUMENTS closing
    """

    usual: str  # One call, as the family's template writes it.
    marker: str  # The tag that opens the calls. Without one, a call cannot follow text.
    before_name: Markup
    after_name: Markup
    between: Markup | None  # None if there can be only one call.
    closing: Markup
    hidden_tag: str = ""  # A special token that may come before a call.

    def write(self, name: str, arguments: str) -> str:
        return self.usual % (name, arguments)

    def first_head(self, name: str) -> str:
        """The regex for all that comes before the first call's arguments. `name` is a regex too."""
        return as_regex((self.marker, *self.before_name, f"({name})", *self.after_name))

    def next_head(self, name: str) -> str:
        return as_regex((*(self.between or ()), f"({name})", *self.after_name))


def as_regex(markup: Iterable[str]) -> str:
    return "".join(escape(part) if part in TAGS else part.replace(" ", SPACE) for part in markup)


def escape(text: str) -> str:
    """For ASCII text."""
    return re.sub(r"\W", lambda character: rf"\x{ord(character[0]):02x}", text)


NAME_KEY = r' \{ "name" : "'
ARGUMENTS_KEY = '" , "(?:arguments|parameters)" : '

QWEN = CallFormat(
    usual='<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>',
    marker="<tool_call>",
    before_name=(NAME_KEY,),
    after_name=(ARGUMENTS_KEY,),
    between=(r" \} ", "</tool_call>", " ", "<tool_call>", NAME_KEY),
    closing=(r" \} ", "</tool_call>"),
)
MISTRAL_LIST = CallFormat(
    usual='[TOOL_CALLS][{"name": "%s", "arguments": %s}]',
    marker="[TOOL_CALLS]",
    before_name=(r" \[", NAME_KEY),
    after_name=(ARGUMENTS_KEY,),
    between=(r" \} ,", NAME_KEY),
    closing=(r" \} \]",),
)
MISTRAL_TAGS = CallFormat(
    usual="[TOOL_CALLS]%s[ARGS]%s",
    marker="[TOOL_CALLS]",
    before_name=(),
    after_name=("[ARGS]", " "),
    between=("[TOOL_CALLS]",),
    closing=(),
)
# These models often copy the wrapping of the tools' definitions, in whole or in part.
LLAMA = CallFormat(
    usual='{"name": "%s", "parameters": %s}',
    marker="",
    before_name=(
        r' \{ (?:"type" : "function" , )?',
        r'(?:"function" : \{ "name"|"function"|"name") : "',
    ),
    after_name=(ARGUMENTS_KEY,),
    between=None,
    closing=(r" \}(?: \})?",),
    hidden_tag=PYTHON_TAG,
)

MISTRAL_FORMATS = (MISTRAL_LIST, MISTRAL_TAGS)
FORMATS = (QWEN, *MISTRAL_FORMATS, LLAMA)
