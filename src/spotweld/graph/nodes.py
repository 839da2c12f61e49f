"""The graph: values in SSA form, each defined by one of a few primitives.

Most nodes are mathematical arrays with no layout. Those whose op has `strides` are in memory.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from spotweld.graph.dtypes import DType, Number
from spotweld.index.expr import Index, Indices, Symbol


class Failure(NamedTuple):
    """The exception that a failed check raises."""

    kind: type[Exception]
    # For `require_index` it may name the `{size}` and the `{index}`. If the size had been added to
    # a negative index, `{unwrapped}` is the index as it was given.
    message: str


class Input(NamedTuple):
    """A tensor that the caller passes, as argument `number`."""

    number: int
    strides: Indices
    is_finite: bool = False  # A saved program can establish this for a weight.


class Constant(NamedTuple):
    """The same `value` in every element. Its text distinguishes 0.0 from -0.0."""

    value: Number
    literal_text: str


class Iota(NamedTuple):
    """An expression in the node's own axes: its value as int64, or as bool whether it is >= 0."""

    expression: Index


class Map(NamedTuple):
    """A row of the pointwise table, applied to operands of the node's own shape."""

    name: str
    failure: Failure | None = None


class Reduce(NamedTuple):
    """Drops dimensions by folding them with a row of the table of folds.

    Argmax and argmin give the first row-major position among the dropped dimensions; NaN wins.
    """

    name: str
    dimensions: tuple[int, ...]


class Role(enum.Enum):
    """A dimension's role in a matmul: batch, first operand only, second operand only, or summed."""

    BATCH = "b"
    ROW = "m"
    COLUMN = "n"
    DEPTH = "k"

    def __repr__(self) -> str:
        return self.value


class Product(NamedTuple):
    """Multiplies two operands of one shape, and sums over the depth dimensions, which it drops.

    The first operand does not vary along the columns, nor the second along the rows. Both convert
    exactly to the node's dtype, in which the sum is taken in any order, with FMA. An int32 product
    has operands of int8, and an even depth.
    """

    roles: tuple[Role, ...]
    # Whether a term may be skipped where the first operand is known to be zero, as eager's causal
    # attention does, although the second operand could be infinite there.
    skips_zeros: bool = False
    # Whether it is a convolution with 3 by 3 windows, which may be done by Winograd's method.
    has_windows: bool = False

    @property
    def dimensions(self) -> tuple[int, ...]:
        return tuple(dimension for dimension, role in enumerate(self.roles) if role is Role.DEPTH)


class Scan(NamedTuple):
    """An inclusive running fold, by a row of the table of folds that carries one value."""

    name: str
    dimension: int


class Sort(NamedTuple):
    """The smallest integers along the last dimension in sorted order, or their source indices.

    The last size of the node is the number of results, which start after the first `skipped`. The
    sort is stable.
    """

    gives_positions: bool
    has_signed_zero: bool  # Whether -1 counts as equal to 0, as the key of -0.0 does.
    skipped: Index = 0


class Reindex(NamedTuple):
    """Reads the first operand at `source_index`, which is in terms of the node's own axes.

    Lookup number n stands for operand n + 1, which has the node's shape. If `guarded`, the index
    may be out of bounds: such an element has an unspecified value, and reading it is harmless.
    """

    source_index: Indices
    guarded: bool = False


class Concat(NamedTuple):
    """The operands, joined along a dimension."""

    dimension: int


class Scatter(NamedTuple):
    """A copy of `base` with `updates` written at `target_index` where `mask` holds, in order.

    The operands are (base, updates, mask, *lookups), all but the first of one shape, whose axes
    the index uses. `combine` is a pointwise op of the old and new value, or None to overwrite.
    """

    target_index: Indices
    combine: str | None = None


class Update(NamedTuple):
    """A Scatter that overwrites the memory of its base, after all reads of the old value."""

    strides: Indices
    scatter: Scatter


class Materialize(NamedTuple):
    """A new tensor that holds the operand."""

    strides: Indices
    # No pass removes, shares or elides it: its operand has a check, or a call writes to it.
    is_pinned: bool = False


class View(NamedTuple):
    """Another tensor on the memory of the operand, `offset` elements past its start.

    An opaque operand is a complex input, and the view is all of its real pairs.
    """

    strides: Indices
    offset: Index


class Store(NamedTuple):
    """Overwrites the first operand, an input, with the second, after all reads of its old value."""


class Operand(NamedTuple):
    """A reference to operand `number` of the node, among the arguments of a call."""

    number: int


class CallKind(enum.Enum):
    """Why something is a call rather than part of a kernel. The values are sentences for users."""

    BOOKKEEPING = ""  # Such as unpacking a tuple, or arithmetic on sizes.
    PRODUCT = "a matrix product"
    CONVOLUTION = "a convolution"
    ATTENTION = "attention"
    SORT = "a sorting algorithm"
    DRAW = "a random draw, which must give eager's numbers"
    CONTROL_FLOW = "control flow"
    FOREIGN = "not an ATen op"
    UNLOWERED = "no lowering"
    REQUESTED = "it is listed in the option library_ops"
    FAILED = "its lowering failed"


class NativeOp(enum.Enum):
    """A call that a saved program makes in generated code."""

    ALIAS = enum.auto()
    AS_COMPLEX = enum.auto()
    AS_PAIRS = enum.auto()
    ASSERT = enum.auto()
    CHECK_RANGE = enum.auto()
    COND = enum.auto()
    GET_ITEM = enum.auto()
    READ_SCALAR = enum.auto()
    SUBGRAPH = enum.auto()
    WHILE_LOOP = enum.auto()


class ScalarOp(NamedTuple):
    """Python scalar arithmetic. `name` is a key of `OPERATIONS` in the saved program's writer."""

    name: str


class Call(NamedTuple):
    """A call to Python, made in program order, on operands that are in memory.

    The arguments may nest lists, tuples and dicts, and hold Operands, sizes and Graphs. A nested
    graph is passed as a function; all that it uses comes through its own inputs.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    strides: Indices = ()
    kind: CallKind = CallKind.BOOKKEEPING
    # Whether the result may share memory with an operand.
    aliases: bool = False
    # Whether the result is certainly new memory that nothing else holds, and so may be reused.
    is_new: bool = False
    # Whether it must run even if its result is unused, since it may advance a random number
    # generator, mutate or raise.
    has_effects: bool = False
    # The reason that a lowering gave for rejecting this use of its op.
    refusal: str = ""
    # What generated code runs instead of calling `target`, if it can.
    native_op: NativeOp | ScalarOp | None = None

    @property
    def is_library_call(self) -> bool:
        return self.kind is not CallKind.BOOKKEEPING

    @property
    def reason(self) -> str:
        """The user-facing reason why the call is not fused."""
        return self.refusal or self.kind.value


class Bind(NamedTuple):
    """Gives a symbol the value of an integer operand, or of a tensor's size or stride."""

    symbol: Symbol
    attribute: str = ""
    dimension: int = 0
    divisor: int = 1  # The symbol is that value divided by `divisor`, with no remainder.


InMemory = Input | Materialize | View | Update | Call
Primitive = (
    InMemory
    | Constant
    | Iota
    | Map
    | Reduce
    | Product
    | Scan
    | Sort
    | Reindex
    | Concat
    | Scatter
    | Store
    | Bind
)


class Origin(NamedTuple):
    """The ATen op and the user's line that a node came from."""

    op: str = ""
    file: str = ""
    line: int = 0
    name: str = ""  # Of the FX node, which tells two uses of one op apart.


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One value of the graph: a primitive applied to operands."""

    op: Primitive
    operands: tuple[Node, ...]
    shape: Indices
    dtype: DType
    device: str  # Empty if it is computed from constants alone, and so suits any device.
    origin: Origin

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


@dataclass(eq=False)
class Graph:
    """`nodes` is in program order. An output is a node in memory, a size or a Python constant."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Any]
