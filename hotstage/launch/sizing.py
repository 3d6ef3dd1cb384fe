"""Shares a machine's cores, GPUs and memory among the workers."""

import math

from hotstage.core.blocks import BLOCK_TOKENS, blocks_for
from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import DTYPE_BYTES, BackendName, DtypeName, EngineSettings
from hotstage.engine.model import parameter_count
from hotstage.errors import SetupError
from hotstage.launch.machine import Machine
from hotstage.launch.options import Options
from hotstage.policy.types import DECODE, PREFILL, Policy
from hotstage.settings import Pool

GB = 10**9
CLUSTER_BYTES = GB  # Ray and the router.
WORKER_BYTES = GB // 2  # A worker's libraries and activations.
GPU_SHARE = 0.85  # Of a GPU's free memory; the rest is for activations.
# More KV than this would hold more sequences than a CPU can step in reasonable time.
CPU_KV_TOKENS = 65_536
MIN_CONTEXT = 512


def size_pools(
    checkpoint: Checkpoint, policy: Policy, options: Options, machine: Machine
) -> dict[str, Pool]:
    counts = _worker_counts(options)
    workers = sum(counts.values())
    gpus = _gpus(options, policy, machine)
    backend: BackendName = policy.workers.backend or ("reference" if gpus else "cpu")
    dtype: DtypeName = "bfloat16" if options.dtype == "auto" else options.dtype

    if gpus:
        per_gpu = math.ceil(workers / gpus)
        gpus_each = (100 // per_gpu) / 100  # Rounded down, so that the shares fit a card.
        memory_each = int(min(machine.gpu_memory_bytes) * GPU_SHARE / per_gpu)
    else:
        gpus_each = 0.0
        memory_each = (machine.memory_bytes - CLUSTER_BYTES) // workers - WORKER_BYTES
    kv_blocks, max_context = _size_kv(checkpoint, policy, dtype, memory_each, workers, bool(gpus))

    threads = _share_cores(machine.cores, counts)
    return {
        role: Pool(
            workers=count,
            gpus_each=gpus_each,
            engine=EngineSettings(
                backend=backend,
                device="cuda" if gpus else "cpu",
                dtype=dtype,
                threads=threads[role],
                kv_blocks=kv_blocks,
                max_context=max_context,
            ),
        )
        for role, count in counts.items()
    }


def _worker_counts(options: Options) -> dict[str, int]:
    counts = {PREFILL: options.prefill, DECODE: options.decode}
    if not any(counts.values()):
        raise SetupError("There would be no worker. Give --decode 1 or more.")
    if options.placement == "split" and not all(counts.values()):
        raise SetupError(
            "Split placement needs a worker of each role. Add one, or leave --placement out."
        )
    return {role: count for role, count in counts.items() if count}


def _gpus(options: Options, policy: Policy, machine: Machine) -> int:
    if options.device == "cuda" and policy.workers.backend == "cpu":
        raise SetupError("The cpu back end cannot use --device cuda. Remove workers.backend.")
    if options.device == "cuda" and not machine.gpu_memory_bytes:
        raise SetupError(
            "No CUDA GPU was found. Check nvidia-smi and that torch is a CUDA build, "
            "or use --device cpu."
        )
    uses_cpu = options.device == "cpu" or policy.workers.backend == "cpu"
    return 0 if uses_cpu else len(machine.gpu_memory_bytes)


def _share_cores(cores: int, counts: dict[str, int]) -> dict[str, int]:
    """Threads for a worker of each role. Spare cores go to prefill first, which can use them."""
    each, spare = divmod(cores, sum(counts.values()))
    threads = {}
    for role, count in counts.items():
        extra = spare // count if each else 0
        threads[role] = max(1, each + extra)
        spare -= extra * count
    return threads


def _size_kv(
    checkpoint: Checkpoint,
    policy: Policy,
    dtype: DtypeName,
    memory_each: int,
    workers: int,
    on_gpu: bool,
) -> tuple[int, int]:
    """A worker's KV blocks, and the longest context that they allow."""
    model = checkpoint.architecture
    asked_context, asked_tokens = policy.model.max_context, policy.workers.kv_tokens
    if asked_context and asked_context > model.max_positions:
        raise SetupError(
            f"model.max_context is {asked_context}, but {checkpoint.name} has only "
            f"{model.max_positions} positions. Lower it or remove it."
        )
    if asked_context and asked_tokens and asked_context > asked_tokens:
        raise SetupError(
            f"model.max_context ({asked_context}) does not fit in workers.kv_tokens "
            f"({asked_tokens}). Lower the first or raise the second."
        )

    weight_bytes = parameter_count(model) * DTYPE_BYTES[dtype]
    token_bytes = model.layers * model.kv_numbers * DTYPE_BYTES[dtype]
    fitting_tokens = (memory_each - weight_bytes) // token_bytes
    least_tokens = asked_tokens or asked_context or min(MIN_CONTEXT, model.max_positions)
    if fitting_tokens < least_tokens:
        cures = ["choose a smaller model"]
        if workers > 1:
            cures.append("run one worker (--prefill 0)")
        if dtype == "float32":
            cures.append("use --dtype bfloat16")
        if fitting_tokens > 0 and (asked_tokens or asked_context):
            key = "workers.kv_tokens" if asked_tokens else "model.max_context"
            cures.insert(0, f"lower {key} to {fitting_tokens}")
        raise SetupError(
            f"{checkpoint.name} does not fit in {'GPU ' if on_gpu else ''}memory: each worker "
            f"needs {_gb(weight_bytes)} for weights and {_gb(least_tokens * token_bytes)} for KV, "
            f"and has {_gb(memory_each)}. To go on, {', or '.join(cures)}."
        )

    context = asked_context or model.max_positions
    # On a CPU, other programs need memory too.
    default_tokens = (
        fitting_tokens if on_gpu else min(fitting_tokens // 2, max(CPU_KV_TOKENS, context))
    )
    kv_blocks = blocks_for(asked_tokens or max(default_tokens, least_tokens))
    return kv_blocks, min(context, kv_blocks * BLOCK_TOKENS)


def _gb(size_bytes: int) -> str:
    return f"{max(0, size_bytes) / GB:.1f} GB"
