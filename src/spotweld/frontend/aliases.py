"""Gives results that share memory the autograd relationships that they have in eager.

A program returns every alias as a view of one tensor, or as that tensor itself. In eager a detached
alias has its own history, even one that it acquires after the call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spotweld.torch_internals.tensors import (
    get_base,
    get_storage_id,
    has_strided_memory,
    is_fake,
    is_plain,
    is_view,
    share_version_counter,
)


class ViewRebuild(NamedTuple):
    """Replaces the results at `indices` by the tensors that `function` returns for them."""

    function: Callable[..., Sequence[Tensor]]
    indices: tuple[int, ...]


def plan_view_rebuilds(module: fx.GraphModule) -> list[ViewRebuild]:
    inputs = [*_get_examples(module.graph.find_nodes(op="placeholder")).values()]
    results = _get_examples(module.graph.output_node().args[0])
    input_ids = {id(get_base(tensor)) for tensor in inputs}
    aliases: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in (*inputs, *results.values()):
        aliases[get_storage_id(tensor)].append(tensor)
    # Views of one base share its history, now and after any in-place op.
    families: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in results.items():
        families[id(get_base(tensor))][index] = tensor
    # `spotweld.trace` runs without autograd, on inputs that may or may not require a gradient.
    is_traced = any("val" in node.meta for node in module.graph.find_nodes(op="placeholder"))
    remakes = []
    for base_id, family in families.items():
        first = next(iter(family.values()))
        others = [x for x in aliases[get_storage_id(first)] if id(get_base(x)) != base_id]
        if others and base_id not in input_ids and not first.requires_grad:
            is_data = not any(share_version_counter(first, other) for other in others)
            remakes += _plan_detaching(family, is_data)
        elif not (is_traced and first.requires_grad):
            remakes += _plan_views(
                {
                    index: tensor
                    for index, tensor in family.items()
                    if all(tensor is not y for y in inputs)
                }
            )
    # AOTAutograd creates a separate view for each occurrence among the results.
    occurrences: dict[int, list[int]] = defaultdict(list)
    for index, tensor in results.items():
        occurrences[id(tensor)].append(index)
    return remakes + [
        ViewRebuild(_repeat, tuple(indices)) for indices in occurrences.values() if len(indices) > 1
    ]


def _get_examples(nodes: Any) -> dict[int, Tensor]:
    """Return the example tensors of `nodes` by index. `spotweld.trace` stores them under "val"."""
    metas = {index: node.meta for index, node in enumerate(nodes) if isinstance(node, fx.Node)}
    examples: dict[int, Any] = {
        n: meta.get("example_value", meta.get("val")) for n, meta in metas.items()
    }
    return {n: x for n, x in examples.items() if is_fake(x) and has_strided_memory(x)}


def _plan_detaching(family: dict[int, Tensor], is_data: bool) -> list[ViewRebuild]:
    first = next(iter(family.values()))
    if len(family) > 1 and all(_is_plain_alias(x, first.dtype) for x in family.values()):
        bases = (position for position, x in enumerate(family.values()) if not is_view(x))
        function = partial(_detach_family, is_data, next(bases, None))
        return [ViewRebuild(function, tuple(family))]
    return [ViewRebuild(partial(_detach, is_data), (index,)) for index in family]


def _is_plain_alias(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and is_plain(tensor) and not tensor.is_conj()


def _plan_views(family: dict[int, Tensor]) -> list[ViewRebuild]:
    """Plan to rebuild the views in `family` that would differ from eager's.

    Equal views would be one object, and a view taken under no_grad would have a history.
    """
    remakes = []
    first_by_layout: dict[str, Tensor] = {}
    for index, tensor in family.items():
        layout = str((tensor.shape, tensor.stride(), tensor.storage_offset()))
        is_repeat = first_by_layout.setdefault(layout, tensor) is not tensor
        if tensor.requires_grad and tensor.is_leaf and is_view(tensor):
            remakes.append(ViewRebuild(_create_view_without_history, (index,)))
        elif is_repeat and not tensor.requires_grad:
            remakes.append(ViewRebuild(_create_view, (index,)))
    return remakes


def _detach(is_data: bool, tensor: Tensor) -> tuple[Tensor]:
    """Return a detached alias of `tensor`, with a separate version counter if `is_data`."""
    return (tensor.data if is_data else tensor.detach(),)


def _detach_family(is_data: bool, base_position: int | None, *tensors: Tensor) -> list[Tensor]:
    """Return `tensors` as views of one detached base, which may be one of them."""
    (base,) = _detach(is_data, tensors[base_position or 0])
    if base_position is None:
        length = base.untyped_storage().nbytes() // base.element_size()
        base = base.as_strided((length,), (1,), 0).detach()
    return [
        base
        if position == base_position
        else base.as_strided(x.shape, x.stride(), x.storage_offset())
        for position, x in enumerate(tensors)
    ]


def _repeat(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors[:1] * len(tensors)


def _create_view(tensor: Tensor) -> tuple[Tensor]:
    return (tensor.view_as(tensor),)


def _create_view_without_history(tensor: Tensor) -> tuple[Tensor]:
    """Return a view that requires a gradient, as its base does, but propagates none to it."""
    with torch.no_grad():
        return _create_view(tensor.detach().requires_grad_())
