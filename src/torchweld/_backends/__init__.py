"""The engines. Each takes a node of a fused graph and adds its steps to a plan, or says why it cannot."""
