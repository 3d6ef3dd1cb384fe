"""A pytest plug-in that builds the kernels as for AVX-512 with bf16 dots, on any processor.

The wide panels and bf16 operands are the real code. Only the instruction itself is emulated.
"""

from hotstage.engine.cpu import target

target.INSTRUCTION_SET = "emulated"
target.STRIPS, target.PANEL = 4, 64
target.HAS_BF16_DOT, target.HAS_AMX = True, False


def pytest_configure():
    from hotstage.engine.cpu import codegen, tile

    def emulated_dot(builder, sums, left, right):
        for half in (codegen.high_bf16, codegen.low_bf16):
            sums = codegen.multiply_add(builder, half(builder, left), half(builder, right), sums)
        return sums

    tile.dot_instruction = emulated_dot
