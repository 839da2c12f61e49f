"""Parses the `options` and `mode` arguments of torch.compile."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from spotweld.frontend.capture.decompositions import has_decomposition
from spotweld.frontend.lowerings.registry import RULES
from spotweld.torch_internals.dispatch import is_composite

OPTIONS = {
    "library_ops": 'names of ATen ops to leave to PyTorch, such as ["gelu"]',
    "verify": "True checks every call against PyTorch's own ops, which is slow",
}


class Options(NamedTuple):
    library_ops: tuple[str, ...] = ()
    verify: bool = False
    replays: bool = False  # Whether programs run as CUDA graphs.


def parse_options(mode: str | None, options: Mapping[str, Any]) -> Options:
    if unknown := sorted(options.keys() - OPTIONS.keys()):
        known = "; ".join(f"{option}: {meaning}" for option, meaning in OPTIONS.items())
        raise ValueError(f"Spotweld has no option {unknown[0]!r}. Its options are {known}")
    names = options.get("library_ops", ())
    names = [names] if isinstance(names, str) else names
    for name in names:
        _check_library_op(name)
    return Options(tuple(sorted(names)), bool(options.get("verify")), mode == "reduce-overhead")


def _check_library_op(name: Any) -> None:
    lowered = {rule.name for rule in RULES.values()}
    if not isinstance(name, str):
        raise TypeError(f'library_ops takes names, such as "gelu", not {name!r}')
    if name in lowered:
        return
    namespace, _, short = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace or "aten"), short, None)
    if namespace == "aten" or not hasattr(packet, "overloads"):
        stem = short.lower().removeprefix("aten.").partition(".")[0]
        nearest = difflib.get_close_matches(stem, lowered, n=1)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else "spotweld.explain shows the names."
        raise ValueError(f"library_ops has {name!r}, which is not the name of an op. {advice}")
    op = getattr(packet, "default", None)
    if op and (is_composite(op) or has_decomposition(op)):
        warnings.warn(
            f"library_ops has {name!r}, to no effect: tracing replaces it with other ops. "
            "Name those, as spotweld.explain shows them.",
            stacklevel=2,
        )
