"""Numba kernels. Each is defined by tensor code in the package above, and tested against it."""
