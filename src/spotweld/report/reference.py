"""Decides whether a compiled result agrees with that of PyTorch's own ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld.frontend.importer import library
from spotweld.torch_internals.dispatch import OpOverload
from spotweld.torch_internals.tensors import is_plain

# Relative tolerance, by a graph's least precise dtype. The absolute tolerance is 1% of it.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Rounding errors of two correct programs differ by chance, so one may be several times the other.
_MAX_EAGER_ERROR_RATIO = 10


def get_tolerance(module: fx.GraphModule) -> float:
    graphs = [
        submodule.graph for submodule in module.modules() if isinstance(submodule, fx.GraphModule)
    ]
    examples = [node.meta.get("val") for graph in graphs for node in graph.nodes]
    dtypes = {example.dtype for example in examples if isinstance(example, torch.Tensor)}
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes | {torch.float64})


def is_defined(node: Any) -> bool:
    """Returns whether `node` writes every element. Attention's saved outputs have gaps."""
    if not isinstance(node, fx.Node):
        return True
    if node.target is operator.getitem and node.args[1] != 0:
        return "attention" not in str(node.all_input_nodes[0].target)
    return "empty" not in str(node.target)


def describe_mismatch(
    actual: Any, expected: Any, exact: Callable[[], Any], tolerance: float
) -> str:
    """Describes how `actual` differs from `expected`, or returns "" if they agree.

    `exact` returns the result in float64.
    """
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        is_wrong = isinstance(expected, int) and actual != expected
        return f"it is {actual}, and PyTorch gives {expected}" if is_wrong else ""
    descriptions = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (actual, expected)]
    if descriptions[0] != descriptions[1]:
        return f"it is {descriptions[0]}, and PyTorch gives {descriptions[1]}"
    if not is_plain(expected) or expected.is_meta:
        return ""
    mismatched = _find_mismatched_elements(actual, expected, exact, tolerance)
    if not mismatched.any():
        return ""
    first = tuple(mismatched.nonzero()[0].tolist())
    return (
        f"{int(mismatched.sum())} of {mismatched.numel()} elements differ; at {list(first)} it is "
        f"{actual[first].item()}, and PyTorch gives {expected[first].item()}"
    )


def _find_mismatched_elements(
    actual: torch.Tensor, expected: torch.Tensor, exact: Callable[[], Any], tolerance: float
) -> torch.Tensor:
    is_discrete = not (expected.is_floating_point() or expected.is_complex())
    if is_discrete:
        mismatched = actual != expected
    else:
        wide = torch.complex128 if expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), expected.to(wide)
        mismatched = ~torch.isclose(actual, expected, tolerance, tolerance / 100, equal_nan=True)
    if not mismatched.any() or (exact_result := exact()).shape != expected.shape:
        return mismatched
    if is_discrete:
        # A comparison or an argmax of rounded values may go either way.
        return mismatched & bool(
            mismatched.sum() > _MAX_EAGER_ERROR_RATIO * (exact_result != expected).sum()
        )
    eager_error = (expected - exact_result).abs().nan_to_num(0, 0).max()
    is_within_eager_error: torch.Tensor = expected.isfinite() & (
        (actual - exact_result).abs() <= _MAX_EAGER_ERROR_RATIO * eager_error
    )
    return mismatched & ~is_within_eager_error


class Float64Interpreter(fx.Interpreter):
    """Runs a graph in float64, to tell rounding errors from wrong results."""

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function" or not _is_dtype_dependent(node.target):
            return fx.node.map_aggregate(super().run_node(node), self._widen_value)
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._narrow_operand)
        return fx.node.map_aggregate(node.target(*args, **kwargs), self._widen_value)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._widen_value)
        if library.has_driver(target):
            args = tuple(
                Float64Interpreter(a).run if isinstance(a, fx.GraphModule) else a for a in args
            )
            target = library.get_entry_point(target)
        return target(*args, **kwargs)

    def _widen_value(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self._widen_value(value.dtype))
        if isinstance(value, torch.dtype) and value.is_complex:
            return torch.complex128
        return torch.float64 if isinstance(value, torch.dtype) and value in _TOLERANCES else value

    def _narrow_operand(self, node: fx.Node) -> Any:
        value, example = self.env[node], node.meta.get("val")
        both = isinstance(value, torch.Tensor) and isinstance(example, torch.Tensor)
        return value.to(example.dtype) if both else value  # type: ignore[union-attr]


def _is_dtype_dependent(target: Any) -> bool:
    """Returns whether float64 changes the random numbers or bits of `target`, or is unsupported."""
    if not isinstance(target, OpOverload):
        return False
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    is_special = target is torch.ops.aten.view.dtype or "attention" in str(target)
    return is_random or is_special or target.namespace not in ("aten", "prims")
