"""The memory behind a rank's KV pool."""

import torch
from torch import Tensor

from hotstage.engine.interface import EngineSettings
from hotstage.kv_cache.spec import BLOCK_TOKENS, CacheSpec
from hotstage.kv_transfer.device import DeviceKV
from hotstage.kv_transfer.layout import KVLayout, KVMemory
from hotstage.kv_transfer.shm import SharedKV
from hotstage.models.spec import ModelSpec


def create_memory(spec: CacheSpec, settings: EngineSettings, identity: str) -> SharedKV | DeviceKV:
    """Allocates the pool's bytes. `identity` names the model's weights."""
    layout = KVLayout.of(spec, f"model {identity}, {settings.backend}, {settings.number_format}")
    if settings.device == "cpu":
        return SharedKV.create(layout, settings.kv_blocks)
    return DeviceKV.create(layout, settings.kv_blocks, torch.device(settings.device))


def create_pool(
    model: ModelSpec, settings: EngineSettings, identity: str
) -> tuple[KVMemory, Tensor]:
    """Also returns a view: [pool_layers, blocks, kv_heads, key or value, tokens, head_dim]."""
    memory = create_memory(settings.cache_spec(model), settings, identity)
    _, kv_heads, head_dim = model.head_shape
    elements = torch.as_tensor(memory.data).view(getattr(torch, settings.dtype))
    return memory, elements.unflatten(2, (kv_heads, 2, BLOCK_TOKENS, head_dim))
