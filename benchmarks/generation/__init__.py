"""Chat through `generate`, beside llama.cpp."""
