"""Each kind of MODEL becomes a model and inputs that run."""

import pytest
import torch
import transformers as hf

from torchweld.cli._errors import InputError
from torchweld.cli._measure import snapshot
from torchweld.cli._sources import load

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = {**SMALL, "vocab_size": 20, "max_position_embeddings": 24}
VISION = {**SMALL, "image_size": 16, "patch_size": 8}
SEQ2SEQ = {"d_model": 16, "vocab_size": 20, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2} | {
    f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
}
T5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 20}

MODELS = [
    (hf.BertForMaskedLM, hf.BertConfig(**TEXT), {"input_ids": (2, 24)}),
    (hf.GPT2LMHeadModel, hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=20), {"input_ids": (2, 128)}),
    (hf.T5ForConditionalGeneration, hf.T5Config(**T5), {"input_ids": (2, 128), "decoder_input_ids": (2, 128)}),
    (hf.T5EncoderModel, hf.T5Config(**T5), {"input_ids": (2, 128)}),
    (hf.BartForSequenceClassification, hf.BartConfig(**SEQ2SEQ), {"input_ids": (2, 128)}),
    (hf.ViTForImageClassification, hf.ViTConfig(**VISION), {"pixel_values": (2, 3, 16, 16)}),
    (
        hf.ResNetModel,
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]),
        {"pixel_values": (2, 3, 224, 224)},
    ),
    (
        hf.CLIPModel,
        hf.CLIPConfig(text_config=TEXT, vision_config=VISION),
        {"input_ids": (2, 24), "pixel_values": (2, 3, 16, 16)},
    ),
    (hf.Wav2Vec2ForCTC, hf.Wav2Vec2Config(**SMALL, conv_dim=[4] * 7), {"input_values": (2, 16_000)}),
    (
        hf.WhisperForConditionalGeneration,
        hf.WhisperConfig(**SEQ2SEQ, max_source_positions=10),
        {"input_features": (2, 80, 20), "decoder_input_ids": (2, 32)},
    ),
    (hf.SpeechT5HifiGan, hf.SpeechT5HifiGanConfig(upsample_initial_channel=16), {"spectrogram": (2, 100, 80)}),
]


@pytest.mark.parametrize(("architecture", "config", "shapes"), MODELS, ids=[row[0].__name__ for row in MODELS])
def test_folder_gets_its_architecture_and_inputs(tmp_path, architecture, config, shapes):
    architecture(config).save_pretrained(tmp_path)
    workload = load(str(tmp_path), batch=2, length=None)
    assert type(workload.model) is architecture
    assert {name: workload.kwargs[name].shape for name in shapes} == shapes
    assert len(snapshot(workload.run(workload.model))[0]) == 2


def test_length_beyond_the_positions_is_refused(tmp_path):
    hf.BertModel(hf.BertConfig(**TEXT)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="more than the model's 24 positions"):
        load(str(tmp_path), batch=None, length=25)


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize(
    "inputs",
    ["(a, b)", "[a, b]", "{'x1': a, 'x2': b}", "a, {'x2': b}", "(), {'x1': a, 'x2': b}"],
)
def test_forms_of_a_functions_inputs(model_file, inputs):
    source = model_file(f"a, b = torch.ones(1, 3), -torch.ones(1, 3)\nreturn nn.CosineSimilarity(), {inputs}")
    workload = load(source, None, None)
    batch = workload.as_batch()
    from_batch = workload.model(**batch) if isinstance(batch, dict) else workload.model(*batch)
    torch.testing.assert_close(workload.run(workload.model), torch.tensor([-1.0]))
    torch.testing.assert_close(from_batch, torch.tensor([-1.0]))


@pytest.mark.usefixtures("cli")
def test_file_imports_its_neighbours(model_file, tmp_path):
    (tmp_path / "neighbouring_sizes.py").write_text("WIDTH = 7")
    source = model_file("from neighbouring_sizes import WIDTH\nreturn nn.ReLU(), torch.ones(WIDTH)")
    assert load(source, None, None).describe_inputs() == {"args[0]": "float32[7]"}
