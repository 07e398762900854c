"""What a file may hold. docs/saved-models.md states these, so they can rise but never fall."""

from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    remedy: str
    is_bytes: bool = False


_IN_PARTS = "save the model's parts as files of their own, or get the file again if it is damaged"
_PLAINER = "simplify that part of forward, or get the file again if it is damaged"

HEADER_BYTES = Limit(16 << 20, _IN_PARTS, is_bytes=True)
DOCUMENT_BYTES = Limit(64 << 20, _IN_PARTS, is_bytes=True)
TRACES = Limit(256, "optimize the model afresh, and make only the kinds of call that the file is to take")
NODES = Limit(500_000, _IN_PARTS)  # in all traces together
AXES = Limit(32, "join some axes with reshape, or get the file again if it is damaged")
# Of a weight, or of a value at the sizes of the saved example.
TENSOR_BYTES = Limit(64 << 30, "call the model on a smaller example before saving it, or split the weight", True)
SIZE_TERMS = Limit(2048, _PLAINER)  # in one expression, with its powers written out
NESTING = Limit(48, _PLAINER)  # of an expression, of arguments and of results
