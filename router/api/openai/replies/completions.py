"""The reply to a text completion."""

import itertools

from hotstage.protos.worker_pb2 import Token
from hotstage.router import Json
from hotstage.router.api.openai.replies.choices import ChoicesReply
from hotstage.router.api.openai.replies.logprobs import LogprobColumns, no_columns
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.control.events import Output
from hotstage.router.processing.tokenizer import Tokenizer
from hotstage.router.runtime.generation import Generation


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, generation: Generation, body: CompletionBody, model: str, text: Tokenizer
    ) -> None:
        super().__init__(generation, body, model)
        self._body = body
        indices = range(len(generation.call.requests))
        self._columns = [LogprobColumns(text) for _ in indices]
        self._wholes = list(map(self._blank_choice, indices))
        self._texts: list[list[str]] = [[] for _ in indices]
        if body.echo and self._has_logprobs:
            generation.take_scores = self._take_scores

    def _chunk_choice(self, output: Output) -> Json | None:
        choice, columns = self._blank_choice(output.index), self._columns[output.index]
        echo = self._generation.call.requests[output.index].echo
        if echo and output.token.position == 0:
            choice["text"] = echo.text
        if self._body.max_tokens == 0:  # A worker always samples one token.
            self._output_tokens = 0
            choice["finish_reason"] = "length"
        else:
            choice["text"] += output.text
            choice["finish_reason"] = output.finish_reason or None
            if self._has_logprobs:
                columns.add_output(output.token)
        if self._has_logprobs:
            choice["logprobs"] = columns.take()
        return choice

    def _take_scores(self, first: Output) -> None:
        request = self._generation.call.requests[first.index]
        assert request.echo
        # Nothing predicts the first token, so the worker has no score for it.
        tokens = itertools.chain([Token(id=request.prompt_ids[0])], first.token.prompt)
        self._columns[first.index].add_prompt(request.echo, tokens)

    def _blank_choice(self, index: int) -> Json:
        logprobs = no_columns() if self._has_logprobs else None
        return {"index": index, "text": "", "logprobs": logprobs, "finish_reason": None}

    def _add(self, chunk_choice: Json) -> None:
        index = chunk_choice["index"]
        self._texts[index].append(chunk_choice["text"])
        self._wholes[index]["finish_reason"] = chunk_choice["finish_reason"]
        for name, values in (chunk_choice["logprobs"] or {}).items():
            self._wholes[index]["logprobs"][name] += values

    def _whole_choices(self) -> list[Json]:
        choices = zip(self._wholes, self._texts, strict=True)
        return [whole | {"text": "".join(texts)} for whole, texts in choices]
