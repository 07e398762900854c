"""`generate` for a saved model: the traces that are saved for it, and a loop that needs no transformers."""
