"""Triton kernels. Each sums in one fixed order, so a row gets the same bits in any batch."""
