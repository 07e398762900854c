"""From a fused graph and the sizes of its inputs to a program, and its run."""
