"""The engine of generated kernels."""
