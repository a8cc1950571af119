"""What every package needs: errors, validation, progress, serialisation, and helpers for torch and Numba."""
