"""Shares a machine's cores, GPUs and memory among the workers."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from hotstage.core.blocks import BLOCK_TOKENS, blocks_for
from hotstage.core.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS
from hotstage.engine.architecture import Architecture
from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import DTYPE_BYTES, DtypeName, EngineSettings
from hotstage.engine.model import parameter_count
from hotstage.errors import SetupError
from hotstage.kv_transfer import nixl
from hotstage.launch.machine import Gpu, Machine
from hotstage.launch.options import Options
from hotstage.policy.types import Policy
from hotstage.settings import Pool

GB = 10**9
CLUSTER_BYTES = GB  # Ray and the router.
RANK_BYTES = GB // 2  # On a CPU: libraries and activations.
CUDA_BYTES = 3 * GB // 2  # On a GPU: CUDA's context, graphs, and the buffers of copies.
GPU_SHARE = 0.95  # Of a GPU's free memory; the rest is for fragmentation.
OLDEST_GPU_GENERATION = 8  # Ampere: the first with bf16 matrix instructions.
# More KV than this would hold more sequences than a CPU can step in reasonable time.
CPU_KV_TOKENS = 65_536
MIN_CONTEXT = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class Room:
    """What each rank has for its weights and its KV."""

    size_bytes: int
    dtype: DtypeName
    on_gpu: bool
    workers: int


def size_pools(
    checkpoint: Checkpoint,
    policy: Policy,
    options: Options,
    machine: Machine,
    draft: Checkpoint | None = None,
) -> dict[str, Pool]:
    ranges = options.worker_counts()
    counts = {role: most for role, (_, most) in ranges.items()}
    degrees = checked_degrees(checkpoint, policy, counts)
    ranks = {role: count * degrees[role] for role, count in counts.items()}
    gpus = _gpus(options, policy, machine)
    dtype: DtypeName = "bfloat16" if options.dtype == "auto" else options.dtype
    if policy.workers.kv_transport == "nixl" and not nixl.is_installed():
        raise SetupError(f"workers.kv_transport is nixl, but {nixl.NOT_INSTALLED}.")
    if policy.workers.products == "cublas" and policy.model.quantization == "int8":
        raise SetupError("cuBLAS cannot multiply by int8 weights. Remove workers.products.")

    if gpus:
        per_gpu = _ranks_per_gpu(sum(ranks.values()), max(degrees.values()), len(gpus))
        gpus_each = (100 // per_gpu) / 100  # Rounded down, so that the shares fit a card.
        memory_bytes = min(gpu.memory_bytes for gpu in gpus) / per_gpu
        size_bytes = room_on_gpu(memory_bytes, checkpoint.architecture, dtype)
    else:
        gpus_each = 0.0
        size_bytes = (machine.memory_bytes - CLUSTER_BYTES) // sum(ranks.values()) - RANK_BYTES
    room = Room(size_bytes=size_bytes, dtype=dtype, on_gpu=bool(gpus), workers=sum(counts.values()))

    threads = _share_cores(machine.cores, ranks)
    pools = {}
    for role, (least, most) in ranges.items():
        kv_blocks, max_context = _size_kv(checkpoint, draft, policy, degrees[role], room)
        engine = EngineSettings(
            backend=policy.workers.backend or ("cuda" if gpus else "cpu"),
            device="cuda" if gpus else "cpu",
            dtype=dtype,
            threads=threads[role],
            kv_blocks=kv_blocks,
            max_context=max_context,
            ranks=degrees[role],
            products=policy.workers.products,
            quantization=policy.model.quantization,
            draft=draft,
        )
        pools[role] = Pool(workers=least, max_workers=most, gpus_each=gpus_each, engine=engine)
    return pools


def checked_degrees(checkpoint: Checkpoint, policy: Policy, roles: Iterable[str]) -> dict[str, int]:
    model = checkpoint.architecture
    degrees = {role: asdict(policy.workers.tensor_parallel)[role] for role in roles}
    for role, degree in degrees.items():
        if not model.divides_by(degree):
            possible = [str(n) for n in range(1, model.kv_heads + 1) if model.divides_by(n)]
            raise SetupError(
                f"workers.tensor_parallel is {degree} for {role}, but the {model.kv_heads} KV "
                f"heads and {model.intermediate} MLP columns of {checkpoint.name} do not both "
                f"divide by that. Give {' or '.join(possible)}."
            )
    return degrees


def _gpus(options: Options, policy: Policy, machine: Machine) -> tuple[Gpu, ...]:
    """Those that the workers are to use."""
    backend = policy.workers.backend
    if {options.device, backend} == {"cpu", "cuda"}:
        raise SetupError(
            f"The {backend} back end cannot use --device {options.device}. Remove workers.backend."
        )
    if "cpu" in (options.device, backend):
        return ()
    are_suitable = all(gpu.generation >= OLDEST_GPU_GENERATION for gpu in machine.gpus)
    gpus = machine.gpus if are_suitable or backend == "reference" else ()
    if gpus or "cuda" not in (options.device, backend):
        return gpus
    if machine.gpus:
        raise SetupError(
            f"The cuda back end needs compute capability {OLDEST_GPU_GENERATION}.0 or more. "
            "Hide older GPUs with CUDA_VISIBLE_DEVICES, or set workers.backend to reference."
        )
    raise SetupError(
        "No CUDA GPU was found. Check nvidia-smi and that torch is a CUDA build, "
        "or use --device cpu."
    )


def _ranks_per_gpu(ranks: int, highest_degree: int, gpus: int) -> int:
    if highest_degree > 1 and ranks > gpus:  # NCCL refuses two ranks of a worker on one card.
        raise SetupError(
            f"With tensor parallelism every rank needs a GPU of its own: that is {ranks}, and "
            f"there are {gpus}. Lower workers.tensor_parallel, --prefill or --decode."
        )
    return math.ceil(ranks / gpus)


def room_on_gpu(memory_bytes: float, model: Architecture, dtype: DtypeName) -> int:
    """What a rank with this much of a GPU has for weights and KV."""
    return int(memory_bytes * GPU_SHARE) - CUDA_BYTES - _activation_bytes(model, dtype)


def _activation_bytes(model: Architecture, dtype: DtypeName) -> int:
    """At the widest point of the largest step, and for its logits and an adjusted copy of them."""
    row_numbers = 3 * model.intermediate + 4 * model.hidden
    logits_bytes = MAX_STEP_SAMPLES * model.vocabulary * DTYPE_BYTES["float32"]
    return MAX_STEP_TOKENS * row_numbers * DTYPE_BYTES[dtype] + 2 * logits_bytes


def _share_cores(cores: int, counts: dict[str, int]) -> dict[str, int]:
    """Threads for a rank of each role. Spare cores go to prefill first, which can use them."""
    each, spare = divmod(cores, sum(counts.values()))
    threads = {}
    for role, count in counts.items():
        extra = spare // count if each else 0
        threads[role] = max(1, each + extra)
        spare -= extra * count
    return threads


def _size_kv(
    checkpoint: Checkpoint, draft: Checkpoint | None, policy: Policy, degree: int, room: Room
) -> tuple[int, int]:
    """A worker's KV blocks, and the longest context that they allow."""
    model, dtype = checkpoint.architecture.share(degree), room.dtype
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

    models = [model, draft.architecture] if draft else [model]
    are_int8 = policy.model.quantization == "int8"
    weight_bytes = sum(map(parameter_count, models)) * (1 if are_int8 else DTYPE_BYTES[dtype])
    token_bytes = sum(one.layers * one.kv_numbers for one in models) * DTYPE_BYTES[dtype]
    fitting_tokens = (room.size_bytes - weight_bytes) // token_bytes
    least_tokens = asked_tokens or asked_context or min(MIN_CONTEXT, model.max_positions)
    if fitting_tokens < least_tokens:
        cures = ["choose a smaller model"]
        if room.on_gpu:
            cures.append("share it among GPUs (workers.tensor_parallel)")
        if room.workers > 1:
            cures.append("run one worker (--prefill 0)")
        if dtype == "float32":
            cures.append("use --dtype bfloat16")
        if fitting_tokens > 0 and (asked_tokens or asked_context):
            key = "workers.kv_tokens" if asked_tokens else "model.max_context"
            cures.insert(0, f"lower {key} to {fitting_tokens}")
        raise SetupError(
            f"{checkpoint.name} does not fit in {'GPU ' if room.on_gpu else ''}memory: each "
            f"{'worker' if degree == 1 else 'rank'} "
            f"needs {_gb(weight_bytes)} for weights and {_gb(least_tokens * token_bytes)} for KV, "
            f"and has {_gb(room.size_bytes)}. To go on, {', or '.join(cures)}."
        )

    context = asked_context or model.max_positions
    # On a CPU, other programs need memory too.
    default_tokens = (
        fitting_tokens if room.on_gpu else min(fitting_tokens // 2, max(CPU_KV_TOKENS, context))
    )
    kv_blocks = blocks_for(asked_tokens or max(default_tokens, least_tokens))
    return kv_blocks, min(context, kv_blocks * BLOCK_TOKENS)


def _gb(size_bytes: int) -> str:
    return f"{max(0, size_bytes) / GB:.1f} GB"
