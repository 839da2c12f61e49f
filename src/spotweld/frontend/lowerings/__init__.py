"""Lowerings of ATen ops to graph primitives, with one module per op family."""

from __future__ import annotations

import functools
from typing import Any

from spotweld.frontend.lowerings import (  # noqa: F401
    activations,
    antialiasing,
    arithmetic,
    attention,
    bags,
    complex_arithmetic,
    complex_structure,
    convolution,
    counting,
    creation,
    distances,
    experts,
    foreach,
    fourier,
    indexing,
    linear_algebra,
    losses,
    normalization,
    pooling,
    products,
    rearrangement,
    reductions,
    sorting,
    special,
    views,
)
from spotweld.frontend.lowerings.registry import COMPLEX, WITHOUT_LIBRARY, Rule, get_rule
from spotweld.torch_internals.dispatch import HigherOrderOperator, OpOverload


@functools.cache
def find_rule(target: Any, is_complex: bool = False, has_library: bool = True) -> Rule | None:
    """Returns the rule for `target`. `is_complex` says whether any operand or result is complex."""
    prefix = COMPLEX * is_complex
    if isinstance(target, HigherOrderOperator):
        return get_rule(f"{prefix}higher_order::{target.name()}")
    if not isinstance(target, OpOverload):
        return None
    namespace, name, overload = str(target).split(".")
    name = name if namespace == "aten" else f"{namespace}::{name}"
    name = f"{prefix}{name}.{overload}"
    return get_rule(name) or (None if has_library else get_rule(WITHOUT_LIBRARY + name))
