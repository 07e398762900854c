"""Weight norm: its definition, its operators, and their CPU and CUDA kernels."""
