"""The demo's two jobs, on tiny models in place of the downloads."""

import re

import pytest
import torch
import transformers

from examples import demo


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def printed_error(out):
    return float(re.search(r"error against eager: (\S+)", out)[1])


def test_classify_prints_eagers_best_label_first(capsys):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5)
    model = transformers.ResNetForImageClassification(config).eval()
    inputs = {"pixel_values": torch.randn(1, 3, 32, 32)}
    demo.classify(model, inputs)
    out = capsys.readouterr().out
    assert re.search(r"LABEL_\d", out)[0] == config.id2label[model(**inputs).logits.argmax().item()]
    assert printed_error(out) <= 1e-4


def test_search_ranks_the_question_itself_first(capsys):
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    tokens = torch.tensor([[1, 2, 3, 0], [7, 8, 9, 10], [1, 2, 3, 0]])
    inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    demo.search(transformers.BertModel(config).eval(), inputs, ["unrelated", "identical"])
    out = capsys.readouterr().out
    assert out.index("identical") < out.index("unrelated")
    assert printed_error(out) <= 1e-4
