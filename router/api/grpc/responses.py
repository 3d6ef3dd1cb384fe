"""Words deltas, usage and vectors as gRPC's responses."""

from hotstage.protos import inference_pb2 as pb
from hotstage.router.control.events import Output
from hotstage.router.processing.inputs import Chat
from hotstage.router.runtime.embeddings import Embedded
from hotstage.router.runtime.generation import Generation
from hotstage.router.runtime.outputs import Delta, Logprob


class GenerateReply:
    """One generation, as one response or as a stream of them."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._tokenizer = generation.tokenizer
        self._is_chat = isinstance(generation.call.asked.prompt, Chat)

    async def whole(self) -> pb.GenerateResponse:
        response = self._response()
        choices = [response.choices.add() for _ in self._generation.call.requests]

        def keep_logprobs(delta: Delta) -> None:
            for entry in delta.logprobs:
                kept = self._add_logprob(choices[delta.index], entry)
                self._generation.count_kept(kept.ByteSize())

        for answer in await self._generation.collect(keep_logprobs):
            self._fill(choices[answer.index], answer)
        response.MergeFrom(self.last_piece())
        return response

    def piece(self, output: Output) -> pb.GenerateResponse | None:
        """The response for one token. There is none if its text is being held back."""
        delta = self._generation.delta(output)
        has_news = delta.text or delta.reasoning or delta.tool_calls or delta.logprobs
        if not (has_news or delta.finish_reason or output.token.position == 0):
            return None
        response = self._response()
        self._fill(response.choices.add(), delta)
        return response

    def last_piece(self) -> pb.GenerateResponse:
        response, usage = self._response(), self._generation.usage()
        response.usage.prompt_tokens = usage.prompt_tokens
        response.usage.completion_tokens = usage.output_tokens
        response.usage.cached_tokens = usage.cached_tokens
        return response

    def _response(self) -> pb.GenerateResponse:
        return pb.GenerateResponse(system_fingerprint=self._generation.system_fingerprint or "")

    def _fill(self, choice: pb.Choice, delta: Delta) -> None:
        choice.index, choice.finish_reason = delta.index, delta.finish_reason
        choice.reasoning, choice.text = delta.reasoning, delta.text
        for one in delta.tool_calls:
            choice.tool_calls.add(
                index=one.index, id=one.id, name=one.name, arguments=one.arguments
            )
        for entry in delta.logprobs:
            self._add_logprob(choice, entry)

    def _add_logprob(self, choice: pb.Choice, entry: Logprob) -> pb.TokenLogprob:
        text_of = self._tokenizer.token_text
        token = choice.logprobs.add(token=text_of(entry.token_id), logprob=entry.logprob)
        if self._is_chat:
            top = list(zip(map(text_of, entry.top_ids), entry.top_logprobs, strict=True))
        else:
            top = list((entry.top_by_text(self._tokenizer) or {}).items())
        for text, logprob in top:
            token.top_logprobs.add(token=text, logprob=logprob)
        return token


def embed_response(embedded: Embedded) -> pb.EmbedResponse:
    usage = pb.Usage(prompt_tokens=embedded.prompt_tokens)
    response = pb.EmbedResponse(usage=usage, system_fingerprint=embedded.model.system_fingerprint)
    for vector in embedded.vectors:
        response.embeddings.add(values=vector.tolist())
    return response
