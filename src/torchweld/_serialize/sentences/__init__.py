"""`encode` and `predict` of a saved sentence-transformers model, which need only the tokenizers library."""
