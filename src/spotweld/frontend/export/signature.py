"""Describes a program's arguments and results for the loader, as docs/format.md has it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from spotweld.errors import SaveError
from spotweld.frontend.capture.strides import get_memory_order
from spotweld.frontend.export.capturing import Capture, require_dense
from spotweld.frontend.export.exported_module import (
    ExportedModule,
    get_argument_examples,
    get_argument_trees,
    get_leaf_names,
    get_size_names,
)
from spotweld.frontend.export.formulas import (
    evaluate_formula,
    format_formula,
    get_variables,
    substitute_variables,
)
from spotweld.frontend.export.size_space import MAX_SIZE, Variable
from spotweld.frontend.lowerings.registry import COMPLEX_DTYPES, from_torch_dtype
from spotweld.graph.dtypes import opaque
from spotweld.program.saved.scalars import Formula
from spotweld.runtime.saved.signature import Tree
from spotweld.torch_internals.export import get_child_keys, get_children
from spotweld.torch_internals.tensors import get_expression

_SCALAR_TYPE_NAMES = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


class Signature:
    """The loader passes `sizes`, the distinct dynamic sizes of the arguments, to the code."""

    def __init__(self, exported: ExportedModule):
        self._space, program = exported.space, exported.variants[0].program
        self._trees, self._examples = get_argument_trees(program), get_argument_examples(program)
        self.array_names: list[str] = []
        self.size_names: list[str] = []
        self.sizes: list[Formula] = []  # In terms of the variables.
        leaves = zip(get_leaf_names(self._trees), self._examples, self._space.shapes, strict=True)
        for name, example, shape in leaves:
            require_dense(name, example)
            if isinstance(example, Tensor):
                get_dtype_name(example, name)
                self.array_names.append(name)
            for size_name, size in zip(get_size_names(name, example), shape, strict=False):
                if get_variables(size) and size not in self.sizes:
                    self.size_names.append(size_name)
                    self.sizes.append(size)
        # Each variable in terms of `sizes`.
        self.variables = [*map(self._solve_variable, range(len(self._space.variables)))]

    def _solve_variable(self, variable_index: int) -> Formula:
        if [variable_index] in self.sizes:
            return [self.sizes.index([variable_index])]
        for size_index, size in enumerate(self.sizes):
            if get_variables(size) == {variable_index} and (line := _get_linear_coefficients(size)):
                return ("floordiv", ("sub", [size_index], line[1]), line[0])
        raise SaveError(f"no size determines {self._space.names[variable_index]}")

    def get_derived_conditions(self) -> list[Formula]:
        """Returns, in terms of `sizes`, what ties each derived size to its variables."""
        derived = ((n, size) for n, size in enumerate(self.sizes) if not isinstance(size, list))
        return [("eq", [n], substitute_variables(size, self.variables)) for n, size in derived]

    def format(self, formula: Formula) -> str:
        """Prints a formula in the variables with the names of the arguments."""
        return format_formula(substitute_variables(formula, self.variables), self.size_names)

    def describe_sizes(self, variables: Sequence[Variable]) -> list[Tree]:
        """`variables` have the ranges that the variants take together."""
        lower_bounds, upper_bounds = (
            [getattr(v, end) for v in variables] for end in ("lower", "upper")
        )
        sizes = []
        for name, size in zip(self.size_names, self.sizes, strict=True):
            lower, upper = 0, MAX_SIZE
            if len(get_variables(size)) == 1 and _get_linear_coefficients(size):
                lower, upper = (evaluate_formula(size, end) for end in (lower_bounds, upper_bounds))
                lower = lower if isinstance(size, list) else max(lower, 0)
            sizes.append({"name": name, "least": lower, "most": min(upper, MAX_SIZE)})
        return sizes

    def describe_arguments(self, written_names: Container[str]) -> dict[str, Tree]:
        def describe(leaf: tuple[Any, list[Formula]], name: str) -> Tree:
            example, shape = leaf
            sizes = [{"number": self.sizes.index(s)} if s in self.sizes else s for s in shape]
            if isinstance(example, Tensor):
                layout = {"order": get_memory_order(example), "is_written": name in written_names}
                return {
                    "kind": "array",
                    "dtype": get_dtype_name(example, name),
                    "shape": sizes,
                } | layout
            value = sizes[0] if sizes else example
            return (
                {"kind": "size", **value}
                if isinstance(value, dict)
                else _describe_constant(value, name)
            )

        leaves = zip(self._examples, self._space.shapes, strict=True)
        return {name: _describe(tree, name, leaves, describe) for name, tree in self._trees.items()}

    def describe_results(self, capture: Capture) -> Tree:
        known = [get_expression(evaluate_formula(size, capture.values)) for size in self.sizes]

        def describe_size(size: int | torch.SymInt) -> Any:
            expression = get_expression(size)
            if isinstance(expression, int) or expression.is_Integer:
                return int(expression)
            return {"number": known.index(expression)} if expression in known else {}

        def describe(value: Any, name: str) -> Tree:
            if isinstance(value, Tensor):
                shape = [*map(describe_size, value.shape)]
                return {"kind": "array", "dtype": get_dtype_name(value, name), "shape": shape}
            kind = _SCALAR_TYPE_NAMES.get(type(value))
            return {"kind": "number", "type": kind} if kind else _describe_constant(value, name)

        tree = capture.variant.program.call_spec.out_spec
        return _describe(tree, "result", iter(capture.results), describe)


def _get_linear_coefficients(size: Formula) -> tuple[int, int] | None:
    """Returns the factor and offset of a `size` in one variable, if it is linear and increasing."""
    count = max(get_variables(size)) + 1
    offset, first, far = (evaluate_formula(size, [value] * count) for value in (0, 1, 1009))
    return (first - offset, offset) if 0 < (first - offset) * 1009 == far - offset else None


def merge_results(trees: Sequence[Tree]) -> Tree:
    """Returns one description of the results of all variants, which `trees` describe.

    It is a `choice` among `trees` if they differ in more than the sizes of arrays.
    """

    def merge(parts: Sequence[Any], key: object = None) -> Any:
        first = parts[0]
        if all(repr(part) == repr(first) for part in parts):
            return first
        if key == "shape" and isinstance(first, list):
            return [
                sizes[0] if sizes.count(sizes[0]) == len(sizes) else {}
                for sizes in zip(*parts, strict=True)
            ]
        if all(isinstance(part, list) for part in parts):
            return [merge(items) for items in zip(*parts, strict=True)]
        if all(isinstance(part, dict) and [*part] == [*first] for part in parts):
            return {name: merge([part[name] for part in parts], name) for name in first}
        raise ValueError(f"{parts} differ")

    try:
        return merge(trees)  # type: ignore[no-any-return]
    except ValueError:
        return {"kind": "choice", "items": [*trees]}


def get_dtype_name(tensor: Tensor, name: str) -> str:
    if from_torch_dtype(tensor.dtype) is opaque and tensor.dtype not in COMPLEX_DTYPES:
        raise SaveError(f"{name} has dtype {tensor.dtype}, which cannot be saved")
    return str(tensor.dtype).removeprefix("torch.")


def _describe_constant(value: Any, name: str) -> Tree:
    if not isinstance(value, int | float | str | None):
        raise SaveError(f"{name} is a {type(value).__name__}, which cannot be saved")
    return {"kind": "constant", "value": value}


def _describe(
    tree: Any, name: str, leaves: Iterator[Any], leaf: Callable[[Any, str], Tree]
) -> Tree:
    """A container of a user's own class becomes a dict, or a tuple if its items have no names."""
    if tree.is_leaf():
        return leaf(next(leaves), name)
    keys = get_child_keys(tree)
    pairs = zip(keys or range(tree.num_children), get_children(tree), strict=True)
    items = {str(key): _describe(child, f"{name}[{key!r}]", leaves, leaf) for key, child in pairs}
    if keys is None:
        return {"kind": "list" if tree.type is list else "tuple", "items": [*items.values()]}
    if tree.type is collections.namedtuple:
        return {"kind": "named tuple", "items": items}
    return {"kind": "dict", "items": items, "keys": keys}
