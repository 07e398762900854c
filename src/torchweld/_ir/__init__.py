"""The operators of the fused graph. Each is a plain torch function: its specification and its test oracle."""
