"""Each kernel against its twin, on random numbers. The tests run these under the interpreter.

A comparison returns the worst row's error, relative to that row's size, against float64.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hotstage.engine import sampling
from hotstage.engine.backends import reference
from hotstage.engine.backends.cuda.graphs import padded_rows
from hotstage.engine.backends.cuda.inputs import InputBuffer, Inputs
from hotstage.engine.backends.cuda.kernels import attention, matmul, rotary, rowwise
from hotstage.engine.backends.cuda.sampling import NONE, Draws, Row
from hotstage.engine.batch import Batch, flatten
from hotstage.engine.weights.reader import Matrix, random_matrix
from hotstage.kv_cache.block_pool import BLOCK_TOKENS, blocks_for
from hotstage.logits_processors import Adjustment
from hotstage.models.architecture import Architecture
from hotstage.models.spec import rope_table
from hotstage.protos.worker_pb2 import Sampling
from hotstage.step import Sample, Span

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2}
WIDENED_NUMBERS = 1 << 23  # Of a matrix, at a time: a whole head in float64 would take gigabytes.
Spans = Sequence[tuple[int, int]]  # Each one's start, and its length.


@dataclass(frozen=True, slots=True)
class References:
    shape: Architecture
    dtype: torch.dtype
    device: torch.device
    are_int8: bool = False  # The matrices.

    def embed(self, rows: int) -> float:
        """The table is that of the second rank of three, so some tokens are not in it."""
        tokens = self.shape.vocabulary
        table = self._matrix(tokens, self.shape.hidden)
        edges = [2 * tokens - 1, tokens, tokens - 1, 2 * tokens]
        chosen = edges + random.Random(rows).choices(range(3 * tokens), k=rows)
        expected_ids = torch.tensor(chosen[:rows], device=self.device, dtype=torch.int32)
        token_ids, sampled_ids = expected_ids.clone(), expected_ids[::2].contiguous()
        token_ids[::2] = ~torch.arange(len(sampled_ids), device=self.device)
        hidden = rowwise.embed(table, tokens, token_ids, sampled_ids, self.dtype)
        expected = reference.embed(table.numbers, expected_ids, first_id=tokens).double()
        if table.scales is not None:
            expected *= reference.embed(table.scales[:, None], expected_ids, first_id=tokens)
        return worst_error(hidden, expected)

    def norm(self, rows: int) -> float:
        hidden, scale = self._noise(rows, self.shape.hidden), self._noise(self.shape.hidden)
        expected = reference.norm(hidden.double(), scale.double(), epsilon=0.1)
        return worst_error(rowwise.norm(hidden, scale, epsilon=0.1), expected)

    def gate(self, rows: int) -> float:
        product = 3 * self._noise(rows, 2 * self.shape.intermediate)
        return worst_error(rowwise.gate(product), reference.gate(product.double()))

    def multiply(self, rows: int, tile: matmul.Tile, *, adds: bool) -> float:
        """By the matrix that ends a layer."""
        shape = self.shape.hidden, self.shape.intermediate
        return self.product(rows, shape, self.dtype, tile, adds=adds)

    def product(
        self,
        rows: int,
        shape: tuple[int, int],
        out_dtype: torch.dtype,
        tile: matmul.Tile,
        *,
        adds: bool,
    ) -> float:
        columns, inner = shape
        operand, matrix = self._noise(rows, inner), self._matrix(columns, inner)
        out = self._noise(rows, columns).to(out_dtype)
        bands = matrix.numbers.split(max(WIDENED_NUMBERS // inner, 1))
        expected = torch.cat([operand.double() @ band.double().T for band in bands], dim=1)
        if matrix.scales is not None:
            expected *= matrix.scales
        if adds:
            expected += out
        matmul.multiply(operand, matrix, out, tile, adds=adds)
        return worst_error(out, expected)

    def store_kv(self, spans: Spans) -> float:
        """The whole pool is compared, so a stray write counts too."""
        shape, (batch, inputs) = self.shape, self._batch(spans)
        rows, context = len(batch.positions), int(batch.positions.max()) + 1
        rope = torch.from_numpy(rope_table(shape, context)).to(self.device)
        product = self._noise(
            len(inputs.token_ids), shape.heads * shape.head_dim + shape.kv_numbers
        )
        pool = self._pool(batch)
        expected_pool = pool.double()
        normed, norms = product[:rows].double(), None
        if shape.has_head_norms:
            norms = self._noise(2 * shape.head_dim)
            normed = reference.norm_heads(normed, norms.double().view(2, -1), shape)
        expected = reference.store_kv(normed, expected_pool, rope.double(), batch)
        positions, epsilon = inputs.schedule.positions, shape.norm_epsilon
        queries = rotary.store_kv(product, pool, rope, positions, inputs.blocks, norms, epsilon)
        return max(worst_error(queries[:rows], expected), worst_error(pool, expected_pool))

    def attend(self, spans: Spans, window: int) -> float:
        batch, inputs = self._batch(spans, window)
        rows, pool = len(batch.positions), self._pool(batch)
        for last_row in batch.span_starts[1:] - 1:  # What lies past a sequence's end is not read.
            entry, slot = divmod(batch.positions[last_row], BLOCK_TOKENS)
            pool[batch.tables[batch.table_starts[last_row] + entry], :, :, slot + 1 :] = torch.nan
        queries = 2 * self._noise(len(inputs.token_ids), self.shape.heads, self.shape.head_dim)
        expected = reference.attend(queries[:rows].double(), pool.double(), batch, window)
        return worst_error(attention.attend(queries, pool, inputs.schedule)[:rows], expected)

    def sample(self, count: int) -> float:
        """Infinite if any token differs; otherwise the worst error in a logprob."""
        logits = 3 * torch.randn(count, self.shape.vocabulary, device=self.device)
        logits[::3] = logits[::3].round()  # Ties.
        rng = random.Random(count)
        rows = [_random_row(rng, self.shape.vocabulary) for _ in range(count)]
        sampled_ids = torch.zeros(count, dtype=torch.int32, device=self.device)
        drawn = Draws(logits, rows, sampled_ids).wait()
        expected = list(map(_sample_on_host, logits.cpu().numpy(), rows))
        if list(map(_ids_in, drawn)) != list(map(_ids_in, expected)):
            return np.inf
        return worst_error(_logprobs_in(drawn), _logprobs_in(expected))

    def _noise(self, *size: int) -> Tensor:
        return torch.randn(size, device=self.device).to(self.dtype)

    def _matrix(self, columns: int, inner: int) -> Matrix:
        return random_matrix((columns, inner), self.dtype, self.device, is_int8=self.are_int8)

    def _pool(self, batch: Batch) -> Tensor:
        shape = self.shape
        return self._noise(len(batch.tables) + 1, shape.kv_heads, 2, BLOCK_TOKENS, shape.head_dim)

    def _batch(self, spans: Spans, window: int = 1 << 20) -> tuple[Batch, Inputs]:
        """Each span is a sequence of its own, with its blocks scattered."""
        sizes = [blocks_for(start + length) for start, length in spans]
        scattered = np.random.default_rng(0).permutation(sum(sizes)) + 1
        tables = np.split(scattered, np.cumsum(sizes)[:-1])
        batch = flatten(
            [
                Span(start=start, token_ids=[0] * length, tables=[table.tolist()], sampling=None)
                for (start, length), table in zip(spans, tables, strict=True)
            ],
            previous_samples=[],
        )
        group, context = self.shape.heads // self.shape.kv_heads, max(sizes) * BLOCK_TOKENS
        buffer = InputBuffer(group, window, context, self.device)
        return batch, buffer.load(batch, padded_rows(len(batch.positions)))


def worst_error(actual: Tensor, expected: Tensor) -> float:
    sizes = expected.double().norm(dim=-1).clamp(min=1e-30)  # A row of zeros must be just that.
    errors = (actual.double() - expected).norm(dim=-1) / sizes
    return float(errors.nan_to_num(torch.inf).max())


def _random_row(rng: random.Random, vocabulary: int) -> Row:
    settings = Sampling(
        temperature=rng.choice([0, 0.3, 1, 1, 1.7]),
        top_p=rng.choice([1, 1, 0.9, 0.3, 1e-9]),
        top_k=rng.choice([0, 0, 1, 40, vocabulary + 1]),
        min_p=rng.choice([0, 0, 0.1]),
        seed=rng.getrandbits(64),
        logprobs=rng.choice([None, 0, 1, 5]),
    )
    row = Row(settings, position=rng.randrange(100_000))
    steered = min(20, vocabulary // 2)
    repeated, added = (np.array(rng.sample(range(vocabulary), steered)) for _ in range(2))
    mask = np.frombuffer(rng.randbytes(4 * -(-vocabulary // 32)), np.int32)
    adjustment = Adjustment(
        repeated_ids=repeated,
        repetition_penalty=2.0,
        added_ids=added,
        added=np.array(rng.choices([-np.inf, -2.0, 8.0], k=len(added)), np.float32),
        allowed=rng.choice([None, mask]),
    )
    scored = Row(Sampling(logprobs=2), given_id=rng.randrange(vocabulary))
    return rng.choice([row, row, row, replace(row, adjustment=adjustment), scored])


def _sample_on_host(logits: sampling.Logits, row: Row) -> Sample:
    if row.given_id != NONE:
        return sampling.score(logits, row.given_id, row.alternatives)
    return sampling.sample(logits, row.sampling, row.position, row.adjustment)


def _ids_in(sample: Sample) -> tuple[int, ...]:
    return sample.token_id, *sample.top_ids


def _logprobs_in(samples: list[Sample]) -> Tensor:
    scored = [sample for sample in samples if sample.logprob is not None]
    return torch.tensor([value for s in scored for value in (s.logprob, *s.top_logprobs)])
