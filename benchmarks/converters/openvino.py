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
            advanced_parameters=_advanced_parameters(source),
        )
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def _advanced_parameters(source: Source) -> nncf.AdvancedQuantizationParameters | None:
    reads_tokens = not source.example[0].is_floating_point()
    if reads_tokens or not source.is_transformer:
        return None
    # SmoothQuant's default strength suits text models but triples ViT's error. A negative value turns it off.
    return nncf.AdvancedQuantizationParameters(smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1))
