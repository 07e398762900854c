"""Makes PyTorch models fast on CPUs in one line."""
