"""Interned integer polynomials, which serve as both sizes and indices.

Equal expressions are one object, so comparing and hashing cost nothing. A constant is a plain int.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

Index: TypeAlias = "int | Expr"
Indices: TypeAlias = "tuple[Index, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Polynomial: TypeAlias = "dict[Monomial, int]"
AnyExpr = TypeVar("AnyExpr", bound="Expr")

_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()
_serials = itertools.count()


class Expr:
    """A sum of integer multiples of products of atoms, with its numeric range."""

    __slots__ = ("__weakref__", "high", "hint", "is_size", "low", "terms", "variables")
    terms: Polynomial
    low: float
    high: float
    hint: int  # Its value for the example inputs. May guide cost, never legality.
    variables: frozenset[Variable]
    is_size: bool  # Whether it is fixed for a whole call, rather than varying in a loop.

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else sum_indices((self, other))

    def __mul__(self, other: Index) -> Index:
        if other == 1:
            return self
        result: Polynomial = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in get_terms(other).items():
                monomial = tuple(sorted(left + right, key=get_serial)) if right else left
                result[monomial] = result.get(monomial, 0) + left_factor * right_factor
        return make_polynomial(result)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __bool__(self) -> bool:
        raise TypeError(f"the truth value of {self} is not known at compile time")

    def __repr__(self) -> str:
        products = [
            "*".join([str(factor)] * (factor != 1) + sorted(map(repr, monomial)))
            for monomial, factor in self.terms.items()
            if monomial
        ]
        products.sort()
        products += [str(self.terms[()])] if () in self.terms else []
        return " + ".join(products).replace("+ -", "- ")


class Atom(Expr):
    """A factor of a monomial: a variable or an operation. `serial` defines their order."""

    __slots__ = ("serial",)
    serial: int

    def _describe(self, low: float, high: float, hint: int, is_size: bool) -> None:
        self.terms, self.serial = {(self,): 1}, next(_serials)
        self.low, self.high, self.hint, self.is_size = low, high, hint, is_size


class Variable(Atom):
    __slots__ = ("number",)
    number: int


class Symbol(Variable):
    """An integer that is known only when the program is called.

    If `is_unguarded`, as a value from data is, no guard relates it to other sizes.
    """

    __slots__ = ("is_unguarded",)

    def __init__(self, number: int, low: float, high: float, hint: int, is_unguarded: bool):
        self._describe(low, high, hint, is_size=True)
        self.is_unguarded = is_unguarded
        self.number, self.variables = number, frozenset((self,))

    def __repr__(self) -> str:
        return f"s{self.number}"


class Counter(Variable):
    """A value in range(extent)."""

    __slots__ = ("extent",)

    def __init__(self, number: int, extent: Index):
        self._describe(0, max(get_upper_bound(extent) - 1, 0), 0, is_size=False)
        self.number, self.extent, self.variables = number, extent, frozenset((self,))


class Axis(Counter):
    """A loop variable."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"i{self.number}"


class Lookup(Counter):
    """An index that comes from data, and has been checked against its extent."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"k{self.number}"


class Operation(Atom):
    """A floor division or remainder by a positive size, a minimum or a maximum."""

    __slots__ = ("left", "name", "right")

    def __init__(self, name: str, left: Index, right: Index):
        self.name, self.left, self.right = name, left, right
        self.variables = get_variables(left) | get_variables(right)
        fixed = all(isinstance(variable, Symbol) for variable in self.variables)
        example = EVALUATE[name](hint(left), hint(right))
        self._describe(*_compute_operation_range(name, left, right), example, fixed)

    def __repr__(self) -> str:
        if self.name in ("min", "max"):
            return f"{self.name}({self.left}, {self.right})"
        # Generated programs evaluate this text as Python, where a zero divisor must not raise.
        divisor = self.right if get_lower_bound(self.right) >= 1 else f"max({self.right}, 1)"
        return f"(({self.left}) {self.name} ({divisor}))"


# A divisor can be zero only where a tensor is empty, and then the result is never used.
EVALUATE: dict[str, Callable[[int, int], int]] = {
    "//": lambda left, right: left // max(right, 1),
    "%": lambda left, right: left % max(right, 1),
    "min": min,
    "max": max,
}


def _compute_operation_range(name: str, left: Index, right: Index) -> tuple[float, float]:
    if name in ("min", "max"):
        select = min if name == "min" else max
        return select(get_lower_bound(left), get_lower_bound(right)), select(
            get_upper_bound(left), get_upper_bound(right)
        )
    if name == "%":
        return 0, max(
            min(
                get_upper_bound(right) - 1,
                get_upper_bound(left) if get_lower_bound(left) >= 0 else math.inf,
            ),
            0,
        )
    quotients = [
        bound if math.isinf(bound) else bound // max(divisor, 1)
        for bound in (get_lower_bound(left), get_upper_bound(left))
        for divisor in (get_lower_bound(right), get_upper_bound(right))
    ]
    return min(quotients), max(quotients)


def intern(kind: Callable[..., AnyExpr], *fields: object) -> AnyExpr:
    key = (kind, *fields)
    expr: AnyExpr | None = _interned.get(key)
    if expr is None:
        expr = _interned[key] = kind(*fields)
    return expr


def make_symbol(
    number: int, low: float = 0, high: float = math.inf, hint: int = 64, is_unguarded: bool = False
) -> Symbol:
    return intern(Symbol, number, low, high, hint, is_unguarded)


def make_axis(number: int, extent: Index) -> Axis:
    return intern(Axis, number, extent)


def make_lookup(number: int, extent: Index) -> Lookup:
    return intern(Lookup, number, extent)


def make_polynomial(summands: Polynomial) -> Index:
    summands = {monomial: factor for monomial, factor in summands.items() if factor}
    if len(summands) <= 1:
        monomial, factor = next(iter(summands.items()), ((), 0))
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return intern(_build_sum, frozenset(summands.items()))


def _build_sum(summands: Iterable[tuple[Monomial, int]]) -> Expr:
    expr = Expr()
    expr.terms = dict(sorted(summands, key=get_term_key))
    expr.low = expr.high = expr.hint = 0
    expr.variables, expr.is_size = frozenset(), True
    for monomial, factor in expr.terms.items():
        lower_bound: float = factor
        upper_bound: float = factor
        for atom in monomial:
            corners = [
                a * b if a and b else 0
                for a in (lower_bound, upper_bound)
                for b in (atom.low, atom.high)
            ]
            lower_bound, upper_bound, factor = min(corners), max(corners), factor * atom.hint
            expr.variables |= atom.variables
            expr.is_size &= atom.is_size
        expr.low, expr.high, expr.hint = (
            expr.low + lower_bound,
            expr.high + upper_bound,
            expr.hint + factor,
        )
    return expr


def sum_indices(summands: Iterable[Index]) -> Index:
    result: Polynomial = {}
    for summand in summands:
        for monomial, factor in get_terms(summand).items():
            result[monomial] = result.get(monomial, 0) + factor
    return make_polynomial(result)


def multiply_indices(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def get_serial(atom: Atom) -> int:
    return atom.serial


def get_term_key(term: tuple[Monomial, int]) -> tuple[bool, list[int]]:
    return not term[0], [atom.serial for atom in term[0]]


def get_terms(index: Index) -> Polynomial:
    return {(): index} if isinstance(index, int) else index.terms


def get_constant_part(index: Index) -> int:
    return get_terms(index).get((), 0)


def get_lower_bound(index: Index) -> float:
    return index if isinstance(index, int) else index.low


def get_upper_bound(index: Index) -> float:
    return index if isinstance(index, int) else index.high


def hint(index: Index) -> int:
    return index if isinstance(index, int) else index.hint


def is_size(index: Index) -> bool:
    return isinstance(index, int) or index.is_size


def get_variables(index: Index) -> frozenset[Variable]:
    return frozenset() if isinstance(index, int) else index.variables
