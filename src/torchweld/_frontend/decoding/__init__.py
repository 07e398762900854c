"""Calls that append to a key-value cache, which they do in place."""
