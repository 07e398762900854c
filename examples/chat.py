"""A streaming chat in the terminal. An empty line or Ctrl-D ends it.

python examples/chat.py --dtype int4
"""

import argparse
import time
import warnings

import torch
import transformers

import torchweld


class Chat:
    """One conversation. Its cache lasts from turn to turn, so each turn reads only the new text."""

    def __init__(self, model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._messages: list[dict[str, str]] = []
        self._cache = transformers.DynamicCache(config=model.config)
        self._cached: list[int] = []  # the tokens that the cache holds

    def reply(self, text: str, most_tokens: int) -> int:
        """Prints the answer as it comes, and gives its number of tokens."""
        self._messages.append({"role": "user", "content": text})
        inputs = self._tokenizer.apply_chat_template(self._messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        if prompt[: len(self._cached)] != self._cached:  # an answer's text may not give back the same tokens
            self._cache = transformers.DynamicCache(config=self._model.config)
        streamer = transformers.TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        tokens = self._model.generate(**inputs, cache=self._cache, max_new_tokens=most_tokens, streamer=streamer)[0]
        self._cached, answer = tokens[:-1].tolist(), tokens[len(prompt) :]
        self._messages.append(
            {"role": "assistant", "content": self._tokenizer.decode(answer, skip_special_tokens=True)}
        )
        return len(answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hugging Face name or a folder"
    )
    parser.add_argument("--dtype", choices=["int8", "int4"], default="int8")
    parser.add_argument("--tokens", type=int, default=400, help="the most in one answer")
    args = parser.parse_args()

    warnings.simplefilter("ignore", torchweld.AccuracyWarning)  # int4 moves logits by more than its 10%
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    fast = torchweld.optimize(model, dtype=getattr(torch, args.dtype))
    chat = Chat(fast, transformers.AutoTokenizer.from_pretrained(args.model))
    print("The first two answers are slower, while the model is compiled.")
    try:
        while text := input("> "):
            began = time.perf_counter()
            count = chat.reply(text, args.tokens)
            print(f"({count / (time.perf_counter() - began):.0f} tokens a second)")
    except (EOFError, KeyboardInterrupt):
        print()


if __name__ == "__main__":
    main()
