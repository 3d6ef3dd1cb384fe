"""Triton kernels. Each sums in one fixed order, so a row gets the same bits in any batch."""

from triton import knobs

from hotstage.engine.backends.cuda.kernels.cache import CheckedCacheManager

knobs.cache.manager_class = knobs.cache.manager_class or CheckedCacheManager
