"""The one path of every embeddings request, from HTTP, gRPC or a batch."""

import asyncio
import base64
import contextlib
import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import orjson

from hotstage.policy.types import BATCH, CLASS_HEADER
from hotstage.router.classify import Envelope
from hotstage.router.embeddings.batcher import Batcher, Encode, Vectors
from hotstage.router.embeddings.inputs import EmbeddingsBody, InputReader
from hotstage.router.loop import Router
from hotstage.router.request import ApiError, Json
from hotstage.router.scheduling.open_requests import OpenRequests
from hotstage.settings import Embedding

MAX_OPEN_INPUTS = 16_384  # Of each class.
CHARACTERS_PER_TOKEN = 4  # A guess, good enough to choose whose thread counts the tokens.


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedded:
    model: str
    vectors: Vectors
    prompt_tokens: int
    headers: dict[str, str]

    def reply(self, encoding_format: str) -> Json:
        """Each vector is rendered apart, so that in a thread this holds the GIL only briefly."""
        render = _as_base64 if encoding_format == "base64" else _as_floats
        return {
            "object": "list",
            "model": self.model,
            "data": [
                {"object": "embedding", "index": index, "embedding": render(vector)}
                for index, vector in enumerate(self.vectors)
            ],
            "usage": {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens},
        }


@dataclass(frozen=True, slots=True)
class _Lane:
    batcher: Batcher
    open_inputs: OpenRequests = field(default_factory=OpenRequests)
    tokenizing: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))


class Embeddings:
    def __init__(self, router: Router, encode: Encode | None) -> None:
        self._router = router
        self._encode = encode
        embedding = router.settings.embedding
        self._reader = InputReader(embedding) if embedding else None
        self._lanes: dict[str, _Lane] = {}

    def model(self) -> Embedding:
        if self._router.settings.embedding is None:
            message = (
                "No embedding model is served here. Name one under `embeddings` in the policy."
            )
            raise ApiError(message, status=404, param="model", code="model_not_found")
        return self._router.settings.embedding

    async def embed(self, body: EmbeddingsBody, envelope: Envelope) -> Embedded:
        self._check(body)
        assert self._reader is not None
        classifier = self._router.intake.classifier
        tenant = classifier.tenant(envelope)
        guess = sum(map(len, body.input)) // CHARACTERS_PER_TOKEN
        likely = classifier.route(envelope, tenant, guess).traffic_class
        with self._places(likely, tenant, len(body.input)):
            inputs = await asyncio.get_running_loop().run_in_executor(
                self._lane(likely).tokenizing, self._reader.token_ids, body.input
            )
            tokens = sum(map(len, inputs))
            route = classifier.route(envelope, tenant, tokens)
            with self._router.taking(envelope, route, tenant, tokens):
                vectors = await self._lane(route.traffic_class).batcher.embed(tenant, inputs)
        self._router.metrics.record_embedded(route.name, len(inputs), tokens)
        headers = {
            "x-request-id": secrets.token_hex(12),
            "x-route": route.name,
            CLASS_HEADER: route.traffic_class,
        }
        name = self.model().served_name
        return Embedded(model=name, vectors=vectors, prompt_tokens=tokens, headers=headers)

    async def answer(self, fields: object, envelope: Envelope) -> tuple[Json, dict[str, str]]:
        """The reply to a JSON body, and its headers."""
        body = EmbeddingsBody.parse(fields)
        embedded = await self.embed(body, envelope)
        return await asyncio.to_thread(embedded.reply, body.encoding_format), embedded.headers

    def _check(self, body: EmbeddingsBody) -> None:
        model = self.model()
        if body.model not in (None, model.served_name):
            message = (
                f"model: {body.model!r:.200} embeds nothing here. Ask for {model.served_name!r}."
            )
            raise ApiError(message, status=404, param="model", code="model_not_found")
        if body.dimensions not in (None, model.dimensions):
            message = f"dimensions: this model's vectors have {model.dimensions}. Leave it out."
            raise ApiError(message, param="dimensions", code="unsupported_parameter")

    @contextlib.contextmanager
    def _places(self, traffic_class: str, tenant: str, count: int) -> Iterator[None]:
        open_inputs = self._lane(traffic_class).open_inputs
        if not open_inputs.has_place(tenant, MAX_OPEN_INPUTS):
            message = f"{open_inputs.total} inputs wait to be embedded. Try again in 1 s."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        open_inputs.count(tenant, count)
        try:
            yield
        finally:
            open_inputs.count(tenant, -count)

    def _lane(self, name: str) -> _Lane:
        if name not in self._lanes:
            assert self._encode is not None
            dispatcher = self._router.core.dispatcher
            batcher = Batcher(
                name, lambda: dispatcher.rules, self._encode, in_idle_time=name == BATCH
            )
            self._lanes[name] = _Lane(batcher)
        return self._lanes[name]


def embeddings_envelope(headers: Mapping[str, str], route_name: str | None) -> Envelope:
    return Envelope(
        endpoint="embeddings",
        headers=headers,
        route_name=route_name,
        service_tier=None,
        stream=False,
    )


def _as_base64(vector: Vectors) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _as_floats(vector: Vectors) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
