"""The kernel language, and its way through LLVM to machine code. Knows nothing of graphs."""
