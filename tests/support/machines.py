"""Real GPUs and models, for tests of the launcher."""

from dataclasses import replace

from hotstage.kv_cache.spec import BLOCK_TOKENS
from hotstage.launch.footprint import GB
from tests.support.cuda.host import MIB, Card

# The memory is what nvidia-smi gives, less 600 MiB for what the driver keeps.
H100 = Card(memory_bytes=(81_559 - 600) * MIB, name="NVIDIA H100 80GB HBM3")
RTX_4090 = Card(memory_bytes=(24_564 - 600) * MIB, name="NVIDIA RTX 4090", capability=(8, 9))
T4 = Card(memory_bytes=(15_360 - 600) * MIB, name="Tesla T4", capability=(7, 5))

# Their configs are in HOTSTAGE_TEST_DATA.
LLAMA_8B, LLAMA_70B = "meta-llama--Meta-Llama-3.1-8B", "meta-llama--Meta-Llama-3.1-70B"
QWEN_32B = "Qwen--Qwen3-32B"


def in_use(card, gigabytes):
    return replace(card, foreign_bytes=int(gigabytes * GB))


def workers_of(settings):
    return {role: pool.workers for role, pool in settings.pools.items()}


def kv_tokens(settings, role="decode"):
    return settings.pools[role].engine.kv_blocks * BLOCK_TOKENS
