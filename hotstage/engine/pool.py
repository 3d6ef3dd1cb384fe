"""The KV pool of the back ends that keep it in a tensor."""

import math

import torch
from torch import Tensor

from hotstage.engine.interface import DTYPE_BYTES, EngineSettings
from hotstage.kv_cache.block_pool import BLOCK_TOKENS
from hotstage.kv_transfer.device import DeviceKV
from hotstage.kv_transfer.layout import KVLayout, KVMemory
from hotstage.kv_transfer.shm import SharedKV
from hotstage.models.architecture import Architecture


def create_pool(
    shape: Architecture, settings: EngineSettings, identity: str
) -> tuple[KVMemory, Tensor]:
    """The memory, and its view [layers, pool_blocks, kv_heads, key or value, tokens, head_dim]."""
    block = (shape.kv_heads, 2, BLOCK_TOKENS, shape.head_dim)
    layout = KVLayout(
        layers=shape.layers,
        block_bytes=math.prod(block) * DTYPE_BYTES[settings.dtype],
        contents=f"model {identity}, {settings.backend}, {settings.number_format}",
    )
    memory: SharedKV | DeviceKV
    if settings.device == "cpu":
        memory = SharedKV.create(layout, settings.kv_blocks)
    else:
        memory = DeviceKV.create(layout, settings.kv_blocks, torch.device(settings.device))
    numbers = torch.as_tensor(memory.data).view(getattr(torch, settings.dtype))
    return memory, numbers.unflatten(2, block)
