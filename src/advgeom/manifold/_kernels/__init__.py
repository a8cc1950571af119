"""Numba kernels for neighbours and hulls. They are tested against brute force and against SciPy."""
