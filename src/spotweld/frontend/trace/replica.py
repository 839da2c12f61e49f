"""Copies all the Python state that a call can reach, so that the call can run and change nothing.

Undoing a call afterwards would be simpler, but cannot tell its changes from another thread's.
"""

from __future__ import annotations

import abc
import array
import collections
import copy
import enum
import functools
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from spotweld.frontend.capture.recorder import is_ordinary
from spotweld.frontend.trace.objects import (
    ATOMS,
    COLLECTIONS,
    WRAPPERS,
    get_bindings,
    get_globals,
    get_slots,
    is_opaque,
    is_user_defined,
)
from spotweld.torch_internals.copies import cast_to_subclass, is_pytree_node
from spotweld.torch_internals.tensors import get_storage_id, is_fake

Value = TypeVar("Value")

MEMO = type(functools.cache(len))
BUFFERS = (numpy.ndarray, bytearray, array.array)
GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)
# The functions of `random` and `numpy.random` are methods of the first two.
DEFAULT_GENERATORS = (random.seed.__self__, numpy.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
# The native types whose instances hold nothing but what `get_bindings` and `vars` show.
_PLAIN_TYPES = (object, dict, *COLLECTIONS, types.SimpleNamespace, threading.local)
_PLAIN_METACLASSES = (type, abc.ABCMeta, type(torch.autograd.Function))


class DeepCopier:
    """Creates deep copies that reference each other as their originals do.

    Containers, instances, closures, tensors, arrays and generators are copied, and so are the
    user's classes, modules and globals. An uncopyable object, such as a lock, a file or a library's
    globals, is shared with the original.
    """

    def __init__(self) -> None:
        self.copies: list[Any] = []
        self.namespaces: dict[int, types.ModuleType] = {}  # By the id of the original globals.
        # By the id of an original: that object, which keeps the id in use, and its copy.
        self._known: dict[int, tuple[Any, Any]] = {}
        self._storages: dict[int, Any] = {}
        self._deepcopy_memo: dict[int, Any] = {}
        # A copy is made empty and filled later, which allows cycles and needs no deep recursion.
        self._fills: list[Callable[[], Any]] = []
        # Keys are inserted last, since hashing one may read its attributes.
        self._insertions: list[Callable[[], Any]] = []

    def copy_value(self, value: Value) -> Value:
        copied: Value = self._refer(value)
        for steps in (self._fills, self._insertions):
            for step in steps:
                step()
            steps.clear()
        return copied

    def get_original(self, value: Any) -> Any:
        return next((old for old, new in self._known.values() if new is value), value)

    def _refer(self, value: Any) -> Any:
        if isinstance(value, ATOMS):
            return value
        if id(value) not in self._known:
            self._register_copy(value, self._start(value))
        return self._known[id(value)][1]

    def _register_copy(self, value: Any, copied: Any) -> None:
        self._known[id(value)] = value, copied
        if copied is not value:
            self.copies.append(copied)

    def _schedule_fill(self, fill: Callable[..., Any], value: Any, copied: Value) -> Value:
        self._fills.append(lambda: fill(value, copied))
        return copied

    def _start(self, value: Any) -> Any:
        """Return a copy of `value`, possibly not yet filled, or `value` itself if it is shared."""
        if isinstance(value, Tensor):
            return self._copy_tensor(value)
        if isinstance(value, types.FunctionType):
            return self._copy_function(value)
        if isinstance(value, type):
            return self._copy_class(value)
        if isinstance(value, types.ModuleType):
            return self._copy_module(value)
        if isinstance(value, types.CellType):
            return self._schedule_fill(self._fill_slots, value, types.CellType())
        for kind in (self._rebuild_immutable, _copy_buffer_or_generator, self._copy_instance):
            if (copied := kind(value)) is not None:
                return copied
        return value

    def _rebuild_immutable(self, value: Any) -> Any:
        """Return a copy of `value` if its constructor takes its members, otherwise None."""
        kind = type(value)
        if kind in (tuple, frozenset) or (isinstance(value, tuple) and hasattr(value, "_make")):
            parts = list(map(self._refer, value))
            is_shared = all(new is old for new, old in zip(parts, value, strict=True))
            return value if is_shared else getattr(kind, "_make", kind)(parts)
        if kind in WRAPPERS:
            return kind(*(self._refer(getattr(value, name)) for name in WRAPPERS[kind]))
        if kind is functools.partial:
            keywords = {name: self._refer(argument) for name, argument in value.keywords.items()}
            return kind(self._refer(value.func), *self._refer(value.args), **keywords)
        if kind is MEMO:
            return functools.lru_cache(**value.cache_parameters())(self._refer(value.__wrapped__))
        if kind is weakref.ref and value() is not None:
            return kind(self._refer(value()))
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            owner = value.__self__
            is_shared = isinstance(owner, types.ModuleType) or self._refer(owner) is owner
            return value if is_shared else getattr(self._refer(owner), value.__name__)
        return None

    def _copy_instance(self, value: Any) -> Any:
        native = _get_native_base(type(value))
        if native not in _PLAIN_TYPES or is_opaque(value) or isinstance(value, enum.Enum):
            return None
        kind = self._refer(type(value))
        is_sentinel = native is object and not (
            getattr(value, "__dict__", None) or get_slots(value)
        )
        # A library compares sentinels by identity, and a finalizer may close a shared resource.
        if kind is type(value) and (is_sentinel or hasattr(kind, "__del__")):
            return None
        copied = native.__new__(kind)
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict and id(attributes) not in self._known:
            self._register_copy(
                attributes, self._schedule_fill(self._fill, attributes, vars(copied))
            )
        return self._schedule_fill(self._fill, value, copied)

    def _fill(self, value: Any, copied: Any) -> None:
        self._fill_slots(value, copied)
        if hasattr(value, "__dict__"):
            # The dictionary was visited before its owner, or is the owner itself.
            attributes = self._refer(vars(value))
            if vars(copied) is not attributes and not isinstance(value, types.SimpleNamespace):
                object.__setattr__(copied, "__dict__", attributes)
        if isinstance(value, dict):
            self._fill_entries(value, copied)
        elif isinstance(value, COLLECTIONS):
            items = list(map(self._refer, get_bindings(value).values()))
            limit = [value.maxlen] if isinstance(value, collections.deque) else []
            fill = _get_native_base(type(value)).__init__
            self._insertions.append(functools.partial(fill, copied, items, *limit))

    def _fill_entries(self, value: dict[Any, Any], copied: Any) -> None:
        is_ordered = isinstance(value, collections.OrderedDict)
        native: Any = collections.OrderedDict if is_ordered else dict
        entries = [tuple(map(self._refer, entry)) for entry in list(native.items(value))]
        if isinstance(value, collections.defaultdict):
            copied.default_factory = self._refer(value.default_factory)

        def insert() -> None:
            for key, item in entries:
                native.__setitem__(copied, key, item)

        if all(isinstance(key, ATOMS) for key, _ in entries):
            insert()
        else:
            self._insertions.append(insert)

    def _fill_slots(self, value: Any, copied: Any) -> None:
        for name, member in get_slots(value).items():
            object.__setattr__(copied, name, self._refer(member))

    def _copy_function(self, function: types.FunctionType) -> Any:
        if not (is_user_defined(function) or _is_wrapper(function)):
            return function
        namespace = function.__globals__
        namespace = (
            vars(self._copy_namespace(namespace)) if is_user_defined(function) else namespace
        )
        cells = tuple(map(self._refer, function.__closure__ or ()))
        copied = types.FunctionType(function.__code__, namespace, function.__name__, None, cells)
        self._register_copy(
            vars(function), self._schedule_fill(self._fill, vars(function), vars(copied))
        )
        return self._schedule_fill(self._fill_function, function, copied)

    def _fill_function(self, function: types.FunctionType, copied: types.FunctionType) -> None:
        for name in ("__module__", "__qualname__", "__defaults__", "__kwdefaults__"):
            setattr(copied, name, self._refer(getattr(function, name)))
        self._bind(copied.__globals__, get_globals(function))

    def _copy_module(self, module: types.ModuleType) -> Any:
        if not is_user_defined(module):
            return module
        copied = self._copy_namespace(vars(module))
        vars(copied)["__getattr__"] = functools.partial(getattr, module)
        self._fills.append(lambda: self._bind(vars(copied), get_slots(module)))
        return copied

    def _copy_namespace(self, original: dict[str, Any]) -> types.ModuleType:
        """Return a module with the `original` globals. Each is copied when it is reached."""
        if id(original) not in self.namespaces:
            module = self.namespaces[id(original)] = types.ModuleType("")
            vars(module).update(original)
            self._known[id(original)] = original, vars(module)
        return self.namespaces[id(original)]

    def _bind(self, namespace: dict[str, Any], names: dict[str, Any]) -> None:
        namespace.update((name, self._refer(value)) for name, value in names.items())

    def _copy_class(self, kind: type) -> type:
        is_plain = type(kind) in _PLAIN_METACLASSES and _get_native_base(kind) in _PLAIN_TYPES
        if not (is_plain and is_user_defined(kind)) or is_pytree_node(kind):
            return kind
        # A base's `__init_subclass__` might register the copy, so this class overrides it.
        hookless_base = type(
            "Quiet", (), {"__slots__": (), "__init_subclass__": lambda *_, **__: None}
        )
        members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        members |= {"__slots__": vars(kind)["__slots__"]} if "__slots__" in vars(kind) else {}
        bases = hookless_base, *map(self._refer, kind.__bases__)
        return self._schedule_fill(
            self._fill_class, kind, type(kind)(kind.__name__, bases, members)
        )

    def _fill_class(self, kind: type, copied: type) -> None:
        for name, member in vars(kind).copy().items():
            if name not in vars(copied) and name != "__del__":
                setattr(copied, name, self._refer(member))

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if is_fake(tensor):
            return tensor
        with torch.inference_mode(False):
            copied = cast_to_subclass(self._copy_elements(tensor.detach()), type(tensor))
            copied = copied if tensor.is_leaf else _attach_history(copied)
        with torch.inference_mode(copied.is_inference()):
            copied.requires_grad_(tensor.requires_grad)
        self._register_copy(vars(tensor), vars(copied))
        return self._schedule_fill(self._fill_tensor, tensor, copied)

    def _fill_tensor(self, tensor: Tensor, copied: Tensor) -> None:
        attributes = get_bindings(vars(tensor))
        self._bind(
            vars(copied), {n: attributes[n] for n in attributes.keys() - vars(copied).keys()}
        )
        if tensor.is_leaf and (gradient := tensor.grad) is not None:
            copied.grad = self._refer(gradient)

    def _copy_elements(self, tensor: Tensor) -> Tensor:
        """Copy only the elements that `tensor` covers, preserving strides, offsets and overlaps."""
        if not is_ordinary(tensor) or tensor.is_meta:
            return copy.deepcopy(tensor, self._deepcopy_memo)
        if get_storage_id(tensor) not in self._storages:
            size = tensor.untyped_storage().nbytes()
            self._storages[get_storage_id(tensor)] = torch.UntypedStorage(
                size, device=tensor.device
            )
        location = self._storages[get_storage_id(tensor)], tensor.storage_offset()
        copied = tensor.new_empty(0).set_(*location, tensor.shape, tensor.stride())
        unexpanded = tuple(slice(None if stride else 1) for stride in tensor.stride())
        copied[unexpanded].copy_(tensor[unexpanded])
        return copied


def copy_tensors(values: list[Any]) -> list[Any]:
    """Return `values` with each tensor copied. The copies overlap as the originals do."""
    copier = DeepCopier()
    return [copier.copy_value(value) if isinstance(value, Tensor) else value for value in values]


def _copy_buffer_or_generator(value: Any) -> Any:
    """Return a copy of `value` if it is a buffer or a user's generator, or None for other types."""
    if any(value is default for default in DEFAULT_GENERATORS) or isinstance(
        value, random.SystemRandom
    ):
        return value
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if isinstance(value, numpy.ndarray):
        return value.copy("K") if value.flags.writeable else value
    return copy.deepcopy(value) if isinstance(value, (*GENERATORS, *BUFFERS)) else None


def _get_native_base(kind: type) -> Any:
    """Return the base class that allocates the instances of `kind`."""
    allocators = ((base, vars(base).get("__new__")) for base in kind.__mro__)
    return next(base for base, new in allocators if isinstance(new, types.BuiltinFunctionType))


def _is_wrapper(function: types.FunctionType) -> bool:
    """Return whether `function` is a library closure that may wrap user code, like a decorator."""
    library = sys.modules.get(function.__module__)
    is_exported = library and vars(library).get(function.__name__) is function
    is_spotweld_function = function.__globals__["__name__"].startswith("spotweld.")
    is_in_library = is_exported and library is not None and not is_user_defined(library)
    return bool(function.__closure__) and not (is_spotweld_function or is_in_library)


class _NewHistory(torch.autograd.Function):
    """Makes a tensor a result of autograd, with a history that ends at an anchor."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


def _attach_history(tensor: Tensor) -> Tensor:
    """Return `tensor` as a non-leaf, which may be modified in place as its original may."""
    with torch.enable_grad():
        anchor = torch.zeros((), requires_grad=True)
        return _NewHistory.apply(anchor, [tensor])  # type: ignore[no-untyped-call, no-any-return]
