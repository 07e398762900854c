"""To OpenVINO's IR, with static shapes, and to int8 through NNCF."""

from pathlib import Path

import nncf
import openvino
import torch

from benchmarks.converters.source import Source


def convert(source: Source, folder: Path) -> None:
    with torch.no_grad():
        shapes = [list(tensor.shape) for tensor in source.example]
        model = openvino.convert_model(source.module, example_input=source.example, input=shapes)
    if source.calibration is not None:
        model = nncf.quantize(
            model,
            nncf.Dataset(source.calibration),
            subset_size=len(source.calibration),
            model_type=nncf.ModelType.TRANSFORMER if source.is_transformer else None,
        )
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
