"""How many workers of each role a machine's GPUs get, where the flags leave that open."""

import math
from dataclasses import asdict, replace

from hotstage.config.policy.startup import TensorParallel
from hotstage.launch.options import Options

# The fraction of the GPUs that prefills. It suits any traffic, since adaptive placement lets either
# pool do the other's work; `hotstage plan` finds the best split for a given trace.
PREFILL_SHARE = 1 / 3


def with_counts(options: Options, tp_sizes: TensorParallel, gpus: int) -> Options:
    """Fills in --prefill and --decode. A role that was left out takes the GPUs that are left."""
    # A pool that autoscales starts with one worker, and its GPUs are those of its largest size.
    prefill = 1 if options.prefill is None and options.max_prefill else options.prefill
    decode = 1 if options.decode is None and options.max_decode else options.decode
    at_least = 1 if options.placement == "split" else 0  # Even if the two must share a GPU.

    if prefill is None and decode is None:
        prefill = max(_best_prefill_count(tp_sizes, gpus), at_least)
    if decode is None:
        assert prefill is not None
        left = gpus - (options.max_prefill or prefill) * tp_sizes.prefill
        decode = max(left // tp_sizes.decode, at_least if prefill else 1)
    if prefill is None:
        left = gpus - (options.max_decode or decode) * tp_sizes.decode
        prefill = max(left // tp_sizes.prefill, at_least if decode else 1)
    return replace(options, prefill=prefill, decode=decode)


def fewest_gpus(options: Options, tp_sizes: TensorParallel) -> int:
    """The fewest GPUs that will do: one, unless tensor parallelism needs one for each rank."""
    smallest = with_counts(options, tp_sizes, gpus=0)
    is_parallel = any(asdict(tp_sizes)[role] > 1 for role in smallest.worker_counts())
    return _ranks(smallest, tp_sizes) if is_parallel else 1


def gpus_used(options: Options, tp_sizes: TensorParallel, gpus: int) -> int:
    """How many of the GPUs get a worker. Ray fills one with equal fractions before the next."""
    ranks = _ranks(options, tp_sizes)
    return math.ceil(ranks / math.ceil(ranks / gpus))


def _ranks(options: Options, tp_sizes: TensorParallel) -> int:
    return sum(most * asdict(tp_sizes)[role] for role, (_, most) in options.worker_counts().items())


def _best_prefill_count(tp_sizes: TensorParallel, gpus: int) -> int:
    """The count that leaves the fewest GPUs idle, and of those the nearest to PREFILL_SHARE."""

    def cost(count: int) -> tuple[int, float]:
        taken = count * tp_sizes.prefill
        return (gpus - taken) % tp_sizes.decode, abs(taken - PREFILL_SHARE * gpus)

    most = (gpus - tp_sizes.decode) // tp_sizes.prefill
    return min(range(1, most + 1), key=cost, default=0)
