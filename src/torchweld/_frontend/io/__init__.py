"""Arguments and results: between the structures of a model and the flat tensors of a graph."""
