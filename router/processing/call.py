"""A generation request once it is ready to run."""

from dataclasses import dataclass

from hotstage.router.processing.chat.layout import Layout
from hotstage.router.processing.inputs import GenerationRequest
from hotstage.router.processing.tokenizer import Echo
from hotstage.router.scheduling.request import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedCall:
    """What the caller asked for, and the `Request` to schedule for each choice of each prompt."""

    asked: GenerationRequest
    requests: list[Request]  # In the order of their indices.
    prompt_tokens: int  # Each prompt counts once, however many choices it has.
    layout: Layout
    echoes: list[Echo]  # One for each prompt, if the answers are to repeat them.
