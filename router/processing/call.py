"""A body once it is ready to run: a request for each choice of each prompt."""

from dataclasses import dataclass

from hotstage.router.processing.chat.layout import Layout
from hotstage.router.scheduling.request import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    requests: list[Request]  # In the order of their indices.
    prompt_tokens: int  # Each prompt counts once, however many choices it has.
    layout: Layout
