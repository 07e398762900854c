"""Real architectures at sizes that trace quickly."""

import string

import torch
import transformers as hf

_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *string.ascii_lowercase]
_WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
SENTENCES = ["a", "the quick brown fox.", "jumps", "over the lazy dog and far away from here.", "no. yes."]


def tokenizer():
    return hf.BertTokenizer(vocab={word: index for index, word in enumerate(_WORDS)}, model_max_length=512)


def bert(kind=hf.BertModel, layers=1):
    sizes = {"hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 48}
    return kind(hf.BertConfig(vocab_size=len(_WORDS), initializer_range=0.2, **sizes)).eval()


def tokens(batch, length):
    """Every other row is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::2, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(5, 50, (batch, length)), "attention_mask": mask}


def gpt2():
    sizes = {"vocab_size": 50, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, pad_token_id=0)).eval()


def whisper():
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
    }
    marks = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(
        vocab_size=60, d_model=32, num_mel_bins=8, max_source_positions=20, init_std=0.3, **sizes, **marks
    )
    config.begin_suppress_tokens = None
    return hf.WhisperForConditionalGeneration(config).eval()


def vit():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = hf.ViTConfig(image_size=16, patch_size=8, num_labels=5, initializer_range=0.2, **sizes)
    return hf.ViTForImageClassification(config).eval()
