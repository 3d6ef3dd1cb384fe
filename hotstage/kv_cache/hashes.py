"""Names the prefixes of a sequence, so that the router and the workers agree on what is cached."""

from array import array
from hashlib import blake2b

from hotstage.kv_cache.block_pool import BLOCK_TOKENS, BlockHash

DIGEST_BYTES = 16


class Prefixes:
    """Sequences of different scopes have no digest in common."""

    def __init__(self, scope: str, token_ids: list[int]) -> None:
        """`token_ids` may grow, but never changes otherwise."""
        self._token_ids = token_ids
        self._digests: list[BlockHash] = []
        self._last = _digest(scope.encode())

    def up_to(self, blocks: int) -> list[BlockHash]:
        for start in range(len(self._digests) * BLOCK_TOKENS, blocks * BLOCK_TOKENS, BLOCK_TOKENS):
            tokens = array("I", self._token_ids[start : start + BLOCK_TOKENS])
            self._last = _digest(self._last + tokens.tobytes())
            self._digests.append(self._last)
        return self._digests[:blocks]


def _digest(data: bytes) -> BlockHash:
    # A cryptographic hash: with a collision, one caller could plant KV in another's answer.
    return blake2b(data, digest_size=DIGEST_BYTES).digest()
