"""The names that readers see for models, runners and CPUs."""

_NAMES = {
    "resnet50": "ResNet-50",
    "vit": "ViT",
    "bert": "BERT",
    "minilm": "MiniLM",
    "mobilenetv2": "MobileNetV2",
    "hifigan": "HiFi-GAN",
    "distilbert": "DistilBERT",
    "roberta": "RoBERTa",
    "t5-encoder": "T5's encoder",
    "unet": "U-Net",
    "minilm-128": "MiniLM, 128 tokens",
    "convnext": "ConvNeXt",
    "regnet": "RegNet",
    "efficientnet": "EfficientNet",
    "swin": "Swin",
    "whisper-encoder": "Whisper's encoder",
    "inductor": "Inductor",
    "autotuned": "Inductor (autotuned)",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "znver3": "Zen 3",
    "znver4": "Zen 4",
    "znver5": "Zen 5",
    "icelake-server": "Ice Lake",
}


def shown(key: str) -> str:
    return _NAMES.get(key, key)
