"""Saved models: the file, the model that it gives, and the cache of packed weights."""
