"""What chat and text completions share. The whole reply is the sum of the stream's chunks."""

from abc import abstractmethod
from typing import ClassVar

from hotstage.router import Json
from hotstage.router.api.json_lines import json_line
from hotstage.router.api.openai.errors import error_body
from hotstage.router.api.openai.replies.base import Reply
from hotstage.router.api.openai.schemas.generation import GenerationBody
from hotstage.router.control.events import Output
from hotstage.router.errors import ApiError
from hotstage.router.runtime.generation import Generation

DONE = b"data: [DONE]\n\n"


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, body: GenerationBody, model: str) -> None:
        super().__init__(generation)
        options = body.stream_options
        self._ends_with_usage = options.include_usage
        self._repeats_usage = options.include_usage and options.continuous_usage_stats
        self._has_logprobs = body.alternatives is not None
        self._is_plain = generation.call.layout.is_only_text and not (
            self._has_logprobs or self._repeats_usage
        )
        self._head: Json = {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object,
            "created": self._created_at,
            "model": model,
            **generation.about_model,
        }
        if options.include_usage:
            self._head["usage"] = None
        self._output_tokens = 0
        self._blank_events: dict[int, tuple[bytes, bytes, bytes]] = {}  # By choice.

    def chunks(self, output: Output) -> list[Json]:
        """Empty if this token has nothing to say yet."""
        choice = self._read(output)
        if choice is None:
            return []
        usage = {"usage": self._usage()} if self._repeats_usage else {}
        return [self._head | {"choices": [choice]} | usage]

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def events(self, output: Output) -> bytes:
        # Most events differ only in their text, so the rest of them is encoded once.
        if (blank := self._blank_events.get(output.index)) and not output.finish_reason:
            self._output_tokens += 1
            return blank[0] + json_line(output.text) + blank[2] if output.text else b""
        if self._is_plain:
            chunk = self._head | {"choices": [self._blank_choice(output.index)]}
            self._blank_events[output.index] = _as_event(chunk).rpartition(b'""')
        return b"".join(map(_as_event, self.chunks(output)))

    def last_events(self) -> bytes:
        return _as_event(self.usage_chunk()) + DONE if self._ends_with_usage else DONE

    def error_events(self, error: ApiError) -> bytes:
        return _as_event(error_body(error)) + DONE

    def _read(self, output: Output) -> Json | None:
        self._output_tokens += 1
        return self._chunk_choice(output)

    def _keep(self, output: Output) -> None:
        if choice := self._read(output):
            self._add(choice)

    def _as_whole(self) -> Json:
        choices = self._whole_choices()
        return self._head | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        prompt_tokens = self._generation.prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }

    @abstractmethod
    def _chunk_choice(self, output: Output) -> Json | None: ...

    @abstractmethod
    def _blank_choice(self, index: int) -> Json:
        """That of a chunk in mid-stream, with an empty text and nothing else."""

    @abstractmethod
    def _add(self, chunk_choice: Json) -> None: ...

    @abstractmethod
    def _whole_choices(self) -> list[Json]: ...


def _as_event(content: Json) -> bytes:
    return b"data: %s\n\n" % json_line(content)
