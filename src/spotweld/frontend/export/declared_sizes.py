"""Reads the `dynamic_shapes` of `spotweld.export`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.export import Dim

from spotweld.frontend.export.exported_module import get_leaf_names, get_size_names
from spotweld.frontend.export.formulas import get_variables, substitute_variables
from spotweld.frontend.export.size_space import MAX_SIZE, SizeSpace, Variable
from spotweld.program.saved.scalars import Formula
from spotweld.torch_internals.export import map_dynamic_shapes
from spotweld.torch_internals.tensors import get_expression, pytree


class DeclaredSizes:
    """The example's flat arguments, and the space of sizes that `dynamic_shapes` declares."""

    def __init__(
        self, module: nn.Module, args: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any
    ):
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        self._bound = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        # In the order of the signature, which `dynamic_shapes` follows.
        self._keywords = [*dict.fromkeys([*(key for key in self._bound if key in kwargs), *kwargs])]
        self.leaves = self.flatten(args, kwargs)
        self._tree = pytree.tree_structure((args, {key: kwargs[key] for key in self._keywords}))
        self._dynamic_shapes = dynamic_shapes
        specifications = [None] * len(self.leaves)
        if dynamic_shapes:
            specifications.clear()
            map_dynamic_shapes(
                lambda _, item: specifications.append(item), self._bound, dynamic_shapes
            )
        integers = {index for index, leaf in enumerate(self.leaves) if type(leaf) is int}
        self.space = SizeSpace([], [], integers)
        self._named: dict[str, int] = {}  # The index of the variable of each named Dim.
        self._automatic: set[int] = set()  # The indices of those that are Dim.AUTO.
        trees = {name: pytree.tree_structure(value) for name, value in self._bound.items()}
        for entry in zip(get_leaf_names(trees), self.leaves, specifications, strict=True):
            self.space.shapes.append(self._read_shape(*entry))

    def flatten(self, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
        return pytree.tree_leaves((args, [kwargs[key] for key in self._keywords]))

    def unflatten(self, leaves: list[Any]) -> Any:
        return pytree.tree_unflatten(leaves, self._tree)

    def _read_shape(self, name: str, leaf: Any, specification: Any) -> list[Formula]:
        if not isinstance(leaf, Tensor):
            return (
                [self._read_size(name, leaf, specification, -MAX_SIZE)] if type(leaf) is int else []
            )
        is_listed = isinstance(specification, list | tuple)
        dims = dict(enumerate(specification)) if is_listed else specification or {}
        sizes = enumerate(zip(get_size_names(name, leaf), leaf.shape, strict=True))
        return [self._read_size(*pair, dims.get(index), 0) for index, pair in sizes]

    def _read_size(self, name: str, size: int, dim: Any, default_lower: int) -> Formula:
        if dim is None or isinstance(dim, int) or dim == Dim.STATIC:
            if isinstance(dim, int) and dim != size:
                raise ValueError(f"{name} is {size}, but dynamic_shapes declares {dim}")
            return size
        root, variables = getattr(dim, "root", dim), self.space.variables
        offset, factor = (dim.fn(0), dim.fn(1) - dim.fn(0)) if root is not dim else (0, 1)
        lower = default_lower if root.min is None else int(root.min)
        upper = MAX_SIZE if root.max is None or root.max > MAX_SIZE else int(root.max)
        index = len(variables)
        if isinstance(root, Dim):
            index = self._named.setdefault(root.__name__, index)
        elif dim.type == Dim.AUTO.type:
            self._automatic.add(index)
        if index == len(variables):
            label = root.__name__ if isinstance(root, Dim) else name
            variables.append(Variable(label, lower, upper, (size - offset) // factor))
        label, lower, upper, example = variables[index]
        if not (lower <= example <= upper and size == example * factor + offset):
            raise ValueError(
                f"{name} is {size}, which does not fit {getattr(dim, '__name__', dim)} "
                f"with {label} = {example}, from {lower} to {upper}"
            )
        return [index] if root is dim else ("add", ("mul", factor, [index]), offset)

    def make_hints(self, space: SizeSpace) -> Any:
        """Returns `dynamic_shapes` in which every dynamic size of `space` may take any guard."""
        shapes = iter(space.shapes)

        def make_hint(leaf: Any, _: Any) -> Any:
            hints = [Dim.AUTO if get_variables(size) else Dim.STATIC for size in next(shapes)]
            return hints if isinstance(leaf, Tensor) else next(iter(hints), None)

        if not space.variables:
            return None
        return map_dynamic_shapes(make_hint, self._bound, self._dynamic_shapes)

    def infer_space(self, sizes: list[list[Any]], max_separate_pairs: int) -> SizeSpace:
        """Narrows unnamed sizes by their traced values, `sizes`.

        A `Dim.AUTO` that tracing fixed becomes a constant. Unnamed sizes that it found equal become
        one variable, if there are more than `max_separate_pairs` such equalities.
        """
        traced: dict[int, Any] = {}
        for shape, values in zip(self.space.shapes, sizes, strict=True):
            pairs = zip(shape, values, strict=False)
            traced |= {size[0]: get_expression(v) for size, v in pairs if isinstance(size, list)}
        unnamed = traced.keys() - set(self._named.values())
        fixed = {n for n in self._automatic if not getattr(traced[n], "free_symbols", None)}
        symbolic = [n for n in sorted(unnamed) if getattr(traced[n], "free_symbols", None)]
        first_index = {traced[n]: n for n in reversed(symbolic)}
        merged = {n: first_index[traced[n]] for n in symbolic if first_index[traced[n]] != n}
        merged = merged if len(merged) > max_separate_pairs else {}
        variables: list[Variable] = []
        formulas: list[Any] = []
        for index, variable in enumerate(self.space.variables):
            if index in merged:
                formulas.append(formulas[merged[index]])
                merged_variable = variables[formulas[-1][0]]
                lower, upper = (
                    max(merged_variable.lower, variable.lower),
                    min(merged_variable.upper, variable.upper),
                )
                variables[formulas[-1][0]] = merged_variable._replace(lower=lower, upper=upper)
            else:
                formulas.append(variable.example if index in fixed else [len(variables)])
                variables += [variable] * (index not in fixed)
        shapes = [[substitute_variables(size, formulas) for size in s] for s in self.space.shapes]
        return SizeSpace(variables, shapes, self.space.integer_arguments)
