"""The `_foreach_*` ops, which apply an op to each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spotweld.frontend.lowerings import activations, arithmetic, creation, reductions  # noqa: F401
from spotweld.frontend.lowerings.registry import RULES, Site, lowers
from spotweld.frontend.lowerings.values import Value

_SAME_NAME = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos
    cosh div erf erfc exp expm1 floor frac lerp log log10 log1p log2 max mul neg pow reciprocal
    round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero"""
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _get_element(argument: Any, index: int) -> Any:
    return argument[index] if isinstance(argument, list | tuple) else argument


def _make_foreach_lowering(lower: Callable[..., Value]) -> Callable[..., list[Value]]:
    def lower_all(site: Site, *args: Any, **kwargs: Any) -> list[Value]:
        return [
            lower(
                Site(site.builder, [layout]),
                *(_get_element(argument, index) for argument in args),
                **kwargs,
            )
            for index, layout in enumerate(site.results)
        ]

    return lower_all


def _make_scalar_tensor_lowering(
    lower_all: Callable[..., list[Value]],
) -> Callable[..., list[Value]]:
    def lower(site: Site, *args: Any) -> list[Value]:
        *lists, scalars = args
        elements = (scalars.select(0, n).node for n in range(len(site.results)))
        return lower_all(site, *lists, [Value(site.builder, node, True) for node in elements])

    return lower


def _lower_norm(site: Site, x: Value, ord: float = 2, dtype: Any = None) -> Value:
    return reductions.vector_norm(site, x, ord)


for _name in (*_SAME_NAME.split(), *_RENAMED):
    _rule = RULES.get(_RENAMED.get(_name, _name)) or RULES[f"{_name}.default"]
    lowers(f"_foreach_{_name}")(_make_foreach_lowering(_rule.function))
for _name in ("_foreach_addcdiv", "_foreach_addcmul"):
    lowers(f"{_name}.Tensor")(_make_scalar_tensor_lowering(RULES[_name].function))
lowers("_foreach_norm")(_make_foreach_lowering(_lower_norm))
