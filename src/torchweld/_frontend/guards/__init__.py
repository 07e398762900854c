"""Checks, before each call, that all which a capture has baked in is still as it was."""
