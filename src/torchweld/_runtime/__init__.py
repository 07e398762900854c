"""Memory, programs and threads. Knows nothing of graphs."""
