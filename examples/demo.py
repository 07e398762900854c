"""Classifies a photograph with ResNet-50 and embeds sentences with MiniLM through torchweld, beside eager."""

import statistics
import time
from collections.abc import Mapping

import skimage.data
import torch
import transformers

import torchweld

CLASSIFIER = "microsoft/resnet-50"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "Fusing operators saves trips to memory, which speeds up inference.",
    "The cat slept on the windowsill all afternoon.",
    "Deep models are often quantized to cut their latency.",
    "Knead the dough for ten minutes and let it rise overnight.",
]
ROUNDS = 10


def classify(model: torch.nn.Module, inputs: Mapping) -> None:
    fast = compile_for(model, inputs)
    logits, eager_logits = fast(**inputs).logits[0], model(**inputs).logits[0]

    print("  torchweld   eager")
    for label in logits.topk(3).indices.tolist():
        ours, eager = logits.softmax(0)[label], eager_logits.softmax(0)[label]
        print(f"  {ours:9.2%} {eager:7.2%}  {model.config.id2label[label]}")
    compare(model, fast, inputs, logits, eager_logits)


def search(model: torch.nn.Module, inputs: Mapping, sentences: list[str]) -> None:
    """Ranks `sentences` by their likeness to a question. `inputs` holds the question, then the sentences."""
    fast = compile_for(model, inputs)
    vectors, eager_vectors = embed(fast, inputs), embed(model, inputs)
    scores, eager_scores = vectors[1:] @ vectors[0], eager_vectors[1:] @ eager_vectors[0]

    print("  torchweld   eager")
    for index in scores.argsort(descending=True).tolist():
        print(f"  {scores[index]:9.4f} {eager_scores[index]:7.4f}  {sentences[index]}")
    compare(model, fast, inputs, vectors, eager_vectors)


def embed(model: torch.nn.Module, inputs: Mapping) -> torch.Tensor:
    tokens = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(dim=1))


def compile_for(model: torch.nn.Module, inputs: Mapping) -> torch.nn.Module:
    print("  compiling...", end=" ", flush=True)
    start = time.perf_counter()
    fast = torchweld.optimize(model)
    fast(**inputs)  # The first call compiles.
    print(f"{time.perf_counter() - start:.1f} s\n")
    return fast


def compare(
    model: torch.nn.Module, fast: torch.nn.Module, inputs: Mapping, answer: torch.Tensor, eager_answer: torch.Tensor
) -> None:
    # Taking turns keeps the ratio true while the machine's speed drifts.
    rounds = [(milliseconds(fast, inputs), milliseconds(model, inputs)) for _ in range(ROUNDS)]
    fast_ms, eager_ms = map(statistics.median, zip(*rounds))
    speedup = statistics.median(eager / ours for ours, eager in rounds)
    error = (answer - eager_answer).norm() / eager_answer.norm()
    report = torchweld.explain(fast)
    print(f"  {fast_ms:9.1f} {eager_ms:7.1f}  ms a call: {speedup:.2f} times eager's speed\n")
    print(f"  relative L2 error against eager: {error:.1e}")
    print(f"  time in generated kernels ({report.isa}): {report.native_share:.0%}\n")


def milliseconds(model: torch.nn.Module, inputs: Mapping) -> float:
    model(**inputs)  # Refills the caches that the other side emptied.
    start = time.perf_counter()
    model(**inputs)
    return (time.perf_counter() - start) * 1e3


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()

    print(f"{CLASSIFIER} on a photograph of a cat", flush=True)
    # The processor that needs only Pillow, not torchvision.
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(CLASSIFIER)
    classifier = transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIER)
    classify(classifier, processor(skimage.data.chelsea(), return_tensors="pt"))

    print(f'{EMBEDDER}: cosine with "{QUESTION}"', flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    embedder = transformers.AutoModel.from_pretrained(EMBEDDER)
    search(embedder, tokenizer([QUESTION, *SENTENCES], padding=True, return_tensors="pt"), SENTENCES)


if __name__ == "__main__":
    main()
