import pytest
import torch
import transformers as hf

import torchweld
from examples.chat import Chat
from tests.frontend.parity import assert_only_kernels_ran
from tests.serving import tiny


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_three_turns_print_eagers_answers(capsys):
    torch.manual_seed(0)
    tokenizer, printed = tiny.tokenizer(), []
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} . {% endfor %}"
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, initializer_range=0.3)
    config.bos_token_id = config.eos_token_id = None
    model = hf.GPT2LMHeadModel(config).eval()
    fast = torchweld.optimize(model)
    for each in (fast, model):
        chat = Chat(each, tokenizer)
        assert [chat.reply(text, 6) for text in tiny.SENTENCES[1:4]] == [6, 6, 6]
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and printed[0].count("\n") == 3
    assert_only_kernels_ran(fast)
