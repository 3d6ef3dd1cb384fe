import os
import platform
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from hotstage.engine.cpu.simd import exp, load, store
from hotstage.engine.cpu.target import LANES

HERE = Path(__file__).parent

PRINT_THE_DOT_LOOP = """
import numba, re
from hotstage.engine.cpu.simd import store
from hotstage.engine.cpu.tile import add_two_terms, for_any_height
from hotstage.engine.cpu.target import PANEL, inline

@inline
def multiply(sums, left, panel, result):
    for k in range(0, len(left), 2):
        sums = add_two_terms(sums, left, k, len(result), panel, k * PANEL)
    for row in range(len(sums)):
        store(result, row * PANEL, sums[row])

tile = for_any_height(multiply, PANEL)
compiled = numba.njit("(u2[::1], u2[::1], f4[::1])")(lambda a, b, c: tile(6, a, b, c))
blocks = re.split(r"\\n\\.LBB", compiled.inspect_asm(compiled.signatures[0]))
print(max(blocks, key=lambda block: block.count("vdpbf16ps")).partition("\\tj")[0])
"""


@numba.njit
def apply_exp(source, target):
    for index in range(0, len(source), LANES):
        store(target, index, exp(load(source, index)))


@numba.njit
def copy(source, target):
    for index in range(0, len(source), LANES):
        store(target, index, load(source, index))


def test_exp_is_accurate_and_masks_to_exactly_zero():
    x = np.linspace(-87, 87, LANES * 10_000, dtype=np.float32)
    x[:2] = -np.inf, -88
    result = np.empty_like(x)
    apply_exp(x, result)
    assert result[:2].tolist() == [0, 0]
    np.testing.assert_allclose(result[2:], np.exp(x[2:].astype(np.float64)), rtol=2e-7)


def test_bfloat16_rounds_as_torch_does_even_on_ties():
    bits = np.random.default_rng(0).integers(0, 0x7F00_0000, LANES * 1000, dtype=np.uint32)
    bits[::2] = bits[::2] & 0xFFFF_0000 | 0x8000
    values, rounded = bits.view(np.float32), np.empty(len(bits), np.uint16)
    copy(values, rounded)
    assert (rounded == torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()).all()


def test_the_avx512_layout_is_right_and_exact_with_its_instruction_emulated(tmp_path):
    tests = [
        f"{HERE}/test_against_transformers.py::"
        "test_bfloat16_is_as_close_to_float32_as_transformers_own",
        f"{HERE}/test_exactness.py::test_preemption_changes_no_bit",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.as_avx512", *tests],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},  # Keeps its kernels apart.
        capture_output=True,
        text=True,
    )
    assert "4 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM is set up for this processor only")
def test_the_dot_loop_compiles_for_avx512_with_all_its_sums_in_registers():
    features = "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512bf16"
    loop = subprocess.check_output(
        [sys.executable, "-c", PRINT_THE_DOT_LOOP],
        env=os.environ | {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features},
        text=True,
    )
    assert loop.count("vdpbf16ps") in (24, 48, 96)
    assert not [line for line in loop.splitlines() if "zmm" in line and "%rsp" in line]
