"""The body and the reply of /v1/embeddings."""

import asyncio
import base64
from typing import Literal

import orjson

from hotstage.router import Json
from hotstage.router.processing.embedding_inputs import EmbeddingRequest
from hotstage.router.runtime.embeddings import Embedded
from hotstage.router.runtime.embeddings_batcher import Vectors


class EmbeddingsBody(EmbeddingRequest):
    encoding_format: Literal["float", "base64"] = "float"


async def embeddings_reply(body: EmbeddingsBody, embedded: Embedded) -> Json:
    """Encodes the vectors one by one on a thread, so that the GIL is held only briefly."""
    encode = _as_base64 if body.encoding_format == "base64" else _as_floats
    vectors = await asyncio.to_thread(lambda: list(map(encode, embedded.vectors)))
    return {
        "object": "list",
        "model": embedded.model.served_name,
        "system_fingerprint": embedded.model.system_fingerprint,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": embedded.prompt_tokens, "total_tokens": embedded.prompt_tokens},
    }


def _as_base64(vector: Vectors) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _as_floats(vector: Vectors) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
