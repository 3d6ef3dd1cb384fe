"""Turns a valid body into a request: classified, tokenized, and checked against the model."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from hotstage.policy.types import Policy
from hotstage.protos.worker_pb2 import Sampling
from hotstage.router.classify import Classifier, Envelope
from hotstage.router.request import ApiError, Request
from hotstage.router.schemas.chat import ChatBody
from hotstage.router.schemas.completions import CompletionBody
from hotstage.router.text import Text
from hotstage.settings import ClusterSettings

Body = ChatBody | CompletionBody

# A shorter prompt is tokenized sooner than a thread would wake up.
INLINE_CHARACTERS = 1000
CHARACTERS_PER_TOKEN = 4  # A guess, good enough to choose whose thread counts the tokens.


class Intake:
    def __init__(self, settings: ClusterSettings) -> None:
        self._far_too_long = 2 * settings.max_context  # Counting a prompt's tokens stops here.
        template = settings.policy.model.chat_template
        self.text = Text(settings.checkpoint.folder, template, self._far_too_long)
        self._settings = settings
        eos_ids = {*settings.checkpoint.eos_ids, self.text.eos_id}
        self._eos_ids = tuple(token_id for token_id in eos_ids if token_id is not None)
        # A thread for each class, so that a flood of documents holds up no other class's prompt.
        self._threads: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(max_workers=1, thread_name_prefix="tokenizer")
        )
        self._tokenizing: Counter[str] = Counter()
        self.follow(settings.policy)

    def follow(self, policy: Policy) -> None:
        self._classes = policy.classes
        self.classifier = Classifier(policy)

    async def prepare(self, body: Body, envelope: Envelope, arrived_at: float) -> Request:
        self.check_model(body.model)
        tenant, characters = self.classifier.tenant(envelope), _characters(body)
        if characters <= INLINE_CHARACTERS:
            prompt_ids = self._tokenize(body)
        else:
            likely = self.classifier.route(envelope, tenant, characters // CHARACTERS_PER_TOKEN)
            prompt_ids = await self._tokenize_in_turn(body, likely.traffic_class)
        route = self.classifier.route(envelope, tenant, len(prompt_ids))
        return Request(
            id=secrets.token_hex(12),
            arrived_at=arrived_at,
            route=route,
            tenant=tenant,
            prompt_ids=prompt_ids,
            max_tokens=self._output_limit(body, len(prompt_ids), route.max_output_tokens),
            stop_ids=() if body.ignore_eos else self._eos_ids,
            sampling=_sampling(body),
            text=self.text.detokenizer(body.stop, continues_text=isinstance(body, CompletionBody)),
        )

    def check_model(self, model: str | None) -> None:
        served = self._settings.served_name
        if model not in (None, served):
            message = f"model: {model!r:.200} is not served here. Ask for {served!r}."
            raise ApiError(message, status=404, param="model", code="model_not_found")

    async def _tokenize_in_turn(self, body: Body, traffic_class: str) -> list[int]:
        waiting = self._tokenizing[traffic_class]
        if waiting >= self._classes[traffic_class].max_requests:
            message = f"{waiting} {traffic_class} prompts wait to be read. Try again in 1 s."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._tokenizing[traffic_class] += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads[traffic_class], self._tokenize, body)
        finally:
            self._tokenizing[traffic_class] -= 1

    def _tokenize(self, body: Body) -> list[int]:
        if isinstance(body, ChatBody):
            ids = self.text.encode_chat([message.for_template() for message in body.messages])
        elif isinstance(body.prompt, str):
            ids = self.text.encode_prompt(body.prompt)
        else:
            ids = body.prompt
        field, vocabulary = _prompt_field(body), self._settings.checkpoint.architecture.vocabulary
        if not ids:
            raise ApiError(f"{field}: comes to no tokens. Give some text.", param=field)
        if min(ids) < 0 or max(ids) >= vocabulary:
            raise ApiError(f"{field}: token ids go from 0 to {vocabulary - 1}.", param=field)
        return ids

    def _output_limit(self, body: Body, prompt_tokens: int, cap: int | None) -> int:
        field, asked = "max_tokens", body.max_tokens
        if isinstance(body, ChatBody) and body.max_completion_tokens:
            field, asked = "max_completion_tokens", body.max_completion_tokens
        if asked and cap:
            asked = min(asked, cap)
        context = self._settings.max_context
        room = context - prompt_tokens
        if room < 1:
            field, cure = _prompt_field(body), "Shorten the prompt."
        elif asked and asked > room:
            cure = f"That leaves {room} for the answer, not {asked}."
        else:
            return asked or min(cap or room, room)
        at_least = "at least " if prompt_tokens >= self._far_too_long else ""
        raise ApiError(
            f"{field}: this model's maximum context length is {context} tokens, and the prompt "
            f"has {at_least}{prompt_tokens}. {cure}",
            param=field,
            code="context_length_exceeded",
        )


def envelope_of(body: Body, headers: Mapping[str, str], route_name: str | None) -> Envelope:
    return Envelope(
        endpoint="chat" if isinstance(body, ChatBody) else "completions",
        headers=headers,
        route_name=route_name,
        service_tier=body.service_tier,
        stream=body.stream,
    )


def _prompt_field(body: Body) -> str:
    return "messages" if isinstance(body, ChatBody) else "prompt"


def _characters(body: Body) -> int:
    if isinstance(body, CompletionBody):
        return len(body.prompt)
    return sum(len(message.role) + len(message.content) for message in body.messages)


def _sampling(body: Body) -> Sampling:
    if isinstance(body, CompletionBody):
        logprobs = body.logprobs
    else:
        logprobs = body.top_logprobs if body.logprobs else None
    return Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        # Drawn here, so that every worker that takes this request samples alike.
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        logprobs=logprobs,
    )
