"""The quick answer, from a rate and a duration alone."""

import math

from hotstage.tools.load.figures import peak_resident, resident

BATCH_SIZES = (8, 16, 32, 64, 128)


def quick_answer(rate: float, duration_s: float) -> str:
    mean = resident(rate, duration_s)
    peak = peak_resident(mean)
    workers = ", ".join(f"{math.ceil(peak / size)} at {size}" for size in BATCH_SIZES)
    return (
        f"{rate:g} requests a second of {duration_s:g} s each keep {mean:g} resident on average "
        f"(Little's Law),\nand seldom more than {peak} if they arrive at random.\n"
        f"Decode workers to hold {peak}, by batch size: {workers}.\n"
        "`hotstage sweep` finds the batch size that a worker can hold within your targets."
    )
