"""Checks a call's arguments against a saved signature, and gives its results their structure."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

Array = numpy.ndarray[Any, Any]
Tree = dict[str, Any]


@functools.cache
def get_storage_type(dtype: str) -> numpy.dtype[Any]:
    """Returns the NumPy dtype that stores `dtype`. NumPy has no bfloat16, so that is int16."""
    return numpy.dtype("int16" if dtype == "bfloat16" else dtype)


class Arguments:
    """The sizes and arrays of one call, as the code takes them."""

    def __init__(self, signature: Tree, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self._ranges = signature["sizes"]
        self._sources: dict[int, str] = {}
        self.sizes = [0] * len(self._ranges)
        self.arrays: list[Array] = []
        self.has_tensors = False
        self.written_tensors: list[Any] = []
        self.names: list[str] = []
        self._written: list[int] = []
        for name, value in _bind_arguments(list(signature["arguments"]), args, kwargs).items():
            self._add(signature["arguments"][name], value, name)
        for index in self._written:
            self._refuse_overlap(index)

    def _add(self, tree: Tree, value: Any, name: str) -> None:
        match tree["kind"]:
            case "array":
                self._add_array(tree, value, name)
            case "size":
                if not isinstance(value, int | numpy.integer):
                    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
                self._add_size(tree["number"], int(value), name)
            case "constant":
                if not isinstance(value, int | float | str | None) or value != tree["value"]:
                    raise ValueError(f"{name} was saved as the constant {tree['value']!r}")
            case _:
                for key, item in _match_items(tree, value, name):
                    self._add(tree["items"][key], item, f"{name}[{key!r}]")

    def _add_size(self, index: int, size: int, name: str) -> None:
        if index in self._sources and size != self.sizes[index]:
            conflict = f"{self._sources[index]}, which is {self.sizes[index]}"
            raise ValueError(f"{name} is {size}, but must equal {conflict}")
        min_size, max_size = self._ranges[index]["least"], self._ranges[index]["most"]
        if not min_size <= size <= max_size:
            raise ValueError(f"{name} is {size}, but must be from {min_size} to {max_size}")
        self.sizes[index] = size
        self._sources.setdefault(index, name)

    def _add_array(self, tree: Tree, value: Any, name: str) -> None:
        array, shape = self._as_array(tree, value, name), tree["shape"]
        if array.ndim != len(shape):
            raise ValueError(f"{name} has {array.ndim} dimensions, but must have {len(shape)}")
        for dimension, (size, expected) in enumerate(zip(array.shape, shape, strict=True)):
            if isinstance(expected, dict):
                self._add_size(expected["number"], size, f"{name}.shape[{dimension}]")
            elif size != expected:
                raise ValueError(f"{name}.shape[{dimension}] is {size}, but must be {expected}")
        array = array.transpose(tree["order"])
        flags = array.flags
        is_clean = flags.c_contiguous and flags.aligned and array.dtype.isnative
        if tree["is_written"]:
            if not (is_clean and flags.writeable):
                layout = f"dense, with its dimensions in the order {tree['order']}"
                raise ValueError(
                    f"{name} is modified, so it must be writeable, aligned and {layout}"
                )
            self._written.append(len(self.arrays))
        self.arrays.append(
            array if is_clean else array.astype(get_storage_type(tree["dtype"]), "C")
        )
        self.names.append(name)

    def _as_array(self, tree: Tree, value: Any, name: str) -> Array:
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and isinstance(value, torch.Tensor)
        if not (is_tensor or isinstance(value, numpy.ndarray | numpy.generic)):
            raise TypeError(f"{name} must be an array or a tensor, not {type(value).__name__}")
        dtype = _get_dtype_name(value.dtype)
        if dtype != tree["dtype"]:
            raise TypeError(f"{name} has dtype {dtype}, but must have {tree['dtype']}")
        if not (torch and is_tensor):
            array = numpy.asarray(value)
            return array.view(get_storage_type(dtype)) if dtype == "bfloat16" else array
        if not value.is_cpu or value.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor on the CPU")
        self.has_tensors = True
        self.written_tensors += [value] * tree["is_written"]
        tensor = (
            value.detach() if tree["is_written"] else value.detach().resolve_neg().resolve_conj()
        )
        return (tensor.view(torch.int16) if dtype == "bfloat16" else tensor).numpy()  # type: ignore[no-any-return]

    def _refuse_overlap(self, written_index: int) -> None:
        for index, array in enumerate(self.arrays):
            if index != written_index and numpy.may_share_memory(self.arrays[written_index], array):
                names = self.names[written_index], self.names[index]
                raise ValueError("{} is modified, so it must not overlap {}".format(*names))


@functools.cache
def _get_dtype_name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, numpy.dtype) else str(dtype).removeprefix("torch.")


def _bind_arguments(
    names: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    bound = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        raise TypeError(f"{len(args)} arguments were given, but the program takes {names}")
    for name in kwargs:
        if name in bound or name not in names:
            cause = "was given twice" if name in bound else f"is not one of {names}"
            raise TypeError(f"the argument {name} {cause}")
    bound |= kwargs
    if missing := [name for name in names if name not in bound]:
        raise TypeError(f"the argument {missing[0]} is missing")
    return {name: bound[name] for name in names}


def _match_items(tree: Tree, value: Any, name: str) -> list[tuple[Any, Any]]:
    """Returns the (key, item) pairs of `value`, checked against `tree`.

    Named items may be a mapping's keys or an object's attributes.
    """
    expected = tree["items"]
    if isinstance(expected, list) or isinstance(value, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(expected):
            raise TypeError(f"{name} must be a list or tuple of {len(expected)} items")
        return list(
            zip(range(len(expected)) if type(expected) is list else expected, value, strict=True)
        )
    if isinstance(value, Mapping):
        named = {str(key): item for key, item in value.items()}
    else:
        named = {key: getattr(value, key) for key in expected if hasattr(value, key)}
    if named.keys() != expected.keys():
        raise TypeError(f"{name} has the keys {list(named)}, but must have {list(expected)}")
    return [(key, named[key]) for key in expected]


def build_results(tree: Tree, leaves: Iterator[Any]) -> Any:
    """`leaves` are the arrays and numbers that the code returned, in order."""
    kind, items = tree["kind"], tree.get("items")
    if items is None:
        return tree["value"] if kind == "constant" else next(leaves)
    if kind in ("list", "tuple"):
        built = [build_results(item, leaves) for item in items]
        return built if kind == "list" else tuple(built)
    built = [build_results(item, leaves) for item in items.values()]
    if kind == "named tuple":
        return _get_result_tuple_type(*items)(*built)
    return dict(zip(tree["keys"], built, strict=True))


@functools.cache
def _get_result_tuple_type(*fields: str) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


def list_leaves(tree: Tree) -> list[Tree]:
    """Returns the leaves of `tree` that are not constants."""
    items = tree.get("items")
    if items is None:
        return [tree] * (tree["kind"] != "constant")
    children = items.values() if isinstance(items, dict) else items
    return [leaf for child in children for leaf in list_leaves(child)]


def format_tree(tree: Tree, sizes: Sequence[Tree]) -> str:
    """Formats `tree` as, for example, `int64[batch, 12]`."""
    kind, items = tree["kind"], tree.get("items")
    if kind == "choice":
        return " or ".join(dict.fromkeys(format_tree(item, sizes) for item in tree["items"]))
    if isinstance(items, dict):
        return "{" + ", ".join(f"{k}: {format_tree(v, sizes)}" for k, v in items.items()) + "}"
    if items is not None:
        return f"({', '.join(format_tree(item, sizes) for item in items)})"
    if kind != "array":
        return repr(tree["value"]) if kind == "constant" else str(tree.get("type", "int"))
    shape = (
        _format_size(size, sizes) if isinstance(size, dict) else str(size) for size in tree["shape"]
    )
    return f"{tree['dtype']}[{', '.join(shape)}]" + " (modified)" * bool(tree.get("is_written"))


def _format_size(tree: Tree, sizes: Sequence[Tree]) -> str:
    return str(sizes[tree["number"]]["name"] if "number" in tree else "?")
