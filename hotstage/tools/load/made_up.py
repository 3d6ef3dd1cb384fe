"""Prompts of a given length, which a prefix cache can reuse only where the load says so."""

import random
from collections.abc import Sequence
from typing import TypeVar

from hotstage.tools.load.calls import Call

Token = TypeVar("Token")


def made_up_prompt(call: Call, tokens: int, vocabulary: Sequence[Token], salt: str) -> list[Token]:
    """Random tokens. A part id repeats its tokens only under one `salt`, so runs start cold."""
    prompt: list[Token] = []
    for part_id in call.part_ids:
        prompt += random.Random(f"{salt}/{part_id}").choices(vocabulary, k=call.part_tokens)
    return prompt[:tokens] + random.choices(vocabulary, k=max(tokens - len(prompt), 0))
