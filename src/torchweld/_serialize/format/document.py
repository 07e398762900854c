"""The JSON document that describes a saved model: its settings, its signature and its traces."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._ir.graph import Spec
from ..._passes.tables import precision_of_tables
from ..._quant.accuracy import Figure
from ..._quant.files import RecipeError
from ..._quant.recipe import DTYPES, Recipe, document_of, parse_recipe
from ..._runtime.garbage import collecting_rarely
from ..._settings import ENGINES, Settings
from . import limits, records, values
from .calls import Signature
from .decoding import ReadLiteral, SavedTrace, decode_trace, written_weights
from .errors import ModelFileError, blaming, name, require, shown, typed, within
from .texts import Texts, decode_texts

PRECISIONS = DTYPES
_TABLES = ("fp32", "bf16", "int8")
_NO_GRAPH: dict[str, object] = {"weights": [], "nodes": [], "results": [], "written": [], "returns": None}
_OLD_DATA = "the calibration data or the first call"  # in a file that does not say


class SavedStep(NamedTuple):
    read: Callable[[], SavedTrace]
    read_outline: Callable[[], SavedTrace]  # without its graph, to tell quickly whether it holds for some sizes


@dataclass(frozen=True)
class Generation:
    """Its traces are read when they are called for."""

    options: dict[str, Any]
    has_encoder: bool
    most_positions: int | None
    chunk: int  # the most tokens to feed in one step
    first: list[SavedStep]  # the steps that start a cache
    later: list[SavedStep]


@dataclass(eq=False)
class Document:
    name: str  # of the model's class
    precision: str
    tables: str  # their precision
    engine: str
    recipe: Recipe | None
    figure: Figure | None  # the error of lower precision, as it was measured before saving
    signature: Signature
    traces: list[SavedTrace]
    generation: Generation | None
    texts: Texts | None
    tensors: dict[str, Spec]  # that have been asked for so far
    changing: list[str]  # the tensors that forward writes to


def encode_document(
    title: str,
    settings: Settings,
    figure: Figure | None,
    signature: Signature,
    traces: Sequence[Mapping[str, Any]],
    generation: Mapping[str, Any] | None,
    texts: Texts | None,
    add_part: Callable[[str, object], object],
) -> bytes:
    """`add_part` puts a value into the file by itself, under a name, and gives what refers to it."""
    recipe = settings.recipe and document_of(settings.recipe, with_loadings=False)
    document = {
        "class": title,
        "precision": next(word for word, dtype in PRECISIONS.items() if dtype == settings.dtype),
        "tables": precision_of_tables(settings),
        "engine": settings.engine,
        "recipe": add_part("recipe", recipe) if recipe and recipe["version"] > 1 else recipe,
        "error": values.encode(figure.error if figure else None),
        "measured_on": figure.measured_on if figure else "",
        "signature": signature._asdict() | {"defaults": values.encode(signature.defaults)},
        "traces": traces,
        "generation": generation,
        "texts": texts and texts._asdict() | {"tokenizer": add_part("tokenizer", texts.tokenizer())},
    }
    return as_json(document)


def as_json(document: object) -> bytes:
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    within(len(text), limits.DOCUMENT_BYTES, "the document's size")
    return text


def _check_counts(traces: Sequence[Any]) -> None:
    within(len(traces), limits.TRACES, "the number of traces")
    nodes = sum(len(each[part]) for each in traces for part in ("inputs", "weights", "nodes"))
    within(nodes, limits.NODES, "the number of nodes")


@collecting_rarely()
def decode_document(
    text: bytes, read_literal: ReadLiteral, check: Callable[[str, Spec], object], origin: str
) -> Document:
    """`check` is told of each tensor, and raises if the file lacks it. `origin` names the file in later errors."""
    records.register_with_torch()
    document = json.loads(text)
    traces = typed(document["traces"], list, "the traces")
    require(traces or document.get("generation"), "it holds no trace")
    _check_counts(traces)
    document.setdefault("tables", "fp32")
    for key, choices in (("precision", PRECISIONS), ("tables", _TABLES), ("engine", ENGINES)):
        require(document[key] in choices, f"its {key} {shown(document[key])} is not one of {', '.join(choices)}")
    tensors: dict[str, Spec] = {}

    def note(key: str, spec: Spec) -> None:
        require(tensors.setdefault(key, spec) == spec, f"the tensor {shown(key)} has two types")
        check(key, spec)

    def literal(key: str, spec: Spec) -> torch.Tensor:
        if key not in literals:
            literals[key] = read_literal(key, spec)
        note(key, spec)
        return literals[key]

    def part(reference: Any) -> Callable[[], Any]:
        key, size = reference["part"]
        within(typed(size, int, "a part's size"), limits.DOCUMENT_BYTES, "a part's size")
        note(key, spec := Spec((size,), torch.uint8, (1,)))
        return lambda: json.loads(read_literal(key, spec).numpy().tobytes())

    def trace(encoded: Any) -> SavedTrace:
        saved = decode_trace(encoded, changing, literal)
        for key, spec in saved.weights:
            note(key, spec)
        return saved

    @collecting_rarely()
    def whole_step(read: Callable[[], Any]) -> SavedTrace:
        _check_counts([encoded := read()])
        require(not encoded["written"], "a step of generation changes a tensor")
        return trace(encoded)

    def step(reference: object) -> SavedStep:
        read = part(reference)
        return SavedStep(partial(whole_step, read), lambda: trace(read() | _NO_GRAPH))

    def later_recipe(read: Callable[[], Any]) -> Recipe:
        with blaming(origin):
            return _recipe(read(), literal)

    literals: dict[str, torch.Tensor] = {}
    changing = list(dict.fromkeys(key for each in traces for key in written_weights(each)))
    decoded, recipe, generation = list(map(trace, traces)), document["recipe"], document.get("generation")
    if recipe is not None:
        recipe = _LaterRecipe(partial(later_recipe, part(recipe))) if "part" in recipe else _recipe(recipe, literal)
    error = values.decode(document["error"], {})
    data = typed(document.get("measured_on", _OLD_DATA), str, "the data of the measured error")
    require(data.isprintable(), "the data of the measured error is not named in printable text")
    return Document(
        name(document["class"], "the class's name"),
        document["precision"],
        document["tables"],
        document["engine"],
        recipe,
        None if error is None else Figure(typed(error, float, "the measured error"), data),
        _signature(document["signature"]),
        decoded,
        generation and _generation(generation, step),
        document.get("texts") and decode_texts(document["texts"], part),
        tensors,
        changing,
    )


def _generation(document: Any, step: Callable[[object], SavedStep]) -> Generation:
    first, later = (typed(document[key], list, "the steps") for key in ("first", "later"))
    within(len(first) + len(later), limits.TRACES, "the number of traces")
    require(typed(document["chunk"], int, "the chunk") > 0, "its steps take no token")
    positions = document["most_positions"]
    return Generation(
        typed(values.decode(document["options"], {}), dict, "the options"),
        typed(document["has_encoder"], bool, "has_encoder"),
        positions and typed(positions, int, "the most positions"),
        document["chunk"],
        list(map(step, first)),
        list(map(step, later)),
    )


class _LaterRecipe(Recipe):
    """A recipe of version 2 can be large, so it is read on demand."""

    def __init__(self, read: Callable[[], Recipe]) -> None:
        self._read = read

    def __getattr__(self, name: str) -> Any:
        if name not in ("_layers", "_fingerprint", "_origin"):
            raise AttributeError(name)
        vars(self).update(vars(self._read()))
        return vars(self)[name]

    def __reduce__(self) -> tuple[object, ...]:
        return Recipe, (self._layers, self._fingerprint)


def name_of_rows(path: str) -> str:
    """Of the tensor that has a layer's rounded weight, or its loadings."""
    return f"__rounded_{path}__"


def _recipe(document: object, read: ReadLiteral) -> Recipe:
    def rows(path: str, shape: tuple[int, int]) -> torch.Tensor:
        return read(name_of_rows(path), Spec(shape, torch.int32, (shape[1], 1)))

    try:
        return parse_recipe(document, rows)
    except RecipeError as error:
        raise ModelFileError(f"its recipe is broken: {error}") from None


def _signature(document: Any) -> Signature:
    return Signature(
        [None if each is None else name(each, "a parameter") for each in document["positional"]],
        [name(each, "a parameter") for each in document["keyword_only"]],
        typed(values.decode(document["defaults"], {}), dict, "the defaults"),
    )
