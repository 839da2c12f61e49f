"""The table of folds, which reductions, scans and scatters apply.

A fold carries one value from element to element, or several. With one, the pointwise op of the same
name combines two of them. With several, codegen/folds.py has a function that merges two states.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

from spotweld.graph.dtypes import DType, Number

Element = TypeVar("Element")


@dataclass(frozen=True)
class Reducer:
    name: str
    # The result of folding no elements.
    identity: Callable[[DType], Number]
    # Other folds whose running values it carries ahead of its own, as argmax carries the maximum.
    # It takes one operand for each value, and the nth value is a fold of the first n operands.
    companions: tuple[str, ...] = ()
    # Whether its last operand is each element's row-major position among the folded dimensions.
    takes_position: bool = False
    # Whether one NaN among the elements certainly makes the result NaN.
    keeps_nan: bool = False
    # The cheaper fold that gives the same result unless an element is NaN.
    without_nan_check: str = ""
    # Whether the result is one of the elements, so that their order decides a tie of 0.0 and -0.0.
    selects: bool = False
    # Whether rounding errors add up, so that a long float32 fold is better done in float64.
    is_sum: bool = False
    # Whether another order of the elements could overflow where eager's order does not.
    overflows_by_order: bool = False

    @property
    def carried(self) -> tuple[str, ...]:
        """The fold behind each value that it carries. The last is its result."""
        return *self.companions, self.name

    @property
    def is_pointwise(self) -> bool:
        """Whether the pointwise op of the same name combines two partial results."""
        return not self.companions


def _get_zero(dtype: DType) -> Number:
    return dtype.round(False)


def _get_one(dtype: DType) -> Number:
    return dtype.round(True)


def _make_extremum_reducers(
    name: str, position: str, identity: Callable[[DType], Number]
) -> list[Reducer]:
    quick = f"quick_{name}"
    return [
        Reducer(name, identity, keeps_nan=True, without_nan_check=quick, selects=True),
        Reducer(quick, identity, selects=True),
        # If no element beats the identity, all are equal to it, and the first is at position 0.
        Reducer(position, _get_zero, companions=(name,), takes_position=True),
    ]


_ROWS = [
    Reducer("add", _get_zero, keeps_nan=True, is_sum=True),
    Reducer("mul", _get_one, keeps_nan=True, overflows_by_order=True),
    Reducer("logaddexp", attrgetter("lowest"), keeps_nan=True),
    Reducer("and", _get_one),
    Reducer("or", _get_zero),
    *_make_extremum_reducers("maximum", "argmax", attrgetter("lowest")),
    *_make_extremum_reducers("minimum", "argmin", attrgetter("highest")),
]

FOLDS = {row.name: row for row in _ROWS}


def get_identity(name: str, dtype: DType) -> Number:
    return FOLDS[name].identity(dtype)


def unroll_fold(
    name: str,
    elements: Sequence[Element],
    dtype: DType,
    apply: Callable[[str, Element, Element], Element],
    constant: Callable[[Number, DType], Element],
) -> Element:
    """Folds `elements`, which are nodes or terms, into a chain of ops that `apply` builds."""
    # A sum starts from +0.0, which clears the sign of a -0.0. Other identities change nothing.
    if FOLDS[name].is_sum or not elements:
        elements = [constant(get_identity(name, dtype), dtype), *elements]
    result = elements[0]
    for element in elements[1:]:
        result = apply(name, element, result)
    return result
