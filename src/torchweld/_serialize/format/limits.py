"""What a file may hold. docs/saved-models.md states these, so they can rise but never fall."""

HEADER_BYTES = 16 << 20
DOCUMENT_BYTES = 64 << 20
TRACES = 256
NODES = 500_000  # in all traces together
AXES = 32
TENSOR_BYTES = 64 << 30  # of a weight, or of a value at the sizes of the saved example
SIZE_TERMS = 2048  # in one expression, with its powers written out
NESTING = 48  # of an expression, of arguments and of results
