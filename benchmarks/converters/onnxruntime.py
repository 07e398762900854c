"""To ONNX, with static shapes, and to int8 in the mode that ONNX Runtime recommends for the kind of model."""

import tempfile
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization
from onnxscript.rewriter import ort_fusions

from benchmarks import host
from benchmarks.converters.source import Source


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, model: onnx.ModelProto, source: Source) -> None:
        names = [declared.name for declared in model.graph.input]
        self._feeds = (dict(zip(names, batch, strict=True)) for batch in source.calibration)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def convert(source: Source, folder: Path) -> None:
    with torch.no_grad():
        program = torch.onnx.export(source.module, source.example, dynamo=True)
    if source.is_transformer:
        # The runtime's own passes do not find the attention in this exporter's graphs.
        ort_fusions.optimize_for_ort(program.model)
    model = program.model_proto
    precision = "fp32"
    if source.calibration is not None:
        model, precision = _quantize(model, source)
    onnx.helper.set_model_props(model, {"precision": precision})
    # Weights in a file of their own are mapped instead of parsed, which lowers the peak of memory.
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")


def _quantize(model: onnx.ModelProto, source: Source) -> tuple[onnx.ModelProto, str]:
    options = {"per_channel": True, "reduce_range": host.int8_saturates(), "weight_type": quantization.QuantType.QInt8}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "int8.onnx")
        # The quantizer infers shapes again after it transposes weights, and trips on the stale ones.
        del model.graph.value_info[:]
        if source.is_transformer:
            # Shape inference cannot see through the fused operators.
            options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            # Only the products: a patch embedding would become ConvInteger, which is not tuned for speed.
            quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Attention"], **options)
            return onnx.load(path), "int8, dynamic"
        batches = _Batches(model, source)
        quantization.quantize_static(model, path, batches, activation_type=quantization.QuantType.QUInt8, **options)
        return onnx.load(path), "int8, static"
