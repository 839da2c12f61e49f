"""Converts PyTorch's symbolic integers to index expressions.

Python's integers have no limit, but kernels compute sizes in 64 bits. Wrapping is harmless in sums
and products whose result fits. Python itself divides and compares what may not fit.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from spotweld.frontend.lowerings.values import NotLoweredError
from spotweld.graph.nodes import Bind
from spotweld.index.algebra import OPERATIONS, is_nonnegative
from spotweld.index.expr import (
    Index,
    Operation,
    Symbol,
    get_terms,
    make_symbol,
    multiply_indices,
    sum_indices,
)
from spotweld.torch_internals.tensors import (
    get_example_value,
    get_expression,
    get_guarded_factor,
    get_value_range,
    is_known,
    is_plain,
)

# By the name of the sympy class, since some are private and differ between versions.
_DIVISIONS = {"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}
_EXTREMES = {"Min": "min", "Max": "max"}
_UNKNOWN_HINT = 64
_LIMIT = 2**63
# No address space holds a tensor with more elements, or with a longer stride.
_MAX_VOLUME = 2**47


class Sizes:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._sources: dict[Any, Any] = {}  # For each symbol, the sympy expression it came from.
        self._known: dict[Any, Index] = {}
        self._symbol_count = 0
        self._small_symbols: dict[
            Any, torch.SymInt
        ] = {}  # Symbols with examples below `_MAX_VOLUME`.
        self._unbounded: set[Any] = set()
        self._traced: dict[Index, torch.SymInt] = {}

    def ignore_ranges(self, examples: Iterable[Any]) -> None:
        """The symbolic integers among `examples` will be defined without bounds."""
        self._unbounded |= {
            get_expression(item) for item in examples if isinstance(item, torch.SymInt)
        }

    def convert(self, size: int | torch.SymInt) -> Index:
        if isinstance(size, int):
            return size
        index = self._convert(get_expression(size))
        self._traced[index] = size
        return index

    def may_exceed(self, extent: Index, size: Index) -> bool:
        """Whether both are sizes that tracing made, and its guards allow `extent` > `size`."""
        left, right = (v if isinstance(v, int) else self._traced.get(v) for v in (extent, size))
        return left is not None and right is not None and not is_known(left <= right)

    def subtract(self, left: int | torch.SymInt, right: int | torch.SymInt) -> Index:
        """Returns `left - right`, even if a cancelling symbol (a storage offset) is unknown."""
        if isinstance(left, int) and isinstance(right, int):
            return left - right
        return self._convert((get_expression(left) - get_expression(right)).expand())

    def can_convert(self, size: int | torch.SymInt) -> bool:
        try:
            self.convert(size)
        except NotLoweredError:
            return False
        return True

    def guard_int64_range(self, number: torch.SymInt) -> bool:
        """Whether `number` always fits in int64. Adds a guard if only the example shows that."""
        index = self.convert(number)
        if self.is_small(index):
            return True
        if get_example_value(number) is None:
            # An integer that is read from a tensor fits, but a product of such need not.
            return all(len(monomial) <= 1 for monomial in get_terms(index))
        return bool((number >= -_LIMIT) & (number < _LIMIT))

    def is_small(self, index: Index) -> bool:
        bounds = (
            factor * self._get_magnitude_bound(monomial)
            for monomial, factor in get_terms(_compute_bounding_polynomial(index)).items()
        )
        return sum(bounds) < _LIMIT

    def _guard_small(self, index: Index) -> bool:
        """Whether `index` fits in int64. Adds guards for an unbounded sum, such as a padding."""
        if self.is_small(index):
            return True
        envelope = get_terms(_compute_bounding_polynomial(index))
        symbols = [atom for monomial in envelope for atom in monomial]
        is_sum = max(map(len, envelope)) == 1 and sum(envelope.values()) * _MAX_VOLUME < _LIMIT
        # A sum of integers from data wraps only near 2**63, where no extent passes its range check.
        symbols = [atom for atom in symbols if not (isinstance(atom, Symbol) and atom.is_unguarded)]
        if not (is_sum and all(atom in self._small_symbols for atom in symbols)):
            return False
        unbounded = (
            self._small_symbols[atom]
            for atom in symbols
            if self._get_magnitude_bound((atom,)) > _MAX_VOLUME
        )
        return all((size > -_MAX_VOLUME) & (size < _MAX_VOLUME) for size in unbounded)

    def _get_magnitude_bound(self, symbols: tuple[Any, ...]) -> float:
        """Returns the maximum magnitude of the product of `symbols`."""
        bound: float = math.prod(max(-atom.low, atom.high) for atom in symbols)
        if bound <= _MAX_VOLUME:
            return bound
        factors = Counter(map(self._sources.get, symbols))
        return _MAX_VOLUME if any(factors <= volume for volume in self._volumes) else bound

    @functools.cached_property
    def _volumes(self) -> list[Counter[Any]]:
        """The factors of each tensor's number of elements, of each stride, and of each offset."""
        examples = (node.meta.get("val") for node in self._graph.nodes)
        tensors = [
            example
            for example in examples
            if isinstance(example, torch.Tensor) and is_plain(example)
        ]
        products = {
            tuple(get_expression(size) for size in sizes if isinstance(size, torch.SymInt))
            for tensor in tensors
            for sizes in (tensor.shape, *zip(tensor.stride()), [tensor.storage_offset()])
        }
        return [sum(map(_count_factors, sizes), Counter()) for sizes in products]

    def define(self, size: torch.SymInt, attribute: str, dimension: int) -> Bind:
        """Creates a symbol for the unknown `size`, and returns the `Bind` that sets it."""
        is_unbounded = get_expression(size) in self._unbounded
        low, high = (-math.inf, math.inf) if is_unbounded else get_value_range(size)
        low = max(low, 0) if attribute else low
        example = get_example_value(size)
        if example is None:
            example = int(min(max(low, _UNKNOWN_HINT), high))
        # The size is a multiple of a new symbol, so that splitting it into heads divides exactly.
        factor = get_guarded_factor(size) if low > 0 else 1
        if factor > 1:
            low, high = math.ceil(low / factor), high if math.isinf(high) else high // factor
        fresh = self.create_symbol(
            low, high, example // factor, is_unguarded=get_example_value(size) is None
        )
        self._known[get_expression(size)], self._sources[fresh] = (
            fresh * factor,
            get_expression(size),
        )
        if get_example_value(size) is not None and abs(example) < _MAX_VOLUME:
            self._small_symbols[fresh] = size
        return Bind(fresh, attribute, dimension, factor)

    def create_symbol(
        self, low: float, high: float, example: int, is_unguarded: bool = False
    ) -> Symbol:
        self._symbol_count += 1
        return make_symbol(self._symbol_count - 1, low, high, example, is_unguarded)

    def _convert(self, expression: Any) -> Index:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            self._known[expression] = self._combine(expression)
        return self._known[expression]

    def _combine(self, expression: Any) -> Index:
        kind = type(expression).__name__
        parts = [self._convert(argument) for argument in expression.args]
        if kind in ("Add", "Identity"):
            return sum_indices(parts)
        if kind == "Mul":
            return multiply_indices(parts)
        if kind in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] >= 0:
            return multiply_indices([parts[0]] * parts[1])
        is_extent = any(expression in volume for volume in self._volumes)
        if not all(map(self._guard_small if is_extent else self.is_small, parts)):
            raise NotLoweredError(f"the size {expression} may not fit in int64")
        if kind in _EXTREMES:
            return functools.reduce(OPERATIONS[_EXTREMES[kind]], parts)
        if kind in _DIVISIONS and is_nonnegative(parts[1]):
            return OPERATIONS[_DIVISIONS[kind]](*parts)
        raise NotLoweredError(f"the size {expression} is known only at run time")


def _count_factors(size: Any) -> Counter[Any]:
    """Returns the multiplicity of each sympy factor of `size`, including `size` itself."""
    powers = size.as_powers_dict().items()
    return Counter({size: 1}) | Counter({base: int(n) for base, n in powers if n.is_Integer})


def _compute_bounding_polynomial(index: Index) -> Index:
    """Returns a polynomial that bounds |index| when evaluated at its symbols' magnitudes."""

    def compute_atom_bound(atom: Index) -> Index:
        if not isinstance(atom, Operation):
            return atom
        operands = {"//": [atom.left], "%": [atom.right]}.get(atom.name, [atom.left, atom.right])
        return sum_indices(map(_compute_bounding_polynomial, operands))

    return sum_indices(
        abs(factor) * multiply_indices(map(compute_atom_bound, monomial))
        for monomial, factor in get_terms(index).items()
    )
