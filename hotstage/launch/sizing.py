"""Shares a machine's cores, GPUs and memory among the workers."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from hotstage.config.policy.startup import Startup
from hotstage.config.settings import Pool
from hotstage.engine.interface import DtypeName, EngineSettings
from hotstage.errors import SetupError
from hotstage.kv_cache.spec import KVFootprint
from hotstage.kv_transfer.transports import nixl
from hotstage.launch.footprint import GB, Footprint, in_gb
from hotstage.launch.gpus import is_busy, label
from hotstage.launch.machine import Machine
from hotstage.launch.nvml import Gpu
from hotstage.launch.options import Options
from hotstage.launch.roles import with_counts
from hotstage.models.checkpoint import Checkpoint

CLUSTER_BYTES = GB  # Ray and the router.
RANK_BYTES = GB // 2  # On a CPU: libraries and activations.
# More KV than this would hold more sequences than a CPU can step in reasonable time.
CPU_KV_TOKENS = 65_536
MIN_CONTEXT = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class Room:
    """What each rank of a worker has for its weights and its KV."""

    size_bytes: int
    ranks: int
    gpu: Gpu | None  # None on a CPU.
    cure_for_sharing: str | None  # How to have fewer workers, if others share this memory.


def size_pools(
    checkpoint: Checkpoint,
    startup: Startup,
    options: Options,
    machine: Machine,
    draft: Checkpoint | None = None,
) -> dict[str, Pool]:
    """On GPUs it sizes for the least free one. A worker that starts on another takes more."""
    gpus = machine.gpus
    if gpus:
        options = with_counts(options, startup.workers.tensor_parallel, len(gpus))
    ranges = options.worker_counts()
    degrees = checked_degrees(checkpoint, startup, ranges)
    ranks = {role: most * degrees[role] for role, (_, most) in ranges.items()}
    dtype: DtypeName = "bfloat16" if options.dtype == "auto" else options.dtype
    draft_model = draft.architecture if draft else None
    footprint = Footprint(checkpoint.architecture, dtype, startup.model.quantization, draft_model)
    _check_startup(checkpoint, startup, footprint.kv)

    threads = _share_cores(machine.cores, ranks)
    gpus_each = _gpus_each(sum(ranks.values()), len(gpus))
    pools = {}
    for role, (least, most) in ranges.items():
        if gpus:
            room = _room_on_gpu(footprint, machine, degrees[role], gpus_each, options)
        else:
            room = _room_on_cpu(machine, degrees[role], sum(ranks.values()))
        kv_blocks, max_context = _size_kv(checkpoint.name, footprint, startup, room)
        engine = EngineSettings(
            backend=startup.workers.backend or ("cuda" if gpus else "cpu"),
            device="cuda" if gpus else "cpu",
            dtype=dtype,
            threads=threads[role],
            kv_blocks=kv_blocks,
            max_context=max_context,
            tp_size=degrees[role],
            matmul=startup.workers.products,
            quantization=startup.model.quantization,
            draft=draft,
        )
        pools[role] = Pool(workers=least, max_workers=most, gpus_each=gpus_each, engine=engine)
    return pools


def checked_degrees(
    checkpoint: Checkpoint, startup: Startup, roles: Iterable[str]
) -> dict[str, int]:
    model = checkpoint.architecture
    degrees = {role: asdict(startup.workers.tensor_parallel)[role] for role in roles}
    for role, degree in degrees.items():
        if not model.divides_by(degree):
            kv_heads, columns = model.head_shape.kv_heads, model.layers[0].ffn.intermediate
            possible = [str(n) for n in range(1, kv_heads + 1) if model.divides_by(n)]
            raise SetupError(
                f"workers.tensor_parallel is {degree} for {role}, but the {kv_heads} KV "
                f"heads and {columns} MLP columns of {checkpoint.name} do not both "
                f"divide by that. Give {' or '.join(possible)}."
            )
    return degrees


def _check_startup(checkpoint: Checkpoint, startup: Startup, kv: KVFootprint) -> None:
    if startup.workers.kv_transport == "nixl" and not nixl.is_installed():
        raise SetupError(f"workers.kv_transport is nixl, but {nixl.NOT_INSTALLED}.")
    if startup.workers.products == "cublas" and startup.model.quantization == "int8":
        raise SetupError("cuBLAS cannot multiply by int8 weights. Remove workers.products.")
    context, kv_tokens = startup.model.max_context, startup.workers.kv_tokens
    positions = checkpoint.architecture.max_positions
    if context and context > positions:
        raise SetupError(
            f"model.max_context is {context}, but {checkpoint.name} has only "
            f"{positions} positions. Lower it or remove it."
        )
    if context and kv_tokens and kv.peak_blocks(context) > kv.pool_blocks(kv_tokens):
        raise SetupError(
            f"model.max_context ({context}) does not fit in workers.kv_tokens "
            f"({kv_tokens}). Lower the first or raise the second."
        )


def _share_cores(cores: int, counts: dict[str, int]) -> dict[str, int]:
    """Threads for a rank of each role. Spare cores go to prefill first, which can use them."""
    each, spare = divmod(cores, sum(counts.values()))
    threads = {}
    for role, count in counts.items():
        extra = spare // count if each else 0
        threads[role] = max(1, each + extra)
        spare -= extra * count
    return threads


def _gpus_each(ranks: int, gpus: int) -> float:
    """A rank's share of a GPU. It is rounded down, so that the shares fit a card."""
    return (100 // math.ceil(ranks / gpus)) / 100 if gpus else 0.0


def _room_on_gpu(
    footprint: Footprint, machine: Machine, ranks: int, share: float, options: Options
) -> Room:
    least_free = min(machine.gpus, key=lambda gpu: gpu.free_bytes)
    flags = "--placement split" if options.placement == "split" else "--prefill and --decode"
    cure = f"give each worker a GPU of its own (leave out {flags})"
    return Room(
        size_bytes=footprint.room_on_gpu(int(least_free.free_bytes * share), ranks),
        ranks=ranks,
        gpu=least_free,
        cure_for_sharing=cure if share < 1 else None,
    )


def _room_on_cpu(machine: Machine, ranks: int, all_ranks: int) -> Room:
    return Room(
        size_bytes=(machine.memory_bytes - CLUSTER_BYTES) // all_ranks - RANK_BYTES,
        ranks=ranks,
        gpu=None,
        cure_for_sharing="run one worker (--prefill 0)" if all_ranks > ranks else None,
    )


def _size_kv(name: str, footprint: Footprint, startup: Startup, room: Room) -> tuple[int, int]:
    """A worker's KV blocks, and the longest context that they allow."""
    asked_context, asked_tokens = startup.model.max_context, startup.workers.kv_tokens
    context, kv = asked_context or footprint.model.max_positions, footprint.kv
    fitting_tokens = footprint.kv_tokens(room.size_bytes, room.ranks)
    least_tokens = asked_tokens or kv.peak_tokens(asked_context or min(MIN_CONTEXT, context))
    is_on_gpu = room.gpu is not None
    if fitting_tokens < least_tokens:
        cures = _cures(footprint, room, least_tokens)
        if fitting_tokens > 0 and asked_tokens:
            cures.insert(0, f"lower workers.kv_tokens to {fitting_tokens}")
        elif fitting_tokens > 0 and asked_context:
            longest = kv.longest_request(fitting_tokens, context)
            cures.insert(0, f"lower model.max_context to {longest}")
        reserve = "CUDA and a step's activations" if is_on_gpu else "Ray, libraries and activations"
        raise SetupError(
            f"{name} does not fit in {'GPU ' if is_on_gpu else ''}memory: each "
            f"{'worker' if room.ranks == 1 else 'rank'} "
            f"needs {in_gb(footprint.weight_bytes(room.ranks))} for weights and "
            f"{in_gb(least_tokens * footprint.token_bytes(room.ranks))} for KV, "
            f"and has {in_gb(room.size_bytes)} once memory is set aside for {reserve}. "
            f"To go on, {', or '.join(cures)}."
        )

    # On a CPU, other programs need memory too.
    cpu_tokens = min(fitting_tokens // 2, max(CPU_KV_TOKENS, kv.peak_tokens(context)))
    default_tokens = fitting_tokens if is_on_gpu else cpu_tokens
    kv_blocks = kv.pool_blocks(asked_tokens or max(default_tokens, least_tokens))
    return kv_blocks, kv.longest_request(kv.pool_tokens(kv_blocks), context)


def _cures(footprint: Footprint, room: Room, least_tokens: int) -> list[str]:
    cures = [room.cure_for_sharing] if room.cure_for_sharing else []
    if room.gpu and is_busy(room.gpu):
        in_use = f"{in_gb(room.gpu.used_bytes)} of {label(room.gpu)}"
        cures.append(f"stop the programs that use {in_use}")
    as_int8 = replace(footprint, quantization="int8")
    if as_int8.kv_tokens(room.size_bytes, room.ranks) >= least_tokens:
        cures.append("set model.quantization to int8")
    ranks = room.gpu and footprint.fewest_ranks(room.gpu.free_bytes, least_tokens)
    if ranks and ranks > room.ranks:
        cures.append(f"set workers.tensor_parallel to {ranks} (that many such GPUs a worker)")
    if footprint.dtype == "float32":
        cures.append("use --dtype bfloat16")
    return [*cures, "choose a smaller model"]
