"""Graph nodes with operators, broadcasting and views, so that lowerings read like formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from spotweld.graph import views
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import DType, Number, bool_, float64, int64
from spotweld.graph.nodes import Failure, Node
from spotweld.index.algebra import maximum, minimum
from spotweld.index.expr import Expr, Index, Indices, hint, make_lookup, multiply_indices
from spotweld.index.shapes import estimate_volume, get_axes, get_extents, get_free_axes

Scalar: TypeAlias = "Number | Expr"
Operand: TypeAlias = "Value | Scalar"
# Where to read along one dimension: an expression in the result's axes, or checked int64 data.
Position: TypeAlias = "Value | Index"

# Arithmetic on bool maps to logical ops.
_LOGICAL = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


class NotLoweredError(Exception):
    """This call of an op falls back to ATen. The message tells users why."""


def broadcast_shapes(*shapes: Indices) -> Indices:
    rank = max(map(len, shapes))
    result: list[Index] = [1] * rank
    for shape in shapes:
        for dimension, size in enumerate(shape, rank - len(shape)):
            known = result[dimension]
            if size != 1 and size != known and hint(known) == 1:
                result[dimension] = maximum(known, size) if hint(size) == 1 else size
    return tuple(result)


def resolve_op_name(name: str, dtype: DType) -> str:
    return _LOGICAL.get(name, name) if dtype is bool_ else name


class Value:
    """An array with no layout. In arithmetic, the other operand is converted to its dtype."""

    __slots__ = ("builder", "is_number", "node")

    def __init__(self, builder: Builder, node: Node, is_number: bool = False):
        self.builder, self.node = builder, node
        self.is_number = is_number  # A Python scalar, which never determines a dtype.

    @classmethod
    def from_operand(cls, builder: Builder, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Expr):
            return cls(builder, builder.iota(operand), is_number=True)
        dtype = {bool: bool_, int: int64, float: float64}[type(operand)]
        return cls(builder, builder.constant(operand, dtype), is_number=True)

    @property
    def shape(self) -> Indices:
        return self.node.shape

    @property
    def rank(self) -> int:
        return len(self.node.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def wrap(self, node: Node) -> Value:
        return Value(self.builder, node)

    def normalize_dim(self, dim: int) -> int:
        """Returns `dim`, which may count from the end, as a non-negative index."""
        return dim % max(self.rank, 1)

    def count(self, dimensions: Sequence[int]) -> Index:
        return multiply_indices(self.shape[dimension] for dimension in dimensions)

    def cast(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        return Value(self.builder, self.builder.cast(self.node, dtype), self.is_number)

    def widen(self) -> Value:
        return self.cast(self.dtype.computed_as)

    def create_like(self, operand: Operand, shape: Indices | None = None) -> Value:
        """Converts `operand` to this value's dtype and to `shape`, by default this value's."""
        return self.wrap(self._convert_operand(operand, self.shape if shape is None else shape))

    def _convert_operand(self, operand: Operand, shape: Indices) -> Node:
        if isinstance(operand, Value | Expr):
            return Value.from_operand(self.builder, operand).cast(self.dtype).broadcast(shape).node
        return self.builder.constant(operand, self.dtype, shape)

    def iota(self, expression: Index, shape: Indices) -> Value:
        return self.wrap(self.builder.iota(expression, shape))

    def guard(self, expression: Index, shape: Indices) -> Value:
        return self.wrap(self.builder.guard(expression, shape))

    def apply(self, name: str, *others: Operand) -> Value:
        return _map(name, (self, *others))

    def where(self, if_true: Operand, if_false: Operand) -> Value:
        return _map("where", (if_true, if_false), self)

    def require(self, value: Value, safe_value: Operand, failure: Failure) -> Value:
        return _map("require", (value, safe_value), self, failure)

    def require_index(self, index: Value, size: Value | Index, failure: Failure) -> Value:
        return _map("require_index", (index, size), self, failure)

    def __bool__(self) -> bool:
        raise NotLoweredError("an argument that selects the formula is not known until run time")

    def __add__(self, other: Operand) -> Value:
        return _map("add", (self, other))

    def __sub__(self, other: Operand) -> Value:
        return _map("sub", (self, other))

    def __mul__(self, other: Operand) -> Value:
        return _map("mul", (self, other))

    def __truediv__(self, other: Operand) -> Value:
        return _map("div", (self, other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Scalar) -> Value:
        return _map("sub", (other, self))

    def __rtruediv__(self, other: Scalar) -> Value:
        return _map("div", (other, self))

    def __neg__(self) -> Value:
        return _map("neg", (self,))

    def __abs__(self) -> Value:
        return _map("abs", (self,))

    def __and__(self, other: Operand) -> Value:
        return _map("and", (self, other))

    def __or__(self, other: Operand) -> Value:
        return _map("or", (self, other))

    def __xor__(self, other: Operand) -> Value:
        return _map("xor", (self, other))

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return _map("lt", (self, other))

    def __le__(self, other: Operand) -> Value:
        return _map("le", (self, other))

    def __gt__(self, other: Operand) -> Value:
        return _map("lt", (other, self))

    def __ge__(self, other: Operand) -> Value:
        return _map("le", (other, self))

    def eq(self, other: Operand) -> Value:
        return _map("eq", (self, other))

    def ne(self, other: Operand) -> Value:
        return _map("ne", (self, other))

    def is_nan(self) -> Value:
        return self.ne(self)

    def is_infinite(self) -> Value:
        return abs(self).eq(math.inf)

    def is_finite(self) -> Value:
        return abs(self) < math.inf

    def fma(self, factor: Operand, addend: Operand) -> Value:
        if not self.dtype.is_float:
            return self * factor + addend
        return _map("fma", (self, factor, addend))

    def maximum(self, other: Operand) -> Value:
        # With a constant first, the NaN check costs no instruction on x86.
        return _map("maximum", (other, self) if is_scalar_operand(other) else (self, other))

    def minimum(self, other: Operand) -> Value:
        return _map("minimum", (other, self) if is_scalar_operand(other) else (self, other))

    def exp(self) -> Value:
        return _map("exp", (self,))

    def log(self) -> Value:
        return _map("log", (self,))

    def sqrt(self) -> Value:
        return _map("sqrt", (self,))

    def broadcast(self, shape: Indices) -> Value:
        if shape == self.shape:
            return self
        axes = get_axes(shape)[len(shape) - self.rank :]
        targets = shape[len(shape) - self.rank :]
        # Sizes with different expressions are either equal or, for this example, 1.
        index = [
            minimum(axis, size - 1) if size != target and hint(size) == 1 else axis
            for axis, size, target in zip(axes, self.shape, targets, strict=True)
        ]
        return self.read_at(shape, index)

    def reshape(self, shape: Indices) -> Value:
        if shape == self.shape:
            return self
        return self.wrap(views.reshape(self.builder, self.node, shape))

    def flatten(self) -> Value:
        return self.reshape((multiply_indices(self.shape),))

    def permute(self, order: Sequence[int]) -> Value:
        return self.wrap(views.permute(self.builder, self.node, order))

    def transpose(self) -> Value:
        """Swaps the last two dimensions."""
        return self.permute([*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def narrow(self, dimension: int, start: Index, length: Index, step: Index = 1) -> Value:
        return self.wrap(views.narrow(self.builder, self.node, dimension, start, length, step))

    def select(self, dimension: int, position: Index) -> Value:
        return self.wrap(views.select(self.builder, self.node, dimension, position))

    def take_first(self, dimensions: Sequence[int]) -> Value:
        """Returns the first element along `dimensions`, which keep size 1 even if empty."""
        shape = tuple(1 if n in dimensions else size for n, size in enumerate(self.shape))
        return self.read_at(shape, get_axes(shape), guarded=True)

    def expand_rank(self, first: int, rank: int) -> Value:
        """Adds dimensions of size 1 up to `rank`, so that the existing ones start at `first`."""
        return self.reshape((1,) * first + self.shape + (1,) * (rank - first - self.rank))

    def read_at(
        self, shape: Indices, positions: Sequence[Position], guarded: bool = False
    ) -> Value:
        index, lookups = self._resolve_positions(shape, positions)
        return self.wrap(self.builder.reindex(self.node, shape, index, guarded, lookups))

    def read_at_or(
        self, shape: Indices, index: Sequence[Index], fill: Operand, also: Sequence[Index] = ()
    ) -> Value:
        """Reads at `index`. Gives `fill` if that is out of bounds or any of `also` is negative."""
        otherwise = self._convert_operand(fill, shape)
        return self.wrap(views.read_or(self.builder, self.node, tuple(index), otherwise, also))

    def scatter(
        self,
        updates: Value,
        positions: Sequence[Position],
        combine: str | None = None,
        mask: Value | None = None,
    ) -> Value:
        base = self.widen() if combine else self
        index, lookups = self._resolve_positions(updates.shape, positions)
        colliding = [axis for axis in get_free_axes(get_axes(updates.shape)) if axis not in index]
        if (
            any(index_node.device.startswith("cuda") for index_node in lookups)
            and estimate_volume(get_extents(colliding)) > 2048
        ):
            raise NotLoweredError(
                f"eager's atomics are faster for a GPU scatter of shape {updates.shape}"
            )
        node = self.builder.scatter(
            base.node,
            updates.cast(base.dtype).node,
            index,
            lookups,
            combine and resolve_op_name(combine, self.dtype),
            None if mask is None else mask.broadcast(updates.shape).node,
        )
        return self.wrap(node).cast(self.dtype)

    def _resolve_positions(
        self, shape: Indices, positions: Sequence[Position]
    ) -> tuple[Indices, list[Node]]:
        index: list[Index] = []
        lookups: list[Node] = []
        for position, extent in zip(positions, self.shape, strict=True):
            if isinstance(position, Value):
                index.append(make_lookup(len(lookups), extent))
                lookups.append(position.broadcast(shape).node)
            else:
                index.append(position)
        return tuple(index), lookups

    def reduce(self, name: str, dimensions: Sequence[int]) -> Value:
        """Applies the reduction `name` over `dimensions`, which are kept with size 1."""
        node = self.builder.reduce(resolve_op_name(name, self.dtype), self.node, dimensions)
        shape = tuple(1 if n in dimensions else size for n, size in enumerate(self.shape))
        axes = [axis for n, axis in enumerate(get_axes(shape)) if n not in dimensions]
        return self.wrap(node).read_at(shape, axes)

    def sum(self, dimensions: Sequence[int]) -> Value:
        return self.reduce("add", dimensions)

    def mean(self, dimensions: Sequence[int]) -> Value:
        return self.sum(dimensions) / self.count(dimensions)

    def scan(self, name: str, dimension: int) -> Value:
        if not self.shape:
            return self
        return self.wrap(self.builder.scan(resolve_op_name(name, self.dtype), self.node, dimension))


class HostScalar(Value):
    """A 0-d CPU tensor in an op on a GPU. It promotes as a tensor, but is rounded as a number."""

    __slots__ = ()


def is_scalar_operand(operand: Operand) -> bool:
    return not isinstance(operand, Value) or operand.is_number or isinstance(operand, HostScalar)


def _map(
    name: str,
    operands: Sequence[Operand],
    condition: Value | None = None,
    failure: Failure | None = None,
) -> Value:
    values = [operand for operand in operands if isinstance(operand, Value)]
    reference = next((value for value in values if not value.is_number), None)
    if reference is None:
        # Numbers alone are combined as Python would: in float64, unless all are integers.
        fractional = any(isinstance(operand, float) for operand in operands) or name == "div"
        reference = max(values, key=lambda value: value.dtype.is_float)
        reference = reference.cast(float64) if fractional else reference
    leading = [] if condition is None else [condition]
    shape = broadcast_shapes(*(value.shape for value in leading + values))
    nodes = [value.broadcast(shape).node for value in leading]
    nodes += [reference._convert_operand(operand, shape) for operand in operands]
    node = reference.builder.map(resolve_op_name(name, reference.dtype), *nodes, failure=failure)
    return Value(reference.builder, node, reference.is_number and condition is None)


def concatenate(operands: Sequence[Value], dimension: int) -> Value:
    first = operands[0]
    before, after = first.shape[:dimension], first.shape[dimension + 1 :]
    nodes = [
        operand.broadcast((*before, operand.shape[dimension], *after)).node for operand in operands
    ]
    return first.wrap(first.builder.concat(nodes, dimension))
