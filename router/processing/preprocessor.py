"""Turns a valid body into a call: classified, tokenized, and checked against the model."""

import math
import secrets
from collections.abc import Callable, Mapping

from hotstage.config.policy.types import BATCH, Policy, Route
from hotstage.config.settings import ClusterSettings
from hotstage.protos.worker_pb2 import LogitsRules, Sampling
from hotstage.router.api.openai.replies.size import fit_reply
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.api.openai.schemas.tokens import DetokenizeBody, TokenizeBody
from hotstage.router.errors import ApiError, ErrorKind, invalid
from hotstage.router.processing.call import Call
from hotstage.router.processing.chat.layout import Layout
from hotstage.router.processing.chat.tool_formats import TAGS
from hotstage.router.processing.class_threads import ClassThreads, Result
from hotstage.router.processing.grammar.answer import GrammarWriter
from hotstage.router.processing.grammar.cache import GrammarCache, grammar_key
from hotstage.router.processing.prompts import Body, PromptReader
from hotstage.router.processing.tokenizer import Tokenizer
from hotstage.router.processing.validation import Schema
from hotstage.router.runtime.classify import Classifier, Envelope
from hotstage.router.scheduling.request import Request

# A shorter body is tokenized sooner than a thread would wake up.
INLINE_CHARACTERS = 1000
CHARACTERS_PER_TOKEN = 4  # A guess, good enough to choose whose thread counts the tokens.
MAX_LOGITS_RULES_BYTES = 32 << 20  # Each choice takes its own copy of a grammar to a worker.
SEED_STRIDE = 0x9E3779B97F4A7C15  # Between choices, so that nearby seeds share none.


class Preprocessor:
    def __init__(self, settings: ClusterSettings) -> None:
        checkpoint = settings.checkpoint
        self.tokenizer = Tokenizer(checkpoint.folder, settings.startup.model.chat_template)
        self._settings = settings
        self._reader = PromptReader(
            self.tokenizer, checkpoint.architecture.vocabulary, settings.max_context
        )
        eos_ids = {*checkpoint.eos_ids, self.tokenizer.eos_id}
        self._rows = (
            checkpoint.architecture.vocabulary
        )  # A tokenizer may have more tokens than that.
        self._eos_ids = {i for i in eos_ids if i is not None and i < self._rows}
        self._prompt_threads = ClassThreads("prompts")
        self._schema_threads = ClassThreads("schemas")  # A large one takes a second or more.
        self._grammars = GrammarCache()
        self.follow(settings.policy)

    def follow(self, policy: Policy) -> None:
        self._classes = policy.classes
        self.classifier = Classifier(policy)

    async def prepare(self, body: Body, envelope: Envelope, arrived_at: float) -> Call:
        self.check_model(body.model)
        self._reader.check_length(body)
        body = self._with_the_models_defaults(body)
        tenant = self.classifier.tenant(envelope)
        prompts = await self._in_turn(body, envelope, lambda: self._reader.read(body))
        route = self.classifier.route(envelope, tenant, prompts.longest)
        limits = [self._output_limit(body, len(ids), route) for ids in prompts.token_ids]
        limits = fit_reply(body, prompts, limits)
        stop_ids = self._stop_ids(body)
        processors = await self._processors(body, prompts.layout, stop_ids, route)
        if processors and processors.ByteSize() * body.n * len(limits) > MAX_LOGITS_RULES_BYTES:
            raise invalid("n", "this schema is too large for so many choices. Ask for fewer")

        is_completion = isinstance(body, CompletionBody)
        is_scored = isinstance(body, CompletionBody) and body.echo
        prompt_logprobs = body.alternatives if is_scored else None
        shares_kv = body.n > 1 and prompt_logprobs is None  # Scores need every position's logits.
        first_id = secrets.token_hex(12)
        ids = [first_id, *(f"{first_id}-{i}" for i in range(1, body.n * len(limits)))]
        requests = []
        for index, request_id in enumerate(ids):
            prompt, choice = divmod(index, body.n)
            request = Request(
                id=request_id,
                arrived_at=arrived_at,
                route=route,
                tenant=tenant,
                prompt_ids=prompts.token_ids[prompt],
                max_tokens=limits[prompt],
                stop_ids=stop_ids,
                sampling=_sampling(body, choice),
                text=self.tokenizer.detokenizer(
                    body.stop, is_completion, prompts.layout, body.min_tokens
                ),
                processors=processors,
                prompt_logprobs=prompt_logprobs,
                echo=prompts.echoes[prompt] if prompts.echoes else None,
                cache_salt=body.cache_salt,
                traceparent=envelope.headers.get("traceparent", ""),
                index=index,
                first_id=first_id if index else "",
                family=ids[index - choice] if shares_kv else "",
            )
            requests.append(request)
        prompt_tokens = sum(map(len, prompts.token_ids))
        return Call(requests=requests, prompt_tokens=prompt_tokens, layout=prompts.layout)

    async def tokenize(self, body: TokenizeBody, headers: Mapping[str, str]) -> list[int]:
        self.check_model(body.model)
        self._reader.check_length(body)
        return await self._in_turn(body, _bare(headers), lambda: self._reader.tokenize(body))

    async def detokenize(self, body: DetokenizeBody, headers: Mapping[str, str]) -> str:
        self.check_model(body.model)
        return await self._in_turn(body, _bare(headers), lambda: self._reader.detokenize(body))

    def check_model(self, model: str | None) -> None:
        served = self._settings.served_name
        if model not in (None, served):
            message = f"model: {model!r:.200} is not served here. Ask for {served!r}."
            raise ApiError(message, ErrorKind.NOT_FOUND, param="model", code="model_not_found")

    def likely_route(self, envelope: Envelope, characters: int) -> Route:
        """For a prompt whose tokens have not been counted."""
        tenant = self.classifier.tenant(envelope)
        return self.classifier.route(envelope, tenant, characters // CHARACTERS_PER_TOKEN)

    def _with_the_models_defaults(self, body: Body) -> Body:
        defaults = self._settings.checkpoint.sampling_defaults
        omitted = defaults.keys() - body.model_fields_set
        return body.model_copy(update={key: defaults[key] for key in omitted}) if omitted else body

    async def _in_turn(
        self, body: Schema, envelope: Envelope, work: Callable[[], Result]
    ) -> Result:
        characters = len(body.model_dump_json(exclude_unset=True))
        if characters <= INLINE_CHARACTERS:
            return work()
        likely = self.likely_route(envelope, characters)
        return await self._on_thread(self._prompt_threads, likely, work)

    async def _on_thread(
        self, threads: ClassThreads, route: Route, work: Callable[[], Result]
    ) -> Result:
        # A job keeps its route, even if an edit has since removed that class.
        limits = self._classes.get(route.traffic_class, self._classes[BATCH])
        return await threads.run(route.traffic_class, limits.max_requests, work)

    def _output_limit(self, body: Body, prompt_tokens: int, route: Route) -> int:
        (field, asked), cap = body.output_limit, route.max_output_tokens
        room = self._settings.max_context - prompt_tokens
        limit = room if asked is None else max(asked, 1)
        limit = min(limit, cap or limit)
        if limit > room:
            cure = f"That leaves {room} for the answer, not {limit}."
            raise self._reader.too_long(field, prompt_tokens, cure)
        if body.min_tokens > limit:
            raise invalid("min_tokens", f"is more than the {limit} tokens that the answer may have")
        return limit

    def _stop_ids(self, body: Body) -> tuple[int, ...]:
        self._reader.check_ids(body.stop_token_ids, "stop_token_ids")
        eos_ids = set() if body.ignore_eos else self._eos_ids
        return tuple(sorted(eos_ids.union(body.stop_token_ids)))

    async def _processors(
        self, body: Body, layout: Layout, stop_ids: tuple[int, ...], route: Route
    ) -> LogitsRules | None:
        self._reader.check_ids(list(body.logit_bias), "logit_bias")
        rules = LogitsRules(
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=0 if body.repetition_penalty == 1 else body.repetition_penalty,
            logit_bias=body.logit_bias,
            min_tokens=body.min_tokens,
        )
        if layout.tools.is_forbidden:
            call_format = layout.call_format
            opening_id = self.tokenizer.added_id(call_format.marker or call_format.hidden_tag)
            if opening_id is not None and opening_id < self._rows:
                rules.logit_bias[opening_id] = -math.inf
        if layout.needs_grammar:
            self._check_endings(body, layout)
            rules.grammar = await self._grammar(body, layout, stop_ids, route)
        return rules if rules.ListFields() else None

    async def _grammar(
        self, body: Body, layout: Layout, stop_ids: tuple[int, ...], route: Route
    ) -> str:
        key = grammar_key(layout, stop_ids)
        grammar = self._grammars.get(key)
        if grammar is None:
            writer = GrammarWriter(layout, self.tokenizer)
            grammar = await self._on_thread(
                self._schema_threads, route, lambda: writer.write(body.schema_field, stop_ids)
            )
            self._grammars.keep(key, grammar)
        return grammar

    def _check_endings(self, body: Body, layout: Layout) -> None:
        """Refuses whatever could end an answer inside its JSON or a call, or keep it going."""
        # A grammar lets such a token come only at the end, and its text is never shown.
        endings = {tag: i for tag, i in self.tokenizer.control_ids.items() if tag not in TAGS}
        ending_ids = self._eos_ids.union(endings.values())
        conflicts = {
            "ignore_eos": body.ignore_eos,
            "min_tokens": body.min_tokens > 0,
            "stop_token_ids": not ending_ids.issuperset(body.stop_token_ids),
            "stop": layout.schema is not None and not endings.keys() >= set(body.stop),
        }
        for field, is_conflict in conflicts.items():
            if is_conflict:
                raise invalid(field, "JSON and tool calls end when they are whole. Leave it out")


def envelope_of(body: Body, headers: Mapping[str, str], route_name: str | None) -> Envelope:
    return Envelope(
        endpoint=body.endpoint,
        headers=headers,
        route_name=route_name,
        service_tier=body.service_tier,
        stream=body.stream,
    )


def _bare(headers: Mapping[str, str]) -> Envelope:
    return Envelope(
        endpoint="completions", headers=headers, route_name=None, service_tier=None, stream=False
    )


def _sampling(body: Body, choice: int) -> Sampling:
    # Drawn here, so that every worker that takes this request samples alike.
    seed = secrets.randbits(64) if body.seed is None else body.seed
    return Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        seed=(seed + choice * SEED_STRIDE) % 2**64,
        logprobs=body.alternatives,
    )
