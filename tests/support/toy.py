"""A stand-in model whose next token is a hash of all its KV, and of its adjusted logits.

A block that is misplaced, reused too soon or copied too early therefore changes the answer. So
does any wrong penalty, bias or grammar mask, even on a token that would not have been sampled.
"""

from concurrent.futures import Future

import numpy as np
import xxhash

from hotstage.engine.batch import flatten
from hotstage.engine.sampling import adjust
from hotstage.kv_cache.spec import BLOCK_TOKENS
from hotstage.kv_transfer.layout import KVLayout
from hotstage.kv_transfer.shm import SharedKV
from hotstage.step import Sample
from hotstage.tools.sim.cluster import SimCluster

VOCABULARY = 1000
LAYOUT = KVLayout(layers=4, block_bytes=BLOCK_TOKENS * 8, contents="toy")
PLAIN_LOGITS = np.ones(VOCABULARY, np.float32)


def next_token(token_ids):
    """Returns the toy model's token after these, worked out with no pool."""
    return _hash(np.array([token_ids] * LAYOUT.layers, np.int64))


def adjusted_token(token_id, logits):
    """Returns the allowed token that replaces `token_id`, once a request has changed the logits."""
    allowed = np.flatnonzero(np.isfinite(logits))
    return int(allowed[(token_id + _hash(logits)) % len(allowed)])


class ToyEngine:
    exact = True
    fingerprint = "toy"

    def __init__(self, kv_blocks):
        self.kv = SharedKV.create(LAYOUT, kv_blocks)
        self._slots = self.kv.data.view(np.int64)  # [layers, blocks, block_tokens]: token ids
        self._samples = []

    def submit(self, step, on_layers):
        batch = flatten(step.spans, self._samples)
        entries, slots = np.divmod(batch.positions, BLOCK_TOKENS)
        self._slots[:, batch.tables[batch.table_starts + entries], slots] = batch.token_ids
        if step.layers_per_report:
            for layers in range(1, LAYOUT.layers + 1):
                on_layers(layers)

        chosen = []
        for row in batch.sampled_rows:
            table = batch.tables[batch.table_starts[row] :][: entries[row] + 1]
            context = self._slots[:, table].reshape(LAYOUT.layers, -1)
            chosen.append(self.choose(context[:, : batch.positions[row] + 1]))
        self._samples = list(map(Sample, self._adjusted(step.spans, iter(chosen))))
        done = Future()
        done.set_result(self._samples)
        return done

    def choose(self, context):
        """Returns the next token. `context` is [layers, tokens]."""
        return _hash(context)

    def _adjusted(self, spans, chosen):
        for span in spans:
            for _ in span.scored_ids:
                yield next(chosen)
            if span.sampling is None:
                continue
            if adjustment := span.adjustment(self._samples):
                yield adjusted_token(next(chosen), adjust(PLAIN_LOGITS, adjustment))
            else:
                yield next(chosen)


class ToyText:
    """A detokenizer that writes each token as its number and a space."""

    def __init__(self, stop_at=None):
        self.stopped = False
        self._stop_at = stop_at

    def push(self, token_id):
        self.stopped = token_id == self._stop_at
        return "" if self.stopped else f"{token_id} "

    def flush(self):
        return ""


class ToyCluster(SimCluster):
    """A simulated cluster whose workers run the toy model, unless they are given another."""

    def __init__(self, make_engine=lambda role: ToyEngine(kv_blocks=256), **settings):
        super().__init__(make_engine=make_engine, **settings)


def _hash(array):
    return xxhash.xxh3_64_intdigest(array.tobytes()) % VOCABULARY
