"""Real clients, new shapes, threads and a busy neighbour, beside eager: `python -m benchmarks.serving`."""
