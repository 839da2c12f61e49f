"""Evaluates, prints and parses formulas on sizes. `program/saved/scalars.py` defines them."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch

from spotweld.errors import SaveError
from spotweld.program.saved.scalars import Formula

# Each infix operation with its sign, and with its class in Python's syntax tree.
_INFIX = {
    "add": ("+", ast.Add), "sub": ("-", ast.Sub), "mul": ("*", ast.Mult), "pow": ("**", ast.Pow),
    "floordiv": ("//", ast.FloorDiv), "truediv": ("/", ast.Div), "mod": ("%", ast.Mod),
    "eq": ("==", ast.Eq), "ne": ("!=", ast.NotEq), "le": ("<=", ast.LtE), "lt": ("<", ast.Lt),
    "ge": (">=", ast.GtE), "gt": (">", ast.Gt), "and_": ("and", ast.And), "or_": ("or", ast.Or),
}  # fmt: skip
_SYNTAX_NAMES = {syntax: name for name, (_, syntax) in _INFIX.items()}
_SYNTAX_NAMES |= {ast.Not: "sym_not", ast.USub: "neg"}
_ARRAY_OPERATIONS: dict[str, Callable[..., Any]] = {
    "sym_max": numpy.maximum,
    "sym_min": numpy.minimum,
    "sym_not": numpy.logical_not,
    "sym_sqrt": numpy.sqrt,
    "sym_float": numpy.positive,
    "and_": numpy.logical_and,
    "or_": numpy.logical_or,
    **{name: getattr(numpy, name) for name in ("floor", "ceil", "trunc")},
    # Generated code takes a divisor of zero for one.
    "floordiv": lambda left, right: left // numpy.where(right == 0, 1, right),
}


def _evaluate(formula: Formula, values: Any, find: Callable[[str], Any]) -> Any:
    if not isinstance(formula, tuple):
        return values[formula[0]] if isinstance(formula, list) else formula
    operands = [_evaluate(operand, values, find) for operand in formula[1:]]
    is_unary = formula[0] not in (*_INFIX, "sym_max", "sym_min")
    operation = find(formula[0])
    return operation(*operands) if is_unary else functools.reduce(operation, operands)


def evaluate_formula(formula: Formula, values: Sequence[Any]) -> Any:
    """Evaluates `formula` where its variables have `values`, which are integers or `SymInt`s."""

    def find_operation(name: str) -> Any:
        module = torch if name.startswith("sym_") else operator if hasattr(operator, name) else math
        return getattr(module, name)

    return _evaluate(formula, values, find_operation)


def evaluate_at_points(formula: Formula, points: numpy.ndarray[Any, Any]) -> Any:
    """Evaluates `formula` at each row of `points`, in float64."""
    with numpy.errstate(all="ignore"):
        values = _evaluate(
            formula, points.T, lambda name: _ARRAY_OPERATIONS.get(name) or getattr(operator, name)
        )
    return numpy.broadcast_to(values, len(points))


def join_conditions(conditions: Iterable[Formula]) -> Formula:
    return ("and_", True, *conditions)


def substitute_variables(formula: Formula, values: Sequence[Formula]) -> Formula:
    return _evaluate(formula, values, lambda name: lambda *operands: (name, *operands))  # type: ignore[no-any-return]


def walk_leaves(formula: Formula) -> Iterator[Any]:
    """Yields the constants and variables of `formula`."""
    if isinstance(formula, tuple):
        for operand in formula[1:]:
            yield from walk_leaves(operand)
    else:
        yield formula


def get_variables(formula: Formula) -> set[int]:
    return {leaf[0] for leaf in walk_leaves(formula) if isinstance(leaf, list)}


def format_formula(formula: Formula, names: Sequence[str], is_operand: bool = False) -> str:
    """Prints `formula` as Python, with `names` for its variables."""
    if not isinstance(formula, tuple):
        return names[formula[0]] if isinstance(formula, list) else str(formula)
    name, *operands = formula
    texts = [format_formula(item, names, True) for item in operands if item is not True]
    if name not in _INFIX:
        return f"{name.removeprefix('sym_')}({', '.join(texts)})"
    text = f" {_INFIX[name][0]} ".join(texts) or "True"
    return f"({text})" if is_operand and len(texts) > 1 else text


def parse_formula(source: str, resolve: Callable[[ast.expr], Formula]) -> Formula:
    """Parses the Python expression `source`. `resolve` converts its subscripts and attributes."""

    def convert(node: ast.expr) -> Formula:
        match node:
            case ast.Constant(int() | float() as value):
                return value
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _SYNTAX_NAMES
            ):
                return (_SYNTAX_NAMES[type(op)], convert(left), convert(right))
            case ast.Compare(left, ops, operands) if len(ops) > 1:
                links = zip([left, *operands], ops, operands, strict=False)
                return ("and_", *(convert(ast.Compare(a, [op], [b])) for a, op, b in links))
            case ast.BoolOp(op, operands):
                return (_SYNTAX_NAMES[type(op)], *map(convert, operands))
            case ast.UnaryOp(op, operand) if type(op) in _SYNTAX_NAMES:
                return (_SYNTAX_NAMES[type(op)], convert(operand))
            case ast.Call(function, operands):
                name = ast.unparse(function).rpartition(".")[2].lstrip("_").removeprefix("sym_")
                if known := {name, f"sym_{name}"} & _ARRAY_OPERATIONS.keys():
                    return (known.pop(), *map(convert, operands))
            case ast.Subscript() | ast.Attribute():
                return resolve(node)
        raise SaveError(f"a saved program cannot evaluate {ast.unparse(node)} in {source}")

    return convert(ast.parse(source, mode="eval").body)
