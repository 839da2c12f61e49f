"""Terms: scalar expressions in a kernel's axes. Equal terms are one object."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spotweld.graph.dtypes import DType, Number, bool_
from spotweld.graph.folds import FOLDS, Reducer
from spotweld.graph.identities import (
    find_unchanged_operand,
    get_constant_value,
    infer_result_dtype,
    try_fold_constants,
)
from spotweld.graph.nodes import Constant, Failure, Iota, Map, Node
from spotweld.graph.pointwise import POINTWISE
from spotweld.index.algebra import has_known_sign, is_nonnegative
from spotweld.index.expr import Axis, Index, Indices, multiply_indices
from spotweld.index.shapes import get_free_axes

NO_AXES: frozenset[Axis] = frozenset()


@dataclass(eq=False)
class Buffer:
    dtype: DType
    # The node of the graph whose memory this is. Without one, `count` elements are allocated.
    tensor: Node | None = None
    count: Index = 0
    # Scratch holds one row between sweeps, and is private to a thread.
    is_scratch: bool = False
    is_finite: bool = False  # Whether it is known to hold neither NaN nor an infinity.

    @property
    def elements(self) -> Index:
        return multiply_indices(self.tensor.shape) if self.tensor else self.count


class Load(NamedTuple):
    """An element in memory. Lookup n refers to operand n of the term.

    An operand after the lookups is the sort that writes the element.
    """

    buffer: Buffer
    offset: Index
    # If any of these is negative the element does not exist, and its value is unspecified.
    margins: Indices = ()
    # The axes along which the element is rewritten in place, as an accumulator or scratch is. They
    # keep its load from being hoisted out of those loops.
    during: Indices = ()


class Fold(NamedTuple):
    """A reduction over some axes, or a scan along one, with an operand for each value carried."""

    name: str
    over: frozenset[Axis]
    is_running: bool = False
    # Whether it is a matmul (a sum of products of two operands), and that matmul's attributes.
    is_product: bool = False
    skips_zeros: bool = False
    has_windows: bool = False
    narrow: DType | None = None  # The dtype of both operands before widening.

    @property
    def row(self) -> Reducer:
        return FOLDS[self.name]


@dataclass(slots=True, eq=False, repr=False)
class Term:
    """One scalar operation. The emitter decides whether it becomes a scalar or a vector."""

    op: Constant | Iota | Map | Load | Fold
    operands: tuple[Term, ...]
    dtype: DType
    axes: frozenset[Axis]  # The axes that its value depends on.

    @property
    def cost(self) -> int:
        """The approximate instruction count."""
        if isinstance(self.op, Map):
            rounds = self.op.name == "cast" and self.dtype.computed_as is not self.dtype
            return POINTWISE[self.op.name].cost + 3 * rounds
        return int(not isinstance(self.op, Constant))

    @property
    def access(self) -> Load:
        assert isinstance(self.op, Load)
        return self.op

    @property
    def fold(self) -> Fold:
        assert isinstance(self.op, Fold)
        return self.op


class Terms:
    """Builds terms, interning equal ones and folding what known index ranges determine."""

    def __init__(self) -> None:
        self._interned: dict[object, Term] = {}

    def _add(
        self,
        op: Constant | Iota | Map | Load | Fold,
        operands: Sequence[Term],
        dtype: DType,
        axes: frozenset[Axis],
    ) -> Term:
        term = Term(op, tuple(operands), dtype, axes)
        return self._interned.setdefault((type(op), op, term.operands, dtype, axes), term)

    def make_constant(self, number: Number, dtype: DType) -> Term:
        value = dtype.round(number)
        term = Term(Constant(value, repr(value)), (), dtype, NO_AXES)
        return self._interned.setdefault((repr(value), dtype), term)

    def make_iota(self, expression: Index, dtype: DType, lookups: Sequence[Term] = ()) -> Term:
        """The value of an index expression; as bool, whether it is at least zero."""
        if dtype is bool_ and has_known_sign(expression):
            return self.make_constant(is_nonnegative(expression), dtype)
        if isinstance(expression, int):
            return self.make_constant(expression, dtype)
        return self._add(Iota(expression), lookups, dtype, _collect_axes((expression,), lookups))

    def map(
        self, name: str, *operands: Term, dtype: DType | None = None, failure: Failure | None = None
    ) -> Term:
        dtype = dtype or infer_result_dtype(name, operands)
        if (number := try_fold_constants(name, operands, dtype)) is not None:
            return self.make_constant(number, dtype)
        if name in ("maximum", "minimum") and get_constant_value(operands[1]):
            # With the constant first, the native min or max instruction already propagates NaN.
            operands = operands[::-1]
        same = find_unchanged_operand(name, operands, dtype)
        return same or self._add(Map(name, failure), operands, dtype, _collect_axes((), operands))

    def load(self, access: Load, lookups: Sequence[Term] = ()) -> Term:
        if access.margins:
            if any(is_nonnegative(-1 - margin) for margin in access.margins):
                return self.make_constant(0, access.buffer.dtype)
            unproven = [margin for margin in access.margins if not is_nonnegative(margin)]
            access = access._replace(margins=tuple(dict.fromkeys(unproven)))
        axes = _collect_axes((access.offset, *access.margins, *access.during), lookups)
        return self._add(access, lookups, access.buffer.dtype, axes)

    def fold(self, op: Fold, operands: Sequence[Term], result_axes: Iterable[Axis]) -> Term:
        axes = frozenset(result_axes) | (op.over if op.is_running else NO_AXES)
        return self._add(op, operands, operands[-1].dtype, axes)


def _collect_axes(indices: Indices, operands: Sequence[Term]) -> frozenset[Axis]:
    axes = frozenset(get_free_axes(indices)) if indices else NO_AXES
    for operand in operands:
        if not operand.axes <= axes:
            axes = axes | operand.axes if axes else operand.axes
    return axes


def is_product(term: Term) -> bool:
    return isinstance(term.op, Fold) and term.op.is_product


def is_sort(term: Term) -> bool:
    """Returns whether `term` is a sort (see sorting.py), which has no `FOLDS` entry or value."""
    return isinstance(term.op, Fold) and term.op.name == "sort"


def get_operands(term: Term) -> Sequence[Term]:
    return term.operands


def walk(
    roots: Iterable[Term],
    known: Container[Term] = (),
    below: Callable[[Term], Sequence[Term]] = get_operands,
) -> Iterator[Term]:
    """Yields each dependency of `roots` that is not in `known`, once, in postorder."""
    seen: set[Term] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            yield term
        elif term not in seen and term not in known:
            seen.add(term)
            pending.append((term, True))
            pending += [(operand, False) for operand in reversed(below(term))]


def sort_by_first_use(terms: Sequence[Term]) -> list[Term]:
    """Reorders `terms`, a postorder, so that the deepest operand of each term comes first.

    A chain of multiply-adds then loads each factor just before its use, and not all at the start.
    """
    depths: dict[Term, int] = {}
    for term in terms:
        depths[term] = 1 + max((depths.get(operand, 0) for operand in term.operands), default=0)

    def sort_operands_by_depth(term: Term) -> list[Term]:
        return sorted(
            (operand for operand in term.operands if operand in depths),
            key=lambda operand: -depths[operand],
        )

    used = {operand for term in terms for operand in term.operands}
    return list(walk((term for term in terms if term not in used), below=sort_operands_by_depth))
