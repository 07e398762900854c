"""From a fused graph and one set of input shapes to a program. Each engine takes a node or says why not."""
