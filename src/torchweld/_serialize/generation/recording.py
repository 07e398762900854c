"""Captures the steps of generation for a file. Each becomes a function of tensors, with the cache as a flat list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from ..._capture.symbols import Place, ShapeGuard
from ..._capture.trace import Output, Trace
from ..._frontend.budget import Budget
from ..._frontend.clone import independent_copy
from ..._frontend.compiled import Compiled
from ..._frontend.forward import Forward, forwards_of, install
from ..._frontend.io import caches
from ..._frontend.io.arguments import Arguments, Slot, Template
from ..._frontend.python_runs import PythonRuns
from ..._frontend.strict import StrictMode
from ..._frontend.variant import Variant
from ..._integrations.generation import Generator
from ..._ir.graph import Level, Spec
from ..._plan.running import plain_torch
from ..._settings import Settings
from ..._torch import pytree
from ..captures import Capture
from ..format.errors import require
from .inputs import Source, step_inputs

_CHUNK = 512  # tokens of a prompt in one step, which bounds the mask's memory
_LONGEST_WINDOW = 8192  # a longer one would need too large a cache to trace with
_MOST_CAPTURES = 256
# The batch, the prompt's length, and the lengths that follow.
_TURNS = [(1, 4, [1, 1, 3, 1]), (2, 3, [1, 2]), (2, 1, [1, 1, 2]), (1, 1, [1, 1])]
# The room that is left in a window, and the lengths that follow.
_AROUND_A_WINDOW = [(3, [1, 1, 1, 1, 1, 3]), (2, [3]), (1, [3]), (0, [3])]


class Recording(NamedTuple):
    first: list[Capture]  # which start a cache
    later: list[Capture]
    chunk: int


class _Call(NamedTuple):
    compiled: Compiled
    inputs: Sequence[Any]  # on the meta device
    is_first: bool

    def is_served_by(self, compiled: Compiled, variant: Variant) -> bool:
        return compiled is self.compiled and not variant.mismatch and bool(variant.trace.guard.admit(self.inputs))


class _Session:
    """One batch, fed step by step."""

    def __init__(self, generator: Generator, batch: int, source_length: int, forward: Forward | None = None) -> None:
        self.generator, self.forward, self.calls = generator, forward, list[_Call]()
        self.tokens = self.mask = torch.ones(batch, 0, dtype=torch.int64)
        self.source = Source(*_example(batch, source_length)) if generator.has_encoder else None
        self.cache = self.encoded = None

    def feed(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Gives the last token's logits."""
        start = self._extend(tokens, mask)
        given = step_inputs(self.tokens, self.mask, range(start, self.tokens.shape[1]), self.source)
        kwargs = self.generator.keywords(given, self.cache, self.encoded)
        arguments = Arguments((), kwargs)
        result = self.generator.model(**kwargs)
        self.cache, self.encoded = self.generator.cache_of(result), self.generator.encoded_of(result)
        if self.forward:
            self.calls.append(_call_of(self.forward, arguments, start == 0))
        return result.logits[:, -1]

    def skip_to(self, length: int) -> None:
        """Lengthens the cache without the model's work."""
        ones = torch.ones(len(self.tokens), length - self.tokens.shape[1], dtype=torch.int64)
        self._extend(ones, ones)
        self.generator.lengthen(self.cache, ones.shape[1])

    def _extend(self, tokens: Tensor, mask: Tensor) -> int:
        self.tokens, self.mask = torch.cat([self.tokens, tokens], 1), torch.cat([self.mask, mask], 1)
        return self.tokens.shape[1] - tokens.shape[1]


def _example(batch: int, length: int, is_padded: bool = True) -> tuple[Tensor, Tensor]:
    """Any vocabulary has these tokens."""
    tokens, mask = (torch.arange(batch * length) % 3 + 1).view(batch, length), torch.ones(batch, length).long()
    mask[1:, : length // 2 * is_padded] = 0
    return tokens, mask


def _call_of(forward: Forward, given: Arguments, is_first: bool) -> _Call:
    entry = forward.captures.find(given.key)
    compiled, reasons = entry and entry.call, [forward.captures.why_in_python(), *forward.python.seconds]
    require(
        isinstance(compiled, Compiled), f"a step is not traced whole ({compiled or next(filter(None, reasons), '')})"
    )
    assert isinstance(compiled, Compiled)
    inputs = [each if isinstance(each, int) else torch.empty(each.shape, device="meta") for each in given.inputs]
    return _Call(compiled, inputs, is_first)


def record(fast: nn.Module, settings: Settings) -> Recording:
    """Raises ModelFileError if a file cannot generate as this model does."""
    twin = independent_copy(fast)
    install(twin, replace(settings, accuracy=None))
    generator, forward = Generator(twin), forwards_of(twin)[""]
    forward.captures.budget = Budget(_MOST_CAPTURES)
    with plain_torch(), torch.no_grad():
        PythonRuns(StrictMode()).run("", _check_loop, (generator,), {}, all_eager=True)
        calls, windows = _calls_of(generator, forward)
    flat = [(call.is_first, _flattened(generator, call, variant)) for call, variant in _fewest(calls)]
    require(len({form for _, (_, forms) in flat for form in forms}) == 1, "its cache changes its structure")
    first, later = ([capture for is_first, (capture, _) in flat if is_first == wanted] for wanted in (True, False))
    return Recording(first, later, min([_CHUNK, *(max(window - 1, 1) for window in windows)]))


def _check_loop(generator: Generator) -> None:
    """A model may prepare its steps in a way of its own."""
    session = _Session(generator, 2, 5)
    tokens, mask = session.source or _example(2, 5)
    sequences, expected = generator.greedy(tokens, mask, 2)
    prompt, ones = sequences[:, :-2], torch.ones_like(sequences)
    found = [
        session.feed(prompt, ones[:, :-2] if session.source else mask),
        session.feed(sequences[:, -2:-1], ones[:, :1]),
    ]
    for mine, theirs in zip(found, expected):
        rounding = 16 * torch.finfo(mine.dtype).eps + 1e-4
        require((mine - theirs).norm() <= rounding * theirs.norm(), "it prepares the steps of generate in its own way")


def _calls_of(generator: Generator, forward: Forward) -> tuple[list[_Call], list[int]]:
    """Steps on each side of every size at which transformers branches, with the commonest first. And the windows."""
    calls, windows = list[_Call](), list[int]()
    for batch, prompt, later in _TURNS:
        session = _Session(generator, batch, prompt + 2 * (prompt > 1), forward)
        session.feed(*_example(batch, 1 if generator.has_encoder else prompt))
        for length in later:
            session.feed(*_example(batch, length, is_padded=False))
        calls, windows = calls + session.calls, generator.windows_of(session.cache)
    for window in (each for each in windows if each <= _LONGEST_WINDOW):
        for room, later in _AROUND_A_WINDOW:
            session = _Session(generator, 2, 7, forward)
            session.feed(*_example(2, 1))
            session.skip_to(max(window - room, 1))
            for length in later:
                session.feed(*_example(2, length, is_padded=False))
            calls += session.calls
    return calls, windows


def _fewest(calls: Sequence[_Call]) -> Iterator[tuple[_Call, Variant]]:
    """For each call that no earlier choice serves, the trace that serves the most calls."""
    left = list(calls)
    while left:
        call = left[0]
        serving = [each for each in call.compiled.variants if call.is_served_by(call.compiled, each)]
        mismatches = (each.mismatch for each in call.compiled.variants if each.mismatch)
        require(serving, next(mismatches, "a step has no trace"))
        best = max(serving, key=lambda each: sum(other.is_served_by(call.compiled, each) for other in calls))
        left = [other for other in left if not other.is_served_by(call.compiled, best)]
        yield call, best


def _flattened(generator: Generator, call: _Call, variant: Variant) -> tuple[Capture, list[caches.Form]]:
    """Also gives the cache's form before the step and after it."""
    function: Any = call.compiled.function
    traced, change = variant.trace, variant.trace.structure.context
    require(
        not traced.written and not traced.is_random,
        "a step draws random numbers or changes a buffer, as dynamic rotary embeddings do",
    )
    # Empty tensors mark the places of the inputs and the outputs.
    inputs, outputs = ([torch.empty(0) for _ in each] for each in (call.inputs, traced.outputs))
    meaning = dict(zip(map(id, (*inputs, *outputs)), (*map(Slot, range(len(inputs))), *traced.outputs)))
    given, cache, encoded = generator.parts_of(function.template.fill(inputs)[1])
    before, after, known = caches.Contents(), caches.Contents(), dict[int, Any]()
    built = [caches.build(form, outputs, known) for form in (*change.arguments, *change.results)]
    result = change.builder(built[len(change.arguments) :])
    forms = [after.describe(generator.cache_of(result))] + ([] if cache is None else [before.describe(cache)])
    state, returned = [*before.values, encoded], [result.logits, *after.values, generator.encoded_of(result)]
    kwargs = {name: meaning[id(mark)] for name, mark in given.items()}
    leaves, structure = pytree.tree_flatten(
        ((), kwargs | {"cache": [meaning[id(mark)] for mark in state if mark is not None]}),
        is_leaf=lambda value: type(value) is Slot,
    )
    kept = [meaning[id(mark)] for mark in returned if mark is not None]
    require(
        not any(isinstance(each, Output) and each.view and not each.is_result for each in kept), "its cache is a view"
    )
    flat = _with_numbers(replace(traced, outputs=kept, structure=pytree.tree_structure([0] * len(kept))), call.inputs)
    specs = {node.meta["position"]: node.meta["spec"] for node in flat.graph.find_nodes(op="placeholder")}
    example = [[each] if type(each) is int else list(each.shape) for each in call.inputs]
    types = [specs[at] for at in range(len(inputs))]
    template = Template(structure, leaves)
    return Capture(flat, function, template, function.state, types, None, torch.get_default_dtype(), example), forms


def _with_numbers(traced: Trace, inputs: Sequence[Any]) -> Trace:
    """A file's inputs are all tensors, so a number in the cache is given as the length of one that nothing reads."""
    graph, guard = Graph(), traced.guard
    sizes: dict[Any, Any] = guard.fixed | {place: sympy.Symbol(name) for name, place in guard.symbols.items()}
    for position in (at for at, each in enumerate(inputs) if type(each) is int):
        spec = Spec((sizes[position, None],), torch.uint8, (0,))
        graph.placeholder(f"number{position}").meta.update(spec=spec, position=position, level=Level.RUNTIME)
    graph.output(graph.graph_copy(traced.graph, dict[Node, Node]()))
    # The inputs' types say all that the ties do.
    symbols: dict[str, Place] = {
        name: (at, axis or 0) for name, (at, axis) in guard.symbols.items() if not guard.is_tie(name)
    }
    conditions = tuple(each for each in guard.conditions if set(map(str, each.free_symbols)) <= symbols.keys())
    return replace(traced, graph=graph, guard=ShapeGuard(symbols, {}, conditions))
