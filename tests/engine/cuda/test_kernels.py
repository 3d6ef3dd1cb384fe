"""Every kernel against its reference, on ragged and edge shapes, under Triton's interpreter."""

import pytest
import torch

from hotstage.engine.backends.cuda import matmul, tasks
from hotstage.engine.backends.cuda.kernels import sampler
from hotstage.engine.backends.cuda.matmul import STANDARD, TILES, ExactMatmul
from hotstage.engine.proof.references import References
from hotstage.engine.weights.reader import Matrix
from hotstage.tools.gpu_check.shapes import random_model

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2}


def shaped(heads=6, kv_heads=2, head_dim=12, hidden=72, intermediate=101, vocabulary=259, **keys):
    return random_model(
        "toy",
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        hidden_size=hidden,
        intermediate_size=intermediate,
        vocab_size=vocabulary,
        **keys,
    ).architecture


HEADS = {
    "groups of three": {},
    "no groups": {"heads": 2, "kv_heads": 2, "head_dim": 16},
    "one wide group": {"heads": 8, "kv_heads": 1, "head_dim": 128},
}
SPANS = {
    "a first token": [(0, 1)],
    "ragged": [(0, 23), (40, 1), (15, 2), (7, 65)],
    "at the edges of segments": [(255, 1), (256, 1), (250, 12), (700, 1)],
}


@pytest.fixture(params=list(TOLERANCES), ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("operation", ["embed", "rms_norm", "act_and_mul"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(("rows", "width"), [(1, 72), (5, 1025), (3, 64)])
def test_row_by_row_operations(dtype, operation, family, rows, width):
    compare = References(shaped(hidden=width, intermediate=width, model_type=family), dtype, CPU)
    assert getattr(compare, operation)(rows) < TOLERANCES[dtype]


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_matmul_with_each_tile(dtype, tile):
    compare = References(shaped(), dtype, CPU)
    ragged, even = (tile.n + 3, 2 * tile.k + 5), (tile.n, 2 * tile.k)
    assert compare.multiply(tile.rows + 1, ragged, dtype, tile, adds=True) < TOLERANCES[dtype]
    assert compare.multiply(1, even, dtype, tile, adds=False) < TOLERANCES[dtype]


def test_int8_weights(dtype):
    compare = References(shaped().quantized("int8"), dtype, CPU)
    assert compare.multiply(65, (72, 101), dtype, STANDARD, adds=True) < TOLERANCES[dtype]
    assert compare.embed(5) < TOLERANCES[dtype]


@pytest.mark.parametrize("family", ["llama", "qwen3", "smollm3"])
@pytest.mark.parametrize("heads", HEADS)
def test_rotating_and_storing(dtype, heads, family):
    spans = [(0, 1), (15, 2), (300, 18)]
    shape = shaped(**HEADS[heads], model_type=family, no_rope_layer_interval=1)
    assert References(shape, dtype, CPU).store_kv(spans) < TOLERANCES[dtype]


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("spans", SPANS)
def test_attention(dtype, heads, spans):
    assert References(shaped(**HEADS[heads]), dtype, CPU).attend(SPANS[spans]) < TOLERANCES[dtype]


@pytest.mark.parametrize("window", [1, 17, 64, 300])
def test_attention_through_a_sliding_window(window):
    spans = [(0, 30), (250, 12), (700, 1), (555, 1), (560, 22)]
    model = shaped(model_type="gemma3_text", sliding_window=window, query_pre_attn_scalar=5)
    assert References(model, torch.float32, CPU).attend(spans) < TOLERANCES[torch.float32]


def test_attention_when_there_is_no_room_to_split_every_decode(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_PARTS", 4)
    spans = [(300, 1), (600, 1), (400, 1)]
    assert References(shaped(), torch.float32, CPU).attend(spans) < TOLERANCES[torch.float32]


@pytest.mark.parametrize(("vocabulary", "rows"), [(259, 90), (128, 30), (33, 31)])
def test_the_sampler_draws_the_very_tokens_of_its_reference(vocabulary, rows, monkeypatch):
    monkeypatch.setattr(sampler, "SLICE_TOKENS", 128)
    monkeypatch.setattr("hotstage.engine.backends.cuda.sampling.MASKED_AT_ONCE", 2)
    compare = References(shaped(vocabulary=vocabulary), torch.float32, CPU)
    assert compare.sample(rows) < TOLERANCES[torch.float32]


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

    def multiply(inputs, matrix, out, tile, adds):
        used.append(tile)
        out.copy_(out * adds + inputs @ matrix.elements.T + (tile == inexact) * 1e-3)

    def timer(work):
        work()
        return {inexact: 1, fastest_exact: 2}.get(used[-1], 3)

    monkeypatch.setattr(matmul, "multiply", multiply)
    tuned, matrix = ExactMatmul(torch.float32), Matrix(torch.randn(8, 8), scales=None)
    tuned.tune(matrix, torch.float32, most_rows=512, timer=timer)
    for rows, expected in [(1, fastest_exact), (16, fastest_exact), (300, STANDARD)]:
        tuned.multiply(torch.randn(rows, 8), matrix, torch.empty(rows, 8), adds=False)
        assert used[-1] == expected


def test_tuning_refuses_a_tile_that_sums_in_another_order(monkeypatch):
    """The planted tile adds its halves separately, which bf16 hides in a matmul this small."""
    planted, timed = TILES[1], []

    def multiply(inputs, matrix, out, tile, adds):
        terms = inputs.float()[:, None] * matrix.elements.float()
        parts = terms.chunk(2 if tile == planted else 1, dim=2)
        out.copy_(sum(sum(part.unbind(2)) for part in parts) + out * adds)
        return out

    def rounded_result(tile):
        return multiply(inputs, matrix, torch.zeros(4, 8, dtype=torch.bfloat16), tile, adds=False)

    def timer(work):
        timed.append(work.args[-1])
        return 1

    inputs = torch.randn(4, 64).bfloat16()
    matrix = Matrix(torch.randn(8, 64).bfloat16(), scales=None)
    assert torch.equal(rounded_result(planted), rounded_result(STANDARD))

    monkeypatch.setattr(matmul, "multiply", multiply)
    matmul._fastest_tile(inputs, matrix, torch.bfloat16, timer)
    assert {tile for tile in TILES if tile.rows <= 64} - set(timed) == {planted}
