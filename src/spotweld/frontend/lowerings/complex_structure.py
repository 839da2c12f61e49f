"""Complex ops that convert, move or sum elements, and so apply to each part separately."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Container
from typing import Any

from spotweld.frontend.lowerings import creation, indexing, rearrangement, views  # noqa: F401
from spotweld.frontend.lowerings.pairs import Complex
from spotweld.frontend.lowerings.products import MAX_UNTILED_SIZE, lower_matmul
from spotweld.frontend.lowerings.reductions import Dims, normalize_dims
from spotweld.frontend.lowerings.registry import RULES, Rule, Site, get_rule, lowers_complex
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import bool_
from spotweld.index.expr import hint

_VIEWS = """alias detach lift_fresh view.default _unsafe_view _reshape_alias squeeze unsqueeze
    expand permute transpose t slice select diagonal unfold split split_with_sizes unsafe_split
    unsafe_split_with_sizes unbind"""
# For each op, the indices of the arguments that supply the result's elements. They may be real.
_LINEAR = {
    (0,): """neg sum mean cumsum cat stack flip roll repeat tril triu diag_embed scalar_tensor
        narrow_copy index.Tensor _unsafe_index index_select gather take embedding slice_backward
        select_backward diagonal_backward unfold_backward reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d""",
    (0, 1): "slice_scatter select_scatter diagonal_scatter",
    (0, 2): "constant_pad_nd masked_fill index_put _unsafe_index_put",
    (0, 3): "index_copy index_fill scatter.src scatter.value scatter_add",
    (1,): "full full_like fill",
    (1, 2): "where.self",
    (2,): "new_full",
}
# These ops read no elements, so the real lowering applies unchanged.
_UNCHANGED = """zeros zeros_like new_zeros zero ones ones_like new_ones eye empty empty_like
    empty_strided new_empty new_empty_strided _assert_tensor_metadata"""


def _make_real_site(site: Site) -> Site:
    results = [layout._replace(is_complex=False) for layout in site.results]
    return dataclasses.replace(site, results=results)


def _get_part(name: str, argument: Any, is_element: bool) -> Any:
    if is_element and isinstance(argument, list | tuple):
        return [_get_part(name, element, is_element) for element in argument]
    if isinstance(argument, Complex | complex):
        return getattr(argument, name)
    if is_element and name == "imag":
        return argument.create_like(0) if isinstance(argument, Value) else 0
    return argument


def _make_partwise_lowering(rule: Rule, elements: Container[int]) -> Callable[..., list[Complex]]:
    def lower(site: Site, *args: Any, **kwargs: Any) -> list[Complex]:
        if not site.result.is_complex:
            raise NotLoweredError("it discards imaginary parts")
        real, imag = (
            rule.apply(
                _make_real_site(site),
                [
                    _get_part(name, argument, index in elements)
                    for index, argument in enumerate(args)
                ],
                kwargs,
            )
            for name in ("real", "imag")
        )
        return list(map(Complex, real, imag))

    return lower


def _register_partwise(name: str, elements: Container[int]) -> None:
    rule = get_rule(name)
    assert rule is not None
    lowers_complex(name, is_view=rule.is_view)(_make_partwise_lowering(rule, elements))


for _elements, _names in _LINEAR.items():
    for _name in _names.split():
        _register_partwise(_name, _elements)
for _name in _VIEWS.split():
    _register_partwise(_name, ())
    if get_rule(_copy := views.get_copy_op_name(_name)):
        _register_partwise(_copy, ())
for _name in _UNCHANGED.split():
    lowers_complex(_name, keeps_call=RULES[_name].keeps_call)(RULES[_name].function)


@lowers_complex("index_add")
def index_add(site: Site, *args: Any, alpha: Any = 1) -> list[Complex]:
    if not isinstance(alpha, int | float) or alpha != 1:
        raise NotLoweredError("alpha must be 1 for complex operands")
    return _make_partwise_lowering(RULES["index_add"], (0, 3))(site, *args)


@lowers_complex("view_as_real", is_view=True)
def view_as_real(site: Site, z: Complex) -> Value:
    return z.pairs


@lowers_complex("view_as_complex", is_view=True)
def view_as_complex(site: Site, pairs: Value) -> Complex:
    return Complex.from_pairs(pairs)


@lowers_complex("_conj", is_view=True)
@lowers_complex("_conj_physical conj_physical", is_cheap=True)
def conjugate(site: Site, z: Complex | complex) -> Complex:
    return Complex.from_operand(site.builder, z).conjugate()


@lowers_complex("clone _to_copy lift_fresh_copy prims::convert_element_type")
def convert(site: Site, z: Complex | Value, *args: Any, **options: Any) -> Complex | Value:
    if not site.result.is_complex and site.dtype is not bool_:
        raise NotLoweredError("it discards imaginary parts, of which eager warns")
    z = Complex.from_operand(site.builder, z).map_parts(
        lambda part: creation.convert(site, part, **options)
    )
    return z if site.result.is_complex else z.real.ne(0) | z.imag.ne(0)


@lowers_complex("copy")
def copy(site: Site, destination: Any, source: Any, non_blocking: bool = False) -> Complex | Value:
    converted = convert(site, source)
    if isinstance(converted, Value):
        return converted.broadcast(site.shape)
    return converted.map_parts(lambda part: part.broadcast(site.shape))


@lowers_complex("prod")
def prod(
    site: Site, z: Complex | Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Complex:
    """Multiplies the two halves of each dimension in `dim` until one element is left."""
    z = Complex.from_operand(site.builder, z).map_parts(lambda part: part.cast(site.dtype))
    for dimension in normalize_dims(z.real, dim):
        length, odd_factors = z.real.shape[dimension], list[Complex]()
        if not site.result.is_complex or not isinstance(length, int) or not length:
            raise NotLoweredError("a product of complex numbers needs a fixed size")
        while length > 1:
            odd_factors += [_narrow_parts(z, dimension, length - 1, 1)] * (length % 2)
            length //= 2
            z = _narrow_parts(z, dimension, 0, length) * _narrow_parts(z, dimension, length, length)
        z = math.prod(odd_factors, start=z)
    return z


def _narrow_parts(z: Complex, dimension: int, start: int, length: int) -> Complex:
    return z.map_parts(lambda part: part.narrow(dimension, start, length))


@lowers_complex("mm.default bmm.default", is_product=True)
def multiply_matrices(site: Site, left: Complex, right: Complex) -> Complex:
    if site.has_library and hint(left.real.shape[-1]) > MAX_UNTILED_SIZE:
        raise NotLoweredError
    matmul = functools.partial(lower_matmul, _make_real_site(site))
    return Complex(
        matmul(left.real, right.real) - matmul(left.imag, right.imag),
        matmul(left.real, right.imag) + matmul(left.imag, right.real),
    )
