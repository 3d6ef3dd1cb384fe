"""The tuned CPU back end: vector kernels that Numba compiles for this machine."""
