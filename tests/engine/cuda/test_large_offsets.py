"""Kernels reach numbers that lie more than 2**32 places into a tensor, here a sparse file."""

import math

import numpy as np
import torch

from hotstage.engine.backends.cuda.inputs import InputBuffer
from hotstage.engine.backends.cuda.kernels import attention, rotary, rowwise
from hotstage.engine.batch import flatten
from hotstage.engine.weights.reader import Matrix
from hotstage.kv_cache.spec import BLOCK_TOKENS
from hotstage.step import Span
from hotstage.tools.gpu_check.shapes import random_model

KV_HEADS, HEAD_DIM, TOKENS = 2, 16, 20


def sparse(folder, row_shape):
    """Its last rows start past 2**32, where an offset of 32 bits would wrap round to the first."""
    shape = (2**32 // math.prod(row_shape) + 4, *row_shape)
    memory = np.memmap(folder / "sparse", np.int16, mode="w+", shape=shape)
    (folder / "sparse").unlink()
    return torch.from_numpy(memory).view(torch.bfloat16)


def test_kv_is_stored_and_attended_in_the_last_blocks_of_a_large_pool(tmp_path):
    def attended(pool):
        blocks = [len(pool) - 1, len(pool) - 2]
        batch = flatten([Span(start=0, token_ids=[0] * TOKENS, tables=[blocks], sampling=None)], [])
        on_device = InputBuffer(model.attentions, 1, TOKENS, pool.device).load(batch, TOKENS)
        queries = rotary.store_kv(
            qkv, pool, rope, on_device.positions, *on_device.blocks, None, 0.0
        )
        return attention.attend(queries, pool, on_device.plans[None], group=0, scale=0.25)

    model = random_model("toy", num_attention_heads=4).architecture  # One query for each KV head.
    qkv = torch.randn(TOKENS, 3 * KV_HEADS * HEAD_DIM).bfloat16()
    rope = torch.randn(TOKENS, HEAD_DIM)
    large = sparse(tmp_path, (KV_HEADS, 2, BLOCK_TOKENS, HEAD_DIM))
    small = torch.zeros_like(large[:2])
    assert torch.equal(attended(large), attended(small))
    assert torch.equal(large[-2:], small)
    assert not large[:4].any()


def test_the_last_token_of_a_large_table_is_embedded(tmp_path):
    table = sparse(tmp_path, (64,))
    table[-1] = torch.randn(64)
    token_ids = torch.tensor([len(table) - 1], dtype=torch.int32)
    hidden = rowwise.embed(Matrix(table, scales=None), 1.0, 0, token_ids, token_ids, torch.bfloat16)
    assert torch.equal(hidden, table[-1:])
