"""Keeps the contract of `optimize` around compiled graphs: when to trace, what to guard, and what stays in Python."""
