"""Division, comparison and substitution of index expressions, simplified by their ranges."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import ParamSpec, TypeVar, cast

from spotweld.index.expr import (
    Atom,
    Counter,
    Expr,
    Index,
    Monomial,
    Operation,
    Polynomial,
    Variable,
    get_constant_part,
    get_lower_bound,
    get_terms,
    get_upper_bound,
    get_variables,
    hint,
    intern,
    is_size,
    make_polynomial,
    multiply_indices,
    sum_indices,
)

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")

_cache_clear_functions: list[Callable[[], None]] = []


def memoize(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Memoizes the pure `function` until the caches are cleared after each compiler stage.

    The cache has no size limit, since evictions would make each node of a large graph slower.
    """
    cached = functools.cache(function)
    _cache_clear_functions.append(cached.cache_clear)
    return cast(Callable[Parameters, Result], cached)


def clear_caches() -> None:
    for clear in _cache_clear_functions:
        clear()


def is_nonnegative(index: Index) -> bool:
    """Returns whether `index` is provably >= 0. False may only mean that no proof was found."""
    if get_lower_bound(index) >= 0:
        return True
    return get_upper_bound(index) >= 0 and _is_nonnegative_by_structure(index)


def has_known_sign(index: Index) -> bool:
    """Returns whether `index` is provably nonnegative or provably negative."""
    return is_nonnegative(index) or is_nonnegative(-1 - index)


def is_in_range(index: Index, extent: Index) -> bool:
    return is_nonnegative(index) and (
        get_upper_bound(index) < get_lower_bound(extent) or is_nonnegative(extent - 1 - index)
    )


@memoize
def _is_nonnegative_by_structure(index: Index) -> bool:
    lower_bound = _compute_bound(index, upper=False)
    if lower_bound is None or any(
        atom.low < 0 for monomial in get_terms(lower_bound) for atom in monomial
    ):
        return False
    # Rewrite each atom as its minimum plus an excess that is at least zero. The polynomial in those
    # excesses is nonnegative if none of its coefficients is negative.
    shifted = sum_indices(
        factor * multiply_indices(atom + int(atom.low) for atom in monomial)
        for monomial, factor in get_terms(lower_bound).items()
    )
    return all(factor >= 0 for factor in get_terms(shifted).values())


def _compute_bound(index: Index, upper: bool) -> Index | None:
    """Returns a size that bounds `index` from above if `upper`, and otherwise from below."""
    bounds: list[Index] = []
    for monomial, factor in get_terms(index).items():
        if len(monomial) > 1 and any(atom.low < 0 for atom in monomial):
            return None
        atom_bounds = [_compute_atom_bound(atom, upper == (factor > 0)) for atom in monomial]
        if None in atom_bounds:
            return None
        bounds.append(
            factor * multiply_indices(bound for bound in atom_bounds if bound is not None)
        )
    return sum_indices(bounds)


def _compute_atom_bound(atom: Atom, upper: bool) -> Index | None:
    if atom.is_size:
        return atom
    if isinstance(atom, Counter):
        return _compute_bound(atom.extent - 1, upper) if upper else 0
    assert isinstance(atom, Operation)
    if atom.name == "%":
        return atom.right - 1 if upper else 0
    if atom.name == "//":
        bound = _compute_bound(atom.left, upper)
        return None if bound is None else floor_divide(bound, atom.right)
    if (atom.name == "min") == upper and (is_size(atom.left) or is_size(atom.right)):
        return atom.left if is_size(atom.left) else atom.right
    left, right = _compute_bound(atom.left, upper), _compute_bound(atom.right, upper)
    return None if left is None or right is None else OPERATIONS[atom.name](left, right)


def divide_exactly(size: Index, divisor: Index) -> Index | None:
    """Returns `size / divisor` if it is a polynomial, and otherwise None."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    leading, leading_factor = max(get_terms(divisor).items(), key=_get_degree_key)
    quotient: Index = 0
    while size != 0:
        monomial, factor = max(get_terms(size).items(), key=_get_degree_key)
        remaining_atoms = list(monomial)
        for atom in leading:
            if atom not in remaining_atoms:
                return None
            remaining_atoms.remove(atom)
        if not leading_factor or factor % leading_factor:
            return None
        part = make_polynomial({tuple(remaining_atoms): factor // leading_factor})
        quotient, size = quotient + part, size - part * divisor
    return quotient


def _get_degree_key(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in term[0]]


@memoize
def get_coefficients(index: Index) -> dict[Monomial, Index]:
    """Maps each monomial of varying atoms in `index` to its size; `()` has the invariant part."""
    grouped: dict[Monomial, Polynomial] = {}
    for monomial, factor in get_terms(index).items():
        varying = tuple(atom for atom in monomial if not atom.is_size)
        fixed = tuple(atom for atom in monomial if atom.is_size)
        grouped.setdefault(varying, {})[fixed] = factor
    return {varying: make_polynomial(fixed) for varying, fixed in grouped.items()}


def _take_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Returns a quotient and remainder with `index == quotient * divisor + remainder`."""
    multiples: list[Index] = []
    for varying, size in get_coefficients(index).items():
        term_quotient = divide_exactly(size, divisor)
        if term_quotient is None and not varying:
            term_quotient = _choose_quotient(size, divisor)
        if term_quotient is not None:
            multiples.append(term_quotient * multiply_indices(varying))
    quotient = sum_indices(multiples)
    return quotient, index - quotient * divisor


def _choose_quotient(size: Index, divisor: Index) -> Index:
    """Returns a quotient that leaves a small remainder, where `divisor` does not divide `size`."""
    parts = [
        make_polynomial({monomial: factor})
        for monomial, factor in get_terms(size).items()
        if monomial
    ]
    part_quotients = [divide_exactly(part, divisor) for part in parts]
    next_quotient = divide_exactly(size + 1, divisor)
    if next_quotient is not None:
        return next_quotient - 1
    carried = get_constant_part(size) // divisor if isinstance(divisor, int) else 0
    return sum_indices(quotient for quotient in part_quotients if quotient is not None) + carried


def _find_common_factors(
    index: Index, divisor: Index
) -> Iterator[tuple[Index, Index, Index, Index]]:
    """Yields (factor, divisor / factor, upper, lower) with `index == factor * upper + lower`."""
    sizes = [size for varying, size in get_coefficients(index).items() if varying]
    if isinstance(divisor, int):
        sizes = [math.gcd(divisor, factor) for factor in get_terms(index).values()]
    for factor in sorted(dict.fromkeys(sizes), key=hint, reverse=True):
        cofactor = (
            divide_exactly(divisor, factor)
            if get_lower_bound(factor) >= 1 and factor != 1
            else None
        )
        if cofactor is not None:
            upper, lower = _take_multiples(index, factor)
            if is_in_range(lower, factor):
                yield factor, cofactor, upper, lower


@memoize
def floor_divide(index: Index, divisor: Index) -> Index:
    """Returns `index // divisor`, simplified. `divisor` must be a positive size."""
    if isinstance(index, int) and isinstance(divisor, int):
        return index // divisor
    quotient, remainder = _take_multiples(index, divisor)
    if remainder == 0 or is_in_range(remainder, divisor):
        return quotient
    if isinstance(remainder, Operation) and remainder.name == "//":
        return quotient + floor_divide(remainder.left, remainder.right * divisor)
    if isinstance(remainder, Operation) and remainder.name == "%":
        count = divide_exactly(remainder.right, divisor)
        if count is not None:
            return quotient + modulo(floor_divide(remainder.left, divisor), count)
    for _, cofactor, upper, _ in _find_common_factors(remainder, divisor):
        return quotient + floor_divide(upper, cofactor)
    return quotient + intern(Operation, "//", remainder, divisor)


@memoize
def modulo(index: Index, divisor: Index) -> Index:
    """Returns `index % divisor`, simplified. `divisor` must be a positive size."""
    if isinstance(index, int) and isinstance(divisor, int):
        return index % divisor
    _, remainder = _take_multiples(index, divisor)
    if remainder == 0 or is_in_range(remainder, divisor):
        return remainder
    if (
        isinstance(remainder, Operation)
        and remainder.name == "%"
        and _is_divisor(divisor, remainder.right)
    ):
        return modulo(remainder.left, divisor)
    for factor, cofactor, upper, lower in _find_common_factors(remainder, divisor):
        return factor * modulo(upper, cofactor) + lower
    return intern(Operation, "%", remainder, divisor)


def _is_divisor(divisor: Index, size: Index) -> bool:
    return divide_exactly(size, divisor) is not None


def ceiling_divide(size: Index, divisor: Index) -> Index:
    return floor_divide(size + divisor - 1, divisor)


def minimum(left: Index, right: Index) -> Index:
    if is_nonnegative(right - left):
        return left
    return (
        right
        if is_nonnegative(left - right)
        else intern(Operation, "min", *_sort_operands(left, right))
    )


def maximum(left: Index, right: Index) -> Index:
    if is_nonnegative(right - left):
        return right
    return (
        left
        if is_nonnegative(left - right)
        else intern(Operation, "max", *_sort_operands(left, right))
    )


def _sort_operands(left: Index, right: Index) -> list[Index]:
    return sorted((left, right), key=repr)


OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "//": floor_divide,
    "%": modulo,
    "min": minimum,
    "max": maximum,
}


def substitute(index: Index, values: Mapping[Variable, Index]) -> Index:
    """Replaces all variables of `values` in `index` simultaneously."""
    if isinstance(index, int):
        return index
    if isinstance(index, Variable):
        return values.get(index, index)
    bindings = tuple(
        (variable, values[variable]) for variable in index.variables if variable in values
    )
    return _substitute(index, bindings) if bindings else index


@memoize
def _substitute(index: Expr, pairs: tuple[tuple[Variable, Index], ...]) -> Index:
    values = dict(pairs)
    if isinstance(index, Operation):
        left, right = substitute(index.left, values), substitute(index.right, values)
        return OPERATIONS[index.name](left, right)
    summands = (
        factor * multiply_indices(substitute(atom, values) for atom in monomial)
        for monomial, factor in index.terms.items()
    )
    return simplify_divmod(sum_indices(summands))


def get_operations(index: Index) -> list[Operation]:
    """Returns the outermost divisions, remainders, minima and maxima in `index`."""
    return [
        atom for monomial in get_terms(index) for atom in monomial if isinstance(atom, Operation)
    ]


def simplify_divmod(index: Index) -> Index:
    """Rewrites d * (x // d) + x % d in `index` to x, which cancels a reshape."""
    operation_atoms = get_operations(index)
    for atom in operation_atoms if len(operation_atoms) > 1 else ():
        factor = get_coefficients(index).get((atom,))
        if atom.name == "%" and factor is not None:
            expanded = atom.left - atom.right * floor_divide(atom.left, atom.right)
            candidate = index + factor * (expanded - atom)
            if len(set(get_operations(candidate))) < len(set(operation_atoms)):
                return simplify_divmod(candidate)
    return index


@memoize
def get_stride(index: Index, variable: Variable) -> Index | None:
    """Returns the stride of `index` along `variable`, or None if the stride varies."""
    step: Index = 0
    for varying, size in get_coefficients(index).items():
        if varying == (variable,):
            step = size
        elif any(variable in get_variables(atom) for atom in varying):
            return None
    return step
