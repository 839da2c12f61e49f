"""What `save` takes: exported programs, each with the guards under which it equals the module."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from spotweld.errors import SaveError
from spotweld.frontend.export.formulas import parse_formula
from spotweld.frontend.export.size_space import MAX_SIZE, Point, SizeSpace, Variable
from spotweld.program.saved.scalars import Formula
from spotweld.torch_internals.export import (
    convert_to_formula,
    get_child_keys,
    get_children,
    get_declared_range,
    get_guard_code,
)
from spotweld.torch_internals.tensors import get_example_value, get_expression


class Variant(NamedTuple):
    program: ExportedProgram
    guards: list[Formula]
    example: Point


@dataclass
class ExportedModule:
    """The result of `spotweld.export`. The first of `variants` is that of the example."""

    space: SizeSpace
    variants: list[Variant]

    @property
    def programs(self) -> list[ExportedProgram]:
        return [variant.program for variant in self.variants]


def get_argument_examples(exported: ExportedProgram) -> list[Any]:
    """Returns the traced value of each flat argument."""
    nodes = exported.graph.find_nodes(op="placeholder")
    return [
        node.meta.get("val", getattr(spec.arg, "value", None))
        for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]


def get_argument_trees(exported: ExportedProgram) -> dict[str, Any]:
    """Returns the pytree specification of each argument, by name."""
    positional, keywords = get_children(exported.call_spec.in_spec)
    keys = get_child_keys(keywords) or []
    call = exported.module_call_graph[0].signature
    named = [name for name in (call and call.forward_arg_names) or () if name not in keys]
    names = [*named, *(f"argument_{n}" for n in range(len(named), positional.num_children))]
    trees = [*get_children(positional), *get_children(keywords)]
    return dict(zip([*names[: positional.num_children], *keys], trees, strict=True))


def get_leaf_names(trees: dict[str, Any]) -> Iterator[str]:
    """Yields names such as `points[0]['x']` for the leaves of named pytree specifications."""
    for name, tree in trees.items():
        if tree.is_leaf():
            yield name
        else:
            pairs = zip(
                get_child_keys(tree) or range(tree.num_children), get_children(tree), strict=True
            )
            yield from get_leaf_names({f"{name}[{key!r}]": child for key, child in pairs})


def get_size_names(leaf_name: str, example: Any) -> list[str]:
    """Returns the names of the sizes that `SizeSpace.shapes` has for the argument `example`."""
    if isinstance(example, Tensor):
        return [f"{leaf_name}.shape[{dimension}]" for dimension in range(example.dim())]
    return [leaf_name] * isinstance(example, int | torch.SymInt)


def wrap_program(exported: ExportedModule | ExportedProgram) -> ExportedModule:
    """Describes the result of `torch.export.export` as a module with one variant."""
    if isinstance(exported, ExportedModule):
        return exported
    examples = get_argument_examples(exported)
    leaf_names = [*get_leaf_names(get_argument_trees(exported))]
    sizes: dict[str, Any] = {}
    for leaf_name, example in zip(leaf_names, examples, strict=True):
        values = example.shape if isinstance(example, Tensor) else [example]
        sizes |= zip(get_size_names(leaf_name, example), values, strict=False)
    integers = {n for n, example in enumerate(examples) if isinstance(example, int | torch.SymInt)}
    variables = _find_variables(exported, sizes, {leaf_names[index] for index in integers})
    symbols = {symbol: [index] for index, symbol in enumerate(variables)}
    formulas = {
        name: size if isinstance(size, int) else convert_to_formula(get_expression(size), symbols)
        for name, size in sizes.items()
    }
    pairs = zip(leaf_names, examples, strict=True)
    shapes = [[formulas[name] for name in get_size_names(*pair)] for pair in pairs]
    space = SizeSpace([*variables.values()], shapes, integers)

    def resolve(node: ast.expr) -> Formula:
        for name in _list_candidate_size_names(node, leaf_names):
            if name in formulas:
                return formulas[name]
        raise SaveError(f"a guard of the exported program uses {ast.unparse(node)}, not a size")

    # A saved program makes its arguments dense, whatever the example's strides were.
    code = (text for text in get_guard_code(exported) if not _is_layout_guard(text))
    guards = [parse_formula(text, resolve) for text in code]
    return ExportedModule(space, [Variant(exported, guards, space.example)])


def _find_variables(
    exported: ExportedProgram, sizes: dict[str, Any], integer_names: set[str]
) -> dict[Any, Variable]:
    """Returns a variable for each sympy symbol in `sizes`, named after a size that gives it."""
    symbolic = {name: size for name, size in sizes.items() if isinstance(size, torch.SymInt)}
    variables: dict[Any, Variable] = {}
    for name, size in sorted(
        symbolic.items(), key=lambda item: not get_expression(item[1]).is_Symbol
    ):
        offset, scaled = get_expression(size).as_coeff_Add()
        factor, symbol = scaled.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in variables:
            lower, upper = get_declared_range(exported, size, symbol)
            # PyTorch records the lower bound 0 for an integer, but neither assumes nor checks it.
            lower = -MAX_SIZE if lower == 0 and name in integer_names else lower
            hint = get_example_value(size)
            example = max(lower, 2) if hint is None else int((hint - offset) // factor)
            label = name if symbol == get_expression(size) else f"({name} - {offset}) // {factor}"
            variables[symbol] = Variable(label, lower, upper or MAX_SIZE, example)
    for name, size in symbolic.items():
        if not get_expression(size).free_symbols <= variables.keys():
            raise SaveError(f"{name} is {size}, whose variables no other size determines")
    return variables


def _is_layout_guard(guard: str) -> bool:
    return ".stride()" in guard or ".storage_offset()" in guard


def _list_candidate_size_names(node: ast.expr, leaf_names: list[str]) -> Iterator[str]:
    """Yields what a source such as `L['x'].size()[0]` may be called by `get_size_names`."""
    suffix, keys = "", list[Any]()
    match node:
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(dimension)):
            node, suffix = tensor, f".shape[{dimension!r}]"
    while isinstance(node, ast.Subscript | ast.Attribute):
        keys.insert(
            0, node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice)
        )
        node = node.value
    paths = [keys]
    if len(keys) > 1:
        # `*args` are numbered, `**kwargs` have their own names, and strict export flattens all.
        is_flat = keys[0] == "flat_args"
        paths += [
            [leaf_names[keys[1]]] if is_flat else [f"{keys[0]}_{keys[1]}", *keys[2:]],
            keys[1:],
        ]
    for root, *subscripts in paths:
        yield f"{root}{''.join(f'[{key!r}]' for key in subscripts)}{suffix}"
