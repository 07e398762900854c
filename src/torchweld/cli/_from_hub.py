"""Loads a Hugging Face model by name or from a folder. Code that comes with a model is never run."""

from typing import Any

import torch
import transformers

from torchweld.cli._errors import InputError, blame_input
from torchweld.cli._example_inputs import example_inputs, tokenizer_calls
from torchweld.cli._workload import Workload


def load_from_hub(name: str, batch: int, length: int | None) -> Workload:
    transformers.logging.set_verbosity_error()
    # Its bars would fight with the spinner for the line.
    transformers.logging.disable_progress_bar()
    with blame_input(f"cannot load {name}"):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(f"{name} needs its own code, which torchweld does not run: load it in a file.py:function")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = _architecture(config).from_pretrained(name, config=config, dtype=torch.float32, trust_remote_code=False)
    # So that a saved model takes a tokenizer's output as it is, with no use_cache=False beside it.
    for each in (model.config, model.config.get_text_config()):
        if hasattr(each, "use_cache"):
            each.use_cache = False
    inputs = example_inputs(model, batch, length)
    return Workload(model.eval(), (), inputs, tokenizer_calls(model, inputs), is_made_up=True)


def _architecture(config: transformers.PreTrainedConfig) -> Any:
    """The class that the config names, so that the model has its head."""
    for name in config.architectures or []:
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    return transformers.AutoModel
