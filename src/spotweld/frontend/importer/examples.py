"""Queries on an FX node's example value and its users."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from spotweld.frontend.importer import library
from spotweld.torch_internals.tensors import get_example_value, has_strided_memory, is_known


def iterate_symbolic_sizes(example: Any) -> Iterator[tuple[torch.SymInt, str, int]]:
    """Yields (size, attribute, dimension) for each SymInt readable from `example` at run time."""
    if isinstance(example, torch.SymInt):
        yield example, "", 0
    elif isinstance(example, torch.Tensor) and has_strided_memory(example):
        for attribute, sizes in (("size", example.shape), ("stride", example.stride())):
            for dimension, size in enumerate(sizes):
                if isinstance(size, torch.SymInt):
                    yield size, attribute, dimension


def is_token(placeholder: fx.Node) -> bool:
    """A token orders ops that have effects. It is traced as a tensor, but arrives as None."""
    effects = (
        user for user in placeholder.users if library.get_target_name(user.target) == "with_effects"
    )
    return any(user.args[0] is placeholder for user in effects)


def is_read_from_data(node: fx.Node) -> bool:
    """Whether the integer that `node` gives is decided by data, not by other sizes."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_item = torch.Tag.data_dependent_output in getattr(source.target, "tags", ())
    return is_item or library.has_driver(source.target) or "unbacked_bindings" in source.meta


def is_unguarded_view(node: fx.Node) -> bool:
    """Whether data decide a size or an integer argument of the view `node`."""
    arguments = (operand.meta.get("val") for operand in node.all_input_nodes)
    integers = (*arguments, *node.meta["val"].shape, node.meta["val"].storage_offset())
    return "unbacked_bindings" in node.meta or any(
        isinstance(integer, torch.SymInt) and get_example_value(integer) is None
        for integer in integers
    )


def has_complex_values(node: fx.Node) -> bool:
    leaves: list[Any] = []
    fx.node.map_aggregate((node, node.args, node.kwargs), leaves.append)
    values = (leaf.meta.get("val") if isinstance(leaf, fx.Node) else leaf for leaf in leaves)
    return any(
        isinstance(element, complex) or (isinstance(element, torch.Tensor) and element.is_complex())
        for value in values
        for element in (value if isinstance(value, list | tuple) else [value])
    )


def is_lazy(example: Any) -> bool:
    """Whether `example` is a tensor with its conjugate or negative bit set."""
    return isinstance(example, torch.Tensor) and (example.is_conj() or example.is_neg())


def find_unused_results(node: fx.Node) -> set[int]:
    results = node.meta.get("val")
    if not isinstance(results, list | tuple) or any(
        user.target is not operator.getitem for user in node.users
    ):
        return set()
    return set(range(len(results))).difference(user.args[1] for user in node.users if user.users)


def is_full_storage(example: Any) -> bool:
    """Whether `example` spans its storage, all of which an op such as slice_scatter copies."""
    if not isinstance(example, torch.Tensor):
        return True
    size = example.numel() * example.element_size()
    return is_known(example.untyped_storage().nbytes() == size)
