"""Calls that record gradients: the joint graph, and its place in autograd."""
