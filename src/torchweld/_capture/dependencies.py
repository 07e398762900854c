"""Which of a call's results were computed from which, as autograd sees it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch

# Autograd's nodes for views that keep the dtype, and that may be changed in place.
_VIEW_NODES = {
    *("Alias", "AsStrided", "Diagonal", "Expand", "Permute", "ReshapeAlias", "Select", "Slice", "Squeeze"),
    *("T", "Transpose", "Unfold", "Unsqueeze", "View"),
}


class OutputDependencies(NamedTuple):
    """A result that needs a gradient. Results are named by their index among the output's leaves."""

    indices: list[int]  # one tensor may be returned more than once
    parents: list[int]  # the results that it was computed from, with no other result in between
    sources: frozenset[int]  # the positions of the call's own tensors that its gradient reaches
    is_view: bool  # of its one parent


def autograd_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    seen, waiting = {None}, list(roots)
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node


def _is_view_of(tensor: Any, parent: Any) -> bool:
    edge = tensor.grad_fn, tensor.output_nr
    while edge != (parent.grad_fn, parent.output_nr):
        if type(edge[0]).__name__.partition("Backward")[0] not in _VIEW_NODES or _torch.function_behind(edge[0]):
            return False
        edge = edge[0].next_functions[0]
    return tensor.untyped_storage() is parent.untyped_storage()


def dependencies_of(leaves: Sequence[object], values: Sequence[object]) -> list[OutputDependencies]:
    """Parents come before their children."""
    edges: dict[tuple[Any, int], list[int]] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
            edges.setdefault((leaf.grad_fn, leaf.output_nr), []).append(index)
    found, positions = [], {id(value): at for at, value in enumerate(values)}
    for edge, indices in edges.items():
        parents, seen, waiting = [], set(), list(edge[0].next_functions)
        while waiting:
            source = waiting.pop()
            if source[0] is not None and source not in seen:
                seen.add(source)
                if source in edges:
                    parents.append(edges[source][0])
                else:
                    waiting += source[0].next_functions
        reached = (id(getattr(node, "variable", node)) for node in autograd_nodes([edge[0]]))
        sources = frozenset(positions[each] for each in reached if each in positions)
        is_view = len(parents) == 1 and _is_view_of(leaves[indices[0]], leaves[parents[0]])
        found.append(OutputDependencies(indices, parents, sources, is_view))
    ordered: dict[int, OutputDependencies] = {}
    while len(ordered) < len(found):
        ordered |= {each.indices[0]: each for each in found if all(parent in ordered for parent in each.parents)}
    return list(ordered.values())
