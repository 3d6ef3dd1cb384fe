"""A pytest plug-in that builds the kernels as for AVX-512 with bf16 dots and AMX, on any processor.

The wide panels and bf16 operands are the real code. Only the instructions themselves are emulated.
"""

import subprocess
import tempfile
from pathlib import Path

from llvmlite import binding, ir

from hotstage.engine.backends.cpu import target

target.INSTRUCTION_SET = "emulated"
target.STRIPS, target.PANEL = 4, 64
target.HAS_BF16_DOT = target.HAS_AMX = True


def pytest_configure():
    from hotstage.engine.backends.cpu import amx, codegen, tile

    def emulated_dot(builder, sums, left, right):
        for half in (codegen.high_bf16, codegen.low_bf16):
            sums = codegen.multiply_add(builder, half(builder, left), half(builder, right), sums)
        return sums

    def call_emulator(builder, instruction, *operands):
        codegen.call(builder, instruction, ir.VoidType(), *operands)

    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("amx.c"), f"{folder}/amx.so"
        subprocess.check_call(["cc", "-O3", "-shared", "-fPIC", source, "-o", library])
        binding.load_library_permanently(library)
    tile.dot_instruction, amx._issue = emulated_dot, call_emulator
