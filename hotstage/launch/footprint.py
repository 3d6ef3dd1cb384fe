"""The memory that each rank of a worker needs for a model, at any tensor-parallel degree."""

from dataclasses import dataclass

from hotstage.engine.interface import DTYPE_BYTES, DtypeName, Quantization
from hotstage.kv_cache.spec import BLOCK_TOKENS, KVFootprint, cache_spec
from hotstage.models.costs import activation_elements, weight_bytes
from hotstage.models.spec import ModelSpec
from hotstage.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS

GB = 10**9
# These three are allowances, which have not been measured on a device.
GPU_SHARE = 0.96  # Of a GPU's free memory; the rest is for fragmentation.
CUDA_BYTES = 3 * GB // 2  # CUDA's context, graphs, and the buffers of copies.
NCCL_BYTES = GB  # Its kernels, and the buffers of its channels.


@dataclass(frozen=True, slots=True)
class Footprint:
    """Each figure is the first rank's, which also holds the draft model and all the logits."""

    model: ModelSpec
    dtype: DtypeName = "bfloat16"
    quantization: Quantization = "none"
    draft: ModelSpec | None = None

    def weight_bytes(self, ranks: int) -> int:
        shards = [shard.quantized(self.quantization) for shard in self._shares(ranks)]
        return sum(weight_bytes(shard, DTYPE_BYTES[self.dtype]) for shard in shards)

    @property
    def kv(self) -> KVFootprint:
        return cache_spec(self.model, DTYPE_BYTES[self.dtype]).footprint

    def token_bytes(self, ranks: int) -> int:
        """The memory for each token of `workers.kv_tokens`. The draft's pool has as many blocks."""
        element_bytes = DTYPE_BYTES[self.dtype]
        specs = [cache_spec(self.model.shard(ranks), element_bytes)]
        specs += [cache_spec(self.draft, element_bytes, frees_windows=False)] if self.draft else []
        return self.kv.groups * sum(spec.pool_block_bytes for spec in specs) // BLOCK_TOKENS

    def reserve_bytes(self, ranks: int) -> int:
        """All that a rank needs on its GPU besides its weights and its KV."""
        libraries = CUDA_BYTES + (NCCL_BYTES if ranks > 1 else 0)
        draft_step = self._step_bytes(self.draft, ranks=1) if self.draft else 0
        return libraries + self._step_bytes(self.model, ranks) + draft_step

    def room_on_gpu(self, free_bytes: float, ranks: int) -> int:
        """The bytes for weights and KV that a rank has, with this much of a GPU."""
        return int(free_bytes * GPU_SHARE) - self.reserve_bytes(ranks)

    def kv_tokens(self, room_bytes: int, ranks: int) -> int:
        """Those that fit beside the weights, in whole blocks. It is negative if they do not fit."""
        tokens = (room_bytes - self.weight_bytes(ranks)) // self.token_bytes(ranks)
        return tokens // BLOCK_TOKENS * BLOCK_TOKENS

    def kv_tokens_on_gpu(self, free_bytes: float, ranks: int) -> int:
        return self.kv_tokens(self.room_on_gpu(free_bytes, ranks), ranks)

    def fewest_ranks(self, free_bytes: float, kv_tokens: int) -> int | None:
        """The smallest degree at which GPUs with this much each hold so many tokens, if any."""
        for ranks in filter(self.model.divides_by, range(1, self.model.head_shape.kv_heads + 1)):
            if self.kv_tokens_on_gpu(free_bytes, ranks) >= kv_tokens:
                return ranks
        return None

    def _shares(self, ranks: int) -> list[ModelSpec]:
        return [self.model.shard(ranks), *([self.draft] if self.draft else [])]

    def _step_bytes(self, model: ModelSpec, ranks: int) -> int:
        """The largest step's activations at their widest point, and its logits."""
        share = model.shard(ranks)
        activations = MAX_STEP_TOKENS * activation_elements(share)
        # The rank's own slice, the whole, and a copy of the whole for penalties and grammars.
        logits = MAX_STEP_SAMPLES * (share.vocabulary + 2 * model.vocabulary)
        return activations * DTYPE_BYTES[self.dtype] + logits * DTYPE_BYTES["float32"]


def in_gb(size_bytes: float) -> str:
    return f"{max(0, size_bytes) / GB:.1f} GB"
