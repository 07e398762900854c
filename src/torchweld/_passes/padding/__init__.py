"""Skips the positions that cannot reach a result: padding that attention hides and pooling drops, for the most part."""
