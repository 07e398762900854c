"""The JSON document that describes a saved model: its settings, its signature and its traces."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._ir.graph import Spec
from ..._quant.accuracy import Figure
from ..._quant.files import RecipeError
from ..._quant.recipe import DTYPES, Recipe, document_of, parse_recipe
from ..._settings import ENGINES, Settings
from . import limits, records, values
from .calls import Signature
from .decoding import ReadLiteral, SavedTrace, decode_trace, written_weights
from .errors import ModelFileError, name, require, shown, typed, within

PRECISIONS = DTYPES
_OLD_DATA = "the calibration data or the first call"  # in a file that does not say


@dataclass(eq=False)
class Document:
    name: str  # of the model's class
    precision: str
    engine: str
    recipe: Recipe | None
    figure: Figure | None  # the error of lower precision, as it was measured before saving
    signature: Signature
    traces: list[SavedTrace]
    tensors: dict[str, Spec]
    changing: list[str]  # the tensors that forward writes to


def encode_document(
    title: str, settings: Settings, figure: Figure | None, signature: Signature, traces: Sequence[Mapping[str, Any]]
) -> bytes:
    document = {
        "class": title,
        "precision": next(word for word, dtype in PRECISIONS.items() if dtype == settings.dtype),
        "engine": settings.engine,
        "recipe": settings.recipe and document_of(settings.recipe),
        "error": values.encode(figure.error if figure else None),
        "measured_on": figure.measured_on if figure else "",
        "signature": signature._asdict() | {"defaults": values.encode(signature.defaults)},
        "traces": traces,
    }
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    within(len(text), limits.DOCUMENT_BYTES, "the document's size")
    return text


def decode_document(text: bytes, read_literal: ReadLiteral) -> Document:
    records.register_with_torch()
    document = json.loads(text)
    traces = typed(document["traces"], list, "the traces")
    require(traces, "it holds no trace")
    within(len(traces), limits.TRACES, "the number of traces")
    within(
        sum(len(each[part]) for each in traces for part in ("inputs", "weights", "nodes")),
        limits.NODES,
        "the number of nodes",
    )
    for key, choices in (("precision", PRECISIONS), ("engine", ENGINES)):
        require(document[key] in choices, f"its {key} {shown(document[key])} is not one of {', '.join(choices)}")
    tensors: dict[str, Spec] = {}

    def note(key: str, spec: Spec) -> None:
        require(tensors.setdefault(key, spec) == spec, f"the tensor {shown(key)} has two types")

    def literal(key: str, spec: Spec) -> torch.Tensor:
        if key not in literals:
            literals[key] = read_literal(key, spec)
        note(key, spec)
        return literals[key]

    literals: dict[str, torch.Tensor] = {}
    changing = list(dict.fromkeys(key for each in traces for key in written_weights(each)))
    decoded = [decode_trace(each, changing, literal) for each in traces]
    for saved in decoded:
        for key, spec in saved.weights:
            note(key, spec)
    error = values.decode(document["error"], {})
    data = typed(document.get("measured_on", _OLD_DATA), str, "the data of the measured error")
    require(data.isprintable(), "the data of the measured error is not named in printable text")
    return Document(
        name(document["class"], "the class's name"),
        document["precision"],
        document["engine"],
        None if document["recipe"] is None else _recipe(document["recipe"], literal),
        None if error is None else Figure(typed(error, float, "the measured error"), data),
        _signature(document["signature"]),
        decoded,
        tensors,
        changing,
    )


def name_of_rows(path: str) -> str:
    """Of the tensor that has a layer's rounded weight."""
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
