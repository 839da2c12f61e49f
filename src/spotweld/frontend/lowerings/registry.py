"""The table of lowerings, and the conversions that pointwise ops share.

A lowering takes a Site and then the ATen op's own arguments, with a Value for each tensor. What it
returns is rounded to the op's result dtype and given its result shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from spotweld.frontend.lowerings.pairs import Complex
from spotweld.frontend.lowerings.values import NotLoweredError, Operand, Value
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import DTYPES, DType, bool_, float32, float64, int64, opaque
from spotweld.graph.nodes import Failure
from spotweld.index.expr import Expr, Index, Indices

Function = TypeVar("Function", bound=Callable[..., Any])
_FROM_TORCH = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}
COMPLEX_DTYPES = torch.complex64, torch.complex128


def from_torch_dtype(dtype: torch.dtype) -> DType:
    return _FROM_TORCH.get(dtype, opaque)


class Layout(NamedTuple):
    shape: Indices
    strides: Indices
    dtype: DType  # Of each part, if it is complex.
    device: str
    is_complex: bool = False

    @property
    def real_layout(self) -> Layout:
        """The layout of the same memory as reals, with a last dimension of size 2 if complex."""
        if not self.is_complex:
            return self
        return Layout(
            (*self.shape, 2), (*(2 * stride for stride in self.strides), 1), self.dtype, self.device
        )


@dataclass
class Site:
    """One call site of an op, with the layouts that eager gives its results."""

    builder: Builder
    results: Sequence[Layout]
    # For views only. Maps a storage offset, or None for the operand's, to the base tensor of the
    # storage, its layout, and the offset from its start.
    storage: Callable[[Index | None], tuple[Value, Layout, Index]] | None = None
    # Whether an op may fall back to ATen for speed. A saved program cannot.
    has_library: bool = True
    operands: Sequence[Layout] = ()  # The layouts that eager gives the tensor operands.
    unused: Container[int] = ()  # The indices of the results that have no users.
    # Takes an index, a size and a dimension. Returns the non-negative index, or raises IndexError
    # when the program runs.
    check_index: Callable[[Index, Index, int], Index] | None = None

    def is_used(self, result: int) -> bool:
        return result < len(self.results) and result not in self.unused

    @property
    def result(self) -> Layout:
        return self.results[0]

    @property
    def shape(self) -> Indices:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def on_cpu(self) -> bool:
        return self.results[0].device == "cpu"

    def convert_operand(self, operand: Operand, dtype: DType | None = None) -> Value:
        """Rounds `operand` to `dtype`, by default the result's, and widens it for arithmetic."""
        rounded = Value.from_operand(self.builder, operand).cast(dtype or self.dtype)
        return rounded.wrap(rounded.widen().node)

    def check_scalar_range(self, operand: Operand) -> Operand:
        """Returns `operand` after checking that a scalar fits in the result dtype, as in eager."""
        dtype = self.dtype
        if isinstance(operand, Expr):
            return self._check_range_at_run_time(Value.from_operand(self.builder, operand))
        if dtype is bool_ or isinstance(operand, Value):
            return operand
        if dtype.is_float:
            overflows = math.isfinite(operand) and not math.isfinite(dtype.round(operand))
        else:
            overflows = not _get_min_accepted(dtype) <= operand <= dtype.highest
        if overflows:
            raise NotLoweredError(f"{operand} does not fit in {dtype}")
        return operand

    def _check_range_at_run_time(self, number: Value) -> Value:
        dtype = self.dtype
        if dtype.is_float or dtype in (bool_, int64):
            return number
        failure = Failure(RuntimeError, f"value cannot be converted to {dtype} without overflow")
        fits = (number >= _get_min_accepted(dtype)) & (number <= dtype.highest)
        return Value(self.builder, fits.require(number, 0, failure).node, is_number=True)

    def convert_fill_value(self, operand: Operand) -> Value:
        """Converts `operand` to the result dtype, with a range check."""
        value = Value.from_operand(self.builder, self.check_scalar_range(operand)).cast(self.dtype)
        return value.wrap(value.node)

    def full(self, operand: Operand) -> Value:
        return self.convert_fill_value(operand).broadcast(self.shape)


def _get_min_accepted(dtype: DType) -> float:
    """Returns the minimum scalar accepted for `dtype`. Eager wraps negatives to unsigned types."""
    return -dtype.highest if dtype.kind == "unsigned" else dtype.lowest


@dataclass(frozen=True)
class Rule:
    name: str
    function: Callable[..., Any]
    # The results share memory with the first operand.
    is_view: bool = False
    # The op is also called. Kernels use the lowered value; outputs and fallbacks, the call's
    # result.
    keeps_call: bool = False
    # The backward pass may compute it again instead of saving it.
    is_cheap: bool = False
    # It packs its operands before use, so recomputing an operand is not free.
    is_product: bool = False
    # It lowers only small matrices. All others fall back to ATen.
    is_size_limited: bool = False
    # If the data decide the result's length, this computes it from the op's arguments.
    length: Callable[..., Value] | None = None
    # It is applied even if its result is empty, since it may have to raise.
    checks_empty: bool = False

    def apply(self, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if all(0 in layout.shape for layout in site.results) and not self.checks_empty:
            values: Any = [None] * len(site.results)
        else:
            values = self.function(site, *args, **kwargs)
        values = values if isinstance(values, list | tuple) else [values]
        return [_conform(site.builder, *pair) for pair in zip(values, site.results, strict=True)]


def _conform(builder: Builder, value: Any, layout: Layout) -> Any:
    if layout.is_complex:
        part = layout._replace(is_complex=False)
        pair = Complex.from_operand(builder, 0 if value is None else value)
        return pair.map_parts(lambda component: _conform(builder, component, part))
    if 0 in layout.shape:
        return Value(builder, builder.constant(0, layout.dtype, layout.shape))
    if value is None or layout.dtype is opaque:
        return value
    if value.rank not in (0, len(layout.shape)):
        # A reduction keeps its dimensions until here.
        value = value.reshape(layout.shape)
    return value.wrap(value.cast(layout.dtype).broadcast(layout.shape).node)


RULES: dict[str, Rule] = {}
# The name prefix of rules with complex operands or results, which are passed as `Complex`.
COMPLEX = "complex/"
# The name prefix of rules that apply only where there is no ATen fallback.
WITHOUT_LIBRARY = "saved/"


def get_rule(name: str) -> Rule | None:
    return RULES.get(name) or RULES.get(name.partition(".")[0])


def lowers(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Registers a lowering for `names`: space-separated ATen ops, with optional overloads."""

    def register(function: Function) -> Function:
        for name in names.split():
            RULES[name] = Rule(name.rpartition("/")[2].partition(".")[0], function, **traits)
        return function

    return register


def lowers_complex(names: str, **traits: bool) -> Callable[[Function], Function]:
    return lowers(" ".join(COMPLEX + name for name in names.split()), **traits)


def lowers_without_library(name: str, **traits: Any) -> Callable[[Function], Function]:
    return lowers(WITHOUT_LIBRARY + name, **traits)


def pointwise(names: str, rounds_scalars: bool = False) -> Callable[[Function], Function]:
    """Registers a formula whose tensors are converted to the result's dtype, and widened.

    Scalars are passed unrounded, or with `rounds_scalars` converted in the same way as tensors.
    """

    def register(formula: Function) -> Function:
        def lower(site: Site, *args: Any, **kwargs: Any) -> Any:
            def prepare(argument: Any) -> Any:
                if isinstance(argument, Value) and not argument.is_number:
                    return site.convert_operand(argument)
                if rounds_scalars and isinstance(argument, Value | Expr | int | float):
                    return site.convert_operand(argument)
                is_number = isinstance(argument, Expr | int | float)
                return site.check_scalar_range(argument) if is_number else argument

            keywords = {name: prepare(argument) for name, argument in kwargs.items()}
            return formula(*map(prepare, args), **keywords)

        lowers(names, is_cheap=True)(lower)
        return formula

    return register


def promote_dtypes(site: Site, *operands: Operand) -> DType:
    """PyTorch's type promotion: 0-d tensors, then scalars, count only if of a higher category."""
    tiers: dict[int, DType] = {}
    for operand in operands:
        value = Value.from_operand(site.builder, operand)
        dtype, tier = value.dtype, 2 if value.is_number else int(not value.shape)
        if value.is_number and dtype is float64:
            dtype = _FROM_TORCH.get(torch.get_default_dtype(), float32)
        pair = (getattr(torch, candidate.name) for candidate in (dtype, tiers.get(tier, dtype)))
        tiers[tier] = from_torch_dtype(torch.promote_types(*pair))
    in_order = [tiers[tier] for tier in sorted(tiers)]
    return max(in_order, key=lambda dtype: (dtype.is_float, dtype is not bool_))
