"""The one path of every embeddings request, from HTTP, gRPC or a batch."""

import asyncio
import base64
import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import orjson

from hotstage.config.policy.types import BATCH
from hotstage.config.settings import Embedding
from hotstage.router import Json
from hotstage.router.errors import ApiError, ErrorKind, Receipt
from hotstage.router.observability.embeddings_outcome import EmbeddingsCall, EmbeddingsOutcome
from hotstage.router.processing.embedding_inputs import EmbeddingsBody, InputReader
from hotstage.router.runtime.classify import Envelope
from hotstage.router.runtime.embeddings_batcher import Batcher, Encode, Vectors
from hotstage.router.runtime.memory import Hold
from hotstage.router.runtime.service import Router
from hotstage.router.scheduling.open_requests import OpenRequests

MAX_OPEN_INPUTS = 16_384  # Of each class.
CHARACTERS_PER_TOKEN = 4  # A guess, good enough to choose whose thread counts the tokens.
NUMBER_BYTES = 4  # In a vector.
ID_BYTES = 40  # In a list of Python's integers.


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedded:
    model: str
    system_fingerprint: str
    vectors: Vectors
    prompt_tokens: int
    receipt: Receipt

    def reply(self, encoding_format: str) -> Json:
        """Each vector is rendered apart, so that in a thread this holds the GIL only briefly."""
        render = _as_base64 if encoding_format == "base64" else _as_floats
        return {
            "object": "list",
            "model": self.model,
            "system_fingerprint": self.system_fingerprint,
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
            raise ApiError(message, ErrorKind.NOT_FOUND, param="model", code="model_not_found")
        return self._router.settings.embedding

    async def embed(self, body: EmbeddingsBody, envelope: Envelope, hold: Hold) -> Embedded:
        self._check(body)
        assert self._reader is not None
        classifier = self._router.classifier
        tenant = classifier.tenant(envelope)
        tokens = sum(map(len, body.input)) // CHARACTERS_PER_TOKEN
        call = EmbeddingsCall(
            id=secrets.token_hex(12),
            arrived_at=time.monotonic(),
            route=classifier.route(envelope, tenant, tokens),
            tenant=tenant,
            inputs=len(body.input),
        )
        hold.grow(call.inputs * self.model().dimensions * NUMBER_BYTES)
        with self._places(call):
            inputs = await asyncio.get_running_loop().run_in_executor(
                self._lane(call.route.traffic_class).tokenizing, self._reader.token_ids, body.input
            )
            tokens = sum(map(len, inputs))
            hold.grow(tokens * ID_BYTES)
            route = classifier.route(envelope, tenant, tokens)
            call = replace(call, route=route, prompt_tokens=tokens)
            with self._router.taking(envelope, route, tenant, tokens):
                vectors = await self._run(call, inputs)
        model = self.model()
        return Embedded(
            model=model.served_name,
            system_fingerprint=model.system_fingerprint,
            vectors=vectors,
            prompt_tokens=tokens,
            receipt=Receipt(call.id, route.name, route.traffic_class),
        )

    async def answer(
        self, body: EmbeddingsBody, envelope: Envelope, hold: Hold
    ) -> tuple[Json, Receipt]:
        """The reply as JSON, and its headers."""
        embedded = await self.embed(body, envelope, hold)
        return await asyncio.to_thread(embedded.reply, body.encoding_format), embedded.receipt

    async def _run(self, call: EmbeddingsCall, inputs: list[list[int]]) -> Vectors:
        ending = "failed"
        try:
            vectors = await self._lane(call.route.traffic_class).batcher.embed(call.tenant, inputs)
            ending = "stop"
            return vectors
        except asyncio.CancelledError:
            ending = "cancelled"
            raise
        finally:
            self._record(call, ending)

    def _record(self, call: EmbeddingsCall, ending: str) -> None:
        router, now = self._router, time.monotonic()
        outcome = EmbeddingsOutcome(call, ending, now - call.arrived_at)
        router.metrics.record_embeddings(outcome)
        router.recent.add_embeddings(outcome, now)
        if router.request_log:
            router.request_log.write_embeddings(outcome)

    def _check(self, body: EmbeddingsBody) -> None:
        model = self.model()
        if body.model not in (None, model.served_name):
            message = (
                f"model: {body.model!r:.200} embeds nothing here. Ask for {model.served_name!r}."
            )
            raise ApiError(message, ErrorKind.NOT_FOUND, param="model", code="model_not_found")
        if body.dimensions not in (None, model.dimensions):
            message = f"dimensions: this model's vectors have {model.dimensions}. Leave it out."
            raise ApiError(message, param="dimensions", code="unsupported_parameter")

    @contextlib.contextmanager
    def _places(self, call: EmbeddingsCall) -> Iterator[None]:
        open_inputs = self._lane(call.route.traffic_class).open_inputs
        if not open_inputs.has_place(call.tenant, MAX_OPEN_INPUTS):
            self._record(call, "refused")
            message = f"{open_inputs.total} inputs wait to be embedded. Try again in 1 s."
            raise ApiError(message, ErrorKind.OVERLOADED)
        open_inputs.count(call.tenant, call.inputs)
        try:
            yield
        finally:
            open_inputs.count(call.tenant, -call.inputs)

    def _lane(self, name: str) -> _Lane:
        if name not in self._lanes:
            assert self._encode is not None
            batcher = Batcher(
                name, lambda: self._router.rules, self._encode, in_idle_time=name == BATCH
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
