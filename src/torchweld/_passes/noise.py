"""Finds the convolutions whose readers may turn a little noise into a wrong answer. Those keep the direct kernel.

Winograd's error is small beside a result's neighbours, not beside the result. A root, a logarithm, a divisor, a floor
or a test for equality can magnify it without bound. So the readers that are known to tolerate it are listed here.
"""

from __future__ import annotations

import operator

from torch.fx import Graph, Node

from .._codegen.formula import Formula
from .._ir import compute, gradients, movement
from .._ir.arguments import ContractionArgs, MapReduceArgs
from .._ir.graph import dtype_of

# These hand the noise on, no larger than a factor makes it. A comparison hands it on to whoever reads its verdict.
_PASSING_TERMS = frozenset(
    """add sub mul fma neg abs maximum minimum at_least at_most amax amin tanh erf expm1 sin cos finite
    lt le and or not""".split()  # noqa: SIM905
)
# After these, the noise is like any other rounding error.
_ABSORBING_TERMS = frozenset(("sum", "mean", "exp", "sigmoid", "normal_cdf", "byte"))
_PASSING_NODES = (
    *(movement.reshape, movement.permute, movement.expand, movement.narrow, movement.select, movement.restride),
    *(movement.overwrite, movement.concat, movement.pad, compute.pool, operator.getitem),
)
_ABSORBING_NODES = (compute.attention, gradients.attention_backward, gradients.filter_gradient, gradients.unpool)


def _sensitive_arguments(term: Formula, is_sensitive: bool) -> tuple[Formula, ...]:
    """Those that must be free of noise. `is_sensitive` says whether the term itself must be."""
    if term.op in _ABSORBING_TERMS:
        return ()
    if is_sensitive:
        return term.args
    if term.op in _PASSING_TERMS:
        return ()
    if term.op == "div":
        return term.args[1:]
    if term.op == "cast" and term.dtype.is_floating_point and term.args[0].dtype.is_floating_point:
        return ()
    if term.op == "where":  # the kink of an activation or of its gradient, unless it only makes a mask
        return term.args[:1] if all(choice.op == "constant" for choice in term.args[1:]) else ()
    return term.args


def _sensitive_operands(formula: Formula, is_sensitive: bool) -> set[int]:
    terms = {formula} if is_sensitive else set()
    for term in reversed(formula.terms):
        terms.update(_sensitive_arguments(term, term in terms))
    tables = {term.detail[0] for term in terms if term.op == "take"}
    return tables | {term.detail for term in terms if term.op == "operand"}


def mark_sensitive_convolutions(graph: Graph) -> None:
    """A float that is returned counts as tolerant: the kernel's own test keeps its zeros and signs."""
    sensitive: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node.target is gradients.pause:
            sensitive.update(each for each in node.all_input_nodes if not dtype_of(each).is_floating_point)
        elif node.target is compute.map_reduce:
            args = MapReduceArgs(node)
            sensitive.update(args.operands[at] for at in _sensitive_operands(args.formula, node in sensitive))
        elif node.target in compute.CONTRACTIONS:
            layer = ContractionArgs(node)
            positions = _sensitive_operands(layer.epilogue, node in sensitive)
            sensitive.update(layer.operands[at - 1] for at in positions if at)
            if node.target is compute.conv and 0 in positions:
                node.meta["is_sensitive"] = True
        elif node.target not in _ABSORBING_NODES and (node in sensitive or node.target not in _PASSING_NODES):
            sensitive.update(node.all_input_nodes)
