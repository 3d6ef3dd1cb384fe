"""A JSONL file of real prompts."""

from pathlib import Path
from typing import Any

from hotstage.errors import SetupError
from hotstage.tools.load import columns
from hotstage.tools.load.calls import Call
from hotstage.tools.load.rows import FileRow, RowError, json_rows, read_text

DEFAULT_OUTPUT_TOKENS = 64
CHARACTERS_PER_TOKEN = 4  # An estimate, which the server's own count replaces.
EXAMPLES = '{"prompt": "Hello"} or {"messages": [{"role": "user", "content": "Hello"}]}'


def read_prompts(path: Path) -> list[Call]:
    try:
        calls = [_call(row) for row in json_rows(read_text(path), path)]
    except RowError as error:
        raise SetupError(f"{path}, {error}") from None
    if not calls:
        raise SetupError(f"{path} is empty. Give it lines such as {EXAMPLES}.")
    return calls


def _call(row: FileRow) -> Call:
    messages = _messages(row.cells)
    if not messages:
        raise RowError(row, f"it has no prompt in plain text. Write it as {EXAMPLES}.")
    output_tokens = DEFAULT_OUTPUT_TOKENS
    if row.cells.get("maxtokens") is not None:
        [output_tokens] = columns.whole_numbers([row], "max_tokens")
    characters = sum(len(message["content"]) for message in messages)
    return Call(
        at_s=0,
        prompt_tokens=characters // CHARACTERS_PER_TOKEN + 1,
        output_tokens=max(output_tokens, 1),
        messages=messages,
    )


def _messages(cells: dict[str, Any]) -> tuple[dict[str, str], ...]:
    match cells:
        case {"prompt": str(text)} | {"turns": [str(text), *_]}:  # The second is MT-Bench's.
            return ({"role": "user", "content": text},)
        case {"messages": list(messages)} if all(map(_is_plain, messages)):
            return tuple(messages)
    return ()


def _is_plain(message: object) -> bool:
    match message:
        case {"role": str(), "content": str()}:
            return True
    return False
