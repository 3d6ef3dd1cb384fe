"""Every kernel against its twin, on ragged and edge shapes, under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from hotstage.engine.backends.cuda import matmul as products
from hotstage.engine.backends.cuda import tasks
from hotstage.engine.backends.cuda.kernels import sampler
from hotstage.engine.backends.cuda.matmul import STANDARD, TILES, ExactMatmul
from hotstage.engine.proof.references import TOLERANCES, References
from hotstage.engine.weights.reader import Matrix
from hotstage.tools.gpu_check.shapes import random_model

CPU = torch.device("cpu")
NO_WINDOW = 1 << 20


def shaped(heads=6, kv_heads=2, head_dim=12, **changes):
    frequencies = tuple(0.7**pair for pair in range(head_dim // 2))
    changes = {"hidden": 72, "intermediate": 101, "vocabulary": 259} | changes
    return replace(
        random_model("toy").architecture,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_frequencies=frequencies,
        **changes,
    )


HEADS = {
    "groups of three": shaped(),
    "no groups": shaped(heads=2, kv_heads=2, head_dim=16),
    "one wide group": shaped(heads=8, kv_heads=1, head_dim=128),
}
SPANS = {
    "a first token": [(0, 1)],
    "ragged": [(0, 23), (40, 1), (15, 2), (7, 65)],
    "at the edges of segments": [(255, 1), (256, 1), (250, 12), (700, 1)],
}


@pytest.fixture(params=list(TOLERANCES), ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("operation", ["embed", "norm", "gate"])
@pytest.mark.parametrize(("rows", "width"), [(1, 72), (5, 1025), (3, 64)])
def test_row_by_row_operations(dtype, operation, rows, width):
    twins = References(shaped(hidden=width, intermediate=width), dtype, CPU)
    assert getattr(twins, operation)(rows) < TOLERANCES[dtype]


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_products_with_each_tile(dtype, tile):
    ragged = References(
        shaped(hidden=tile.columns + 3, intermediate=2 * tile.inner + 5), dtype, CPU
    )
    even = References(shaped(hidden=tile.columns, intermediate=2 * tile.inner), dtype, CPU)
    assert ragged.multiply(tile.rows + 1, tile, adds=True) < TOLERANCES[dtype]
    assert even.multiply(1, tile, adds=False) < TOLERANCES[dtype]


def test_int8_weights(dtype):
    twins = References(shaped(), dtype, CPU, are_int8=True)
    assert twins.multiply(65, STANDARD, adds=True) < TOLERANCES[dtype]
    assert twins.embed(5) < TOLERANCES[dtype]


@pytest.mark.parametrize("has_head_norms", [False, True])
@pytest.mark.parametrize("heads", HEADS)
def test_rotating_and_storing(dtype, heads, has_head_norms):
    spans = [(0, 1), (15, 2), (300, 18)]
    shape = replace(HEADS[heads], has_head_norms=has_head_norms)
    assert References(shape, dtype, CPU).store_kv(spans) < TOLERANCES[dtype]


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("spans", SPANS)
def test_attention(dtype, heads, spans):
    assert References(HEADS[heads], dtype, CPU).attend(SPANS[spans], NO_WINDOW) < TOLERANCES[dtype]


@pytest.mark.parametrize("window", [1, 17, 64, 300])
def test_attention_through_a_sliding_window(window):
    spans = [(0, 30), (250, 12), (700, 1), (555, 1), (560, 22)]
    assert (
        References(shaped(), torch.float32, CPU).attend(spans, window) < TOLERANCES[torch.float32]
    )


def test_attention_when_there_is_no_room_to_split_every_decode(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_PARTS", 4)
    spans = [(300, 1), (600, 1), (400, 1)]
    assert (
        References(shaped(), torch.float32, CPU).attend(spans, NO_WINDOW)
        < TOLERANCES[torch.float32]
    )


@pytest.mark.parametrize(("vocabulary", "rows"), [(259, 90), (128, 30), (33, 31)])
def test_the_sampler_draws_the_very_tokens_of_its_twin(vocabulary, rows, monkeypatch):
    monkeypatch.setattr(sampler, "SLICE_TOKENS", 128)
    monkeypatch.setattr("hotstage.engine.backends.cuda.sampling.MASKED_AT_ONCE", 2)
    twins = References(shaped(vocabulary=vocabulary), torch.float32, CPU)
    assert twins.sample(rows) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_numbers_still_give_a_token(spoilt):
    logits = torch.randn(3, 100)
    logits[0], logits[1, ::2], logits[2, 7] = spoilt, spoilt, spoilt
    token_ids = torch.full((3,), -1, dtype=torch.int32)
    counts = torch.tensor([[40, 1, 1, 0]] * 3).to(torch.uint64)
    sampler.choose(logits, counts, torch.tensor([[1.0, 0.5, 0.1]] * 3), token_ids)
    assert ((token_ids >= 0) & (token_ids < 100)).all()


def test_tuning_takes_the_fastest_tile_that_changes_no_bit(monkeypatch):
    inexact, fastest_exact = TILES[1], TILES[2]
    used = []

    def multiply(operand, matrix, out, tile, adds):
        used.append(tile)
        out.copy_(out * adds + operand @ matrix.numbers.T + (tile == inexact) * 1e-3)

    def timer(work):
        work()
        return {inexact: 1, fastest_exact: 2}.get(used[-1], 3)

    monkeypatch.setattr(products, "multiply", multiply)
    tuned, matrix = ExactMatmul(torch.float32), Matrix(torch.randn(8, 8), scales=None)
    tuned.tune(matrix, torch.float32, most_rows=512, timer=timer)
    for rows, expected in [(1, fastest_exact), (16, fastest_exact), (300, STANDARD)]:
        tuned.multiply(torch.randn(rows, 8), matrix, torch.empty(rows, 8), adds=False)
        assert used[-1] == expected


def test_tuning_refuses_a_tile_that_sums_in_another_order(monkeypatch):
    """The planted tile adds its halves separately, which bf16 hides in a product this small."""
    planted, timed = TILES[1], []

    def multiply(operand, matrix, out, tile, adds):
        terms = operand.float()[:, None] * matrix.numbers.float()
        parts = terms.chunk(2 if tile == planted else 1, dim=2)
        out.copy_(sum(sum(part.unbind(2)) for part in parts) + out * adds)
        return out

    def rounded_product(tile):
        return multiply(operand, matrix, torch.zeros(4, 8, dtype=torch.bfloat16), tile, adds=False)

    def timer(work):
        timed.append(work.args[-1])
        return 1

    operand = torch.randn(4, 64).bfloat16()
    matrix = Matrix(torch.randn(8, 64).bfloat16(), scales=None)
    assert torch.equal(rounded_product(planted), rounded_product(STANDARD))

    monkeypatch.setattr(products, "multiply", multiply)
    products._fastest_tile(operand, matrix, torch.bfloat16, timer)
    assert {tile for tile in TILES if tile.rows <= 64} - set(timed) == {planted}
