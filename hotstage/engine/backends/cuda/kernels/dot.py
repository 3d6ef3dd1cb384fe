"""The one matrix instruction that every kernel uses."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def add_dot(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # The interpreter would multiply bf16's bits as if they were integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="ieee")  # Or float32 would mean TF32.
