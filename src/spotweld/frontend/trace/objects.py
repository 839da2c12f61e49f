"""Inspects Python objects: their references, and whether they are user-defined."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

ATOMS = (str, bytes, int, float, type(None))
SCALARS = (*ATOMS, complex, slice, range, numpy.generic, torch.device, torch.dtype, torch.Size)
COLLECTIONS = (list, set, collections.deque)
NAMESPACES = (type, types.ModuleType)
# For each kind of wrapper, the attributes that its constructor takes.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}
# The parts of the standard library whose classes only hold their user's data.
_CONTAINER_MODULES = ("argparse", "collections", "functools", "types", "weakref", "_thread")
_ABSENT = object()
_CALLED = ("__call__", "__getitem__")


def is_same(new: Any, old: Any) -> bool:
    """Return whether `new` is `old` or an equal scalar.

    Scalars are compared by `repr`, so -0.0 differs from 0.0 and NaN equals NaN.
    """
    if new is old:
        return True
    return type(new) is type(old) and isinstance(old, SCALARS) and repr(new) == repr(old)


def _is_internal_module(module: str) -> bool:
    package = module.partition(".")[0]
    is_compiler = package == "spotweld" or module.startswith("torch._")
    return is_compiler or package in sys.stdlib_module_names


def is_opaque(value: Any) -> bool:
    """Return whether `value`, like a logger or a compiler's object, is not traversed or copied."""
    if isinstance(value, (torch.nn.Module, dict, *COLLECTIONS)):
        return False
    module = type(value).__module__
    return _is_internal_module(module) and module not in _CONTAINER_MODULES


@functools.cache
def _is_user_module(module: str) -> bool:
    package = module.partition(".")[0]
    imported = sys.modules.get(package)
    path = getattr(imported, "__file__", None) or str(getattr(imported, "__path__", ""))
    is_installed = package == "torch" or "site-packages" in path or "dist-packages" in path
    return not (is_installed or _is_internal_module(module))


def is_user_defined(value: type | types.ModuleType | types.FunctionType) -> bool:
    """Whether a class, module or function comes from neither Python nor an installed library."""
    if isinstance(value, type):
        return _is_user_module(str(value.__module__))
    namespace = vars(value) if isinstance(value, types.ModuleType) else value.__globals__
    return _is_user_module(namespace.get("__name__", ""))


def get_globals(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a user's `function` references, including from nested code."""
    codes = [function.__code__] if is_user_defined(function) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    names, namespace = [name for code in codes for name in code.co_names], function.__globals__
    return {name: namespace[name] for name in names if name in namespace}


def get_slots(value: Any) -> dict[str, Any]:
    """Return the attributes of `value` outside a plain dict, as in a cell, class or module."""
    if isinstance(value, NAMESPACES):
        members = vars(value).copy().items() if is_user_defined(value) else ()
        # Dynamo puts names with leading underscores into the modules that it compiles.
        return {name: member for name, member in members if name in _CALLED or name[:2] != "__"}
    names = ["cell_contents"] if isinstance(value, types.CellType) else []
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind) and not _is_internal_module(kind.__module__):
            names += [
                name for name, member in vars(kind).items() if inspect.ismemberdescriptor(member)
            ]
    slots = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # An empty cell raises the second.
            slots[name] = getattr(value, name)
    return slots


def get_bindings(value: Any) -> dict[Any, Any]:
    """Return the rebindable references of `value`, by key, index or name.

    Containers are read in one native call, so another thread may modify them concurrently.
    """
    if isinstance(value, dict):
        return dict(list(dict.items(value)))
    if isinstance(value, COLLECTIONS):
        return dict(enumerate(list(value)))
    return get_globals(value) if isinstance(value, types.FunctionType) else get_slots(value)


def find_changed_names(container: Any, before: dict[Any, Any]) -> list[Any]:
    after = get_bindings(container)
    pairs = ((name, after.get(name, _ABSENT), before.get(name, _ABSENT)) for name in before | after)
    return [name for name, new, old in pairs if not is_same(new, old)]


def describe(container: Any, name: Any, owners: list[Any]) -> str:
    """Describe the binding `name` of `container`, which may be an attribute dict of `owners`."""
    if isinstance(container, types.FunctionType):
        return f"the global variable {name!r}"
    if isinstance(container, types.CellType):
        return "a nonlocal variable"
    for owner in owners:
        tables = [getattr(owner, "__dict__", None)]
        tables += vars(owner).values() if isinstance(owner, torch.nn.Module) else ()
        if any(container is table for table in tables):
            return f"the attribute {name!r} of a {type(owner).__name__}"
    kind = "entry" if isinstance(container, (dict, *COLLECTIONS)) else "attribute"
    return f"the {kind} {name!r} of a {type(container).__name__}"


def walk_references(
    roots: Iterable[Any], containers: dict[int, Any], *, follow_code: bool = True
) -> Iterator[Any]:
    """Yield the objects reachable from `roots` through containers and attributes.

    With `follow_code`, also traverse classes, closures and globals. `containers` receives, by the
    id of each object, the first object that referenced it. Ids already present are skipped.
    """
    pending: list[tuple[Any, Any]] = [(root, None) for root in roots]
    for value, container in pending:
        is_code = isinstance(value, (types.FunctionType, *NAMESPACES))
        if isinstance(value, ATOMS) or id(value) in containers or (is_code and not follow_code):
            continue
        containers[id(value)] = container
        pending += [(part, value) for part in _get_referents(value)]
        yield value


def _get_referents(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return []
    if type(value) in WRAPPERS:
        return [getattr(value, name) for name in WRAPPERS[type(value)]]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    parts = list(get_bindings(value).values())
    if isinstance(value, types.FunctionType):
        return [*parts, *(value.__closure__ or ()), value.__defaults__, vars(value)]
    if isinstance(value, NAMESPACES):
        return [*parts, *value.__bases__] if isinstance(value, type) else parts
    parts += value if isinstance(value, tuple) else ()
    return parts if is_opaque(value) else [*parts, getattr(value, "__dict__", None), type(value)]
