"""Has Triton run its kernels on the CPU. It decides that on import, so this comes first."""

import os

os.environ["TRITON_INTERPRET"] = "1"
