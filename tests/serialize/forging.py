"""Takes a saved model apart, and writes one from any parts."""

import json

import safetensors.torch

from torchweld._serialize.format import container


def parts_of(path):
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    del tensors["__sha256__"]
    return json.loads(tensors.pop("__model__").numpy().tobytes()), tensors


def forge(path, document, tensors):
    """A file with a valid checksum, whatever it says."""
    container.write(path, json.dumps(document).encode(), tensors)
