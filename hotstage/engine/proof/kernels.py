"""Compares each Triton kernel with its twin, on this GPU and at this model's shapes.

The numbers are random and seeded. So the outcome does not depend on a model's weights, and the
proof can run before they are loaded, in the memory that they will take.
"""

from collections.abc import Iterator

import torch
import triton

from hotstage.engine.backends.cuda.matmul import STANDARD
from hotstage.engine.interface import EngineSettings
from hotstage.engine.proof.references import References
from hotstage.errors import SetupError
from hotstage.models import spec as model
from hotstage.models.architecture import Architecture

KERNEL_ROWS = 70  # More than one tile of a product.
KERNEL_CONTEXT = 600  # More than one segment of attention.
SAMPLER_ROWS = 24
# Rounding to bfloat16 costs a row about 0.002, and a float32 sum of 50,000 terms about 0.000005.
# A misplaced number costs far more, and TF32 in the place of float32 about 0.0004.
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 1.5e-2}


def prove_kernels(whole: Architecture, settings: EngineSettings) -> None:
    torch.manual_seed(0)
    for kernel, error, limit in _errors(whole, settings):
        if error > limit:
            raise SetupError(
                f"The {kernel} kernel gives wrong results on this {torch.cuda.get_device_name()} "
                f"with Triton {triton.__version__}: its error is {error:.2g}, and the limit is "
                f"{limit:g}. Install the Triton that your torch asks for, or try another card. "
                "Meanwhile, workers.backend: reference serves without these kernels."
            )


def _errors(whole: Architecture, settings: EngineSettings) -> Iterator[tuple[str, float, float]]:
    """Each kernel's name, error and limit. Tuning compares the other tiles with STANDARD."""
    shape, device = whole.share(settings.ranks), torch.device(settings.device)
    dtype, rows = getattr(torch, settings.dtype), KERNEL_ROWS
    twins, limit = References(shape, dtype, device, settings.quantization == "int8"), LIMITS[dtype]
    spans = [(0, rows), (KERNEL_CONTEXT, 1), (KERNEL_CONTEXT - rows // 2, rows)]

    yield "embedding", twins.embed(rows), limit
    yield "norm", twins.norm(rows), limit
    yield "gate", twins.gate(rows), limit
    yield "rotary", twins.store_kv(spans), limit
    yield "attention", twins.attend(spans, min(shape.window, settings.max_context)), limit
    if settings.products == "exact":
        for product in model.distinct_products(shape):
            out_dtype = torch.float32 if product.is_head else dtype
            error = twins.product(rows, product.shape, out_dtype, STANDARD, adds=product.adds)
            yield "matrix product", error, limit

    # A GPU's exp and log differ from numpy's in the last bits, which can decide a near tie between
    # two tokens. That is so rare that a mismatch in a second draw is a fault.
    sampler, limit = References(whole, dtype, device), LIMITS[torch.float32]
    error = sampler.sample(SAMPLER_ROWS)
    yield "sampler", sampler.sample(SAMPLER_ROWS) if error > limit else error, limit
