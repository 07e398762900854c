"""Converts torch models for the peers that cannot run them. Each module has `convert(source, folder)`."""

CONVERTERS = ("onnxruntime", "openvino")
