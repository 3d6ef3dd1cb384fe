"""The reply to a text completion."""

from hotstage.router import Json
from hotstage.router.api.openai.replies.choices import ChoicesReply
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.runtime.generation import Generation
from hotstage.router.runtime.outputs import Delta

Columns = dict[str, list[object]]  # Logprobs, with a list for each field.


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        super().__init__(generation, body)
        self._kept_logprobs = [self._no_logprobs() for _ in generation.call.requests]

    def _chunk_choice(self, delta: Delta) -> Json:
        columns = self._no_logprobs()
        self._add_logprobs(delta, columns)
        return _choice(delta, columns)

    def _blank_choice(self, index: int) -> Json:
        return _choice(Delta(index), None)

    def _keep_logprobs(self, delta: Delta) -> None:
        self._add_logprobs(delta, self._kept_logprobs[delta.index])

    def _whole_choice(self, answer: Delta) -> Json:
        return _choice(answer, self._kept_logprobs[answer.index])

    def _no_logprobs(self) -> Columns | None:
        if not self._has_logprobs:
            return None
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

    def _add_logprobs(self, delta: Delta, columns: Columns | None) -> None:
        if columns is None:
            return
        for entry in delta.logprobs:
            columns["tokens"].append(self._tokenizer.token_text(entry.token_id))
            columns["token_logprobs"].append(entry.logprob)
            columns["top_logprobs"].append(entry.top_by_text(self._tokenizer))
            columns["text_offset"].append(entry.text_offset)


def _choice(delta: Delta, logprobs: Columns | None) -> Json:
    return {
        "index": delta.index,
        "text": delta.text,
        "logprobs": logprobs,
        "finish_reason": delta.finish_reason or None,
    }
