"""Detects a function's side effects on Python objects, which a traced call would not repeat.

The function has a dry run on a deep copy of all reachable state. Any change to the copy comes from
the function, not from another thread, and nothing needs to be rolled back.
"""

from __future__ import annotations

import io
import multiprocessing.queues
import pickle
import queue
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import Tensor

from spotweld.errors import TraceError
from spotweld.frontend.trace.objects import (
    describe,
    find_changed_names,
    get_bindings,
    walk_references,
)
from spotweld.frontend.trace.replica import (
    BUFFERS,
    DEFAULT_GENERATORS,
    GENERATORS,
    MEMO,
    DeepCopier,
    Value,
)
from spotweld.torch_internals.dispatch import disable_torch_function
from spotweld.torch_internals.tensors import is_fake, use_real_tensors

_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
_NUMPY_RANDOM_CAUSE = "draws from NumPy's random generator"


class State(NamedTuple):
    owner: Any
    bindings: dict[Any, Any]
    inner: bytes | None


def capture_state(value: Any) -> State:
    return State(value, get_bindings(value), serialize_inner_state(value))


def describe_first_change(states: list[State]) -> str:
    """Return an error message for the first change since `states` were captured, or ""."""
    for value, before, inner in states:
        for name in find_changed_names(value, before):
            if not isinstance(get_bindings(value).get(name), types.ModuleType):  # As by an import.
                subject = describe(value, name, [state.owner for state in states])
                advice = " Update a tensor in place, or return the new value."
                return format_side_effect(f"rebinds {subject}") + advice
        if serialize_inner_state(value) != inner:
            return format_side_effect(_describe_change(value))
    return ""


class DryRunCopier(DeepCopier):
    """Also substitutes stubs for uncopyable objects, so that using one raises before any effect."""

    def __init__(self) -> None:
        super().__init__()
        self._initial: list[State] = []  # The initial state of each copy.
        self._error_message = ""

    def copy_value(self, value: Value) -> Value:
        copied = super().copy_value(value)
        added = self.copies[len(self._initial) :]
        self._initial += map(capture_state, added)
        return copied

    def describe_side_effect(self) -> str:
        """Return an error message for the function's first side effect, or ""."""
        return describe_first_change(self._initial) or self._error_message

    def _create_raising_stub(self, cause: str) -> Callable[..., NoReturn]:
        def raise_error(*args: Any, **kwargs: Any) -> NoReturn:
            # The message is stored, since the function may catch the exception.
            self._error_message = format_side_effect(cause)
            raise TraceError(self._error_message)

        return raise_error

    def _start(self, value: Any) -> Any:
        if isinstance(value, torch.Generator) or torch.nn.parameter.is_lazy(value):
            return value  # Fake ops do not advance a generator, and reject lazy tensors.
        if type(value) is MEMO:
            return self._wrap_memo(value)
        if value is numpy or value is numpy.random:
            return self._create_guarded_module(value)
        if _is_numpy_random_function(value):
            return self._create_raising_stub(_NUMPY_RANDOM_CAUSE)
        if isinstance(value, _QUEUES):
            uses = dict.fromkeys(
                ("get", "get_nowait", "put", "put_nowait"),
                self._create_raising_stub("uses a queue"),
            )
            return types.SimpleNamespace(**uses, qsize=value.qsize, empty=value.empty)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, _QUEUES):
            return getattr(self._refer(value.__self__), value.__name__, value)
        copied = super()._start(value)
        if copied is value and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            stub = self._create_raising_stub(f"advances an iterator (a {type(value).__name__})")
            return type("Iterator", (Iterator,), {"__next__": stub, "send": stub})()
        return copied

    def _copy_elements(self, tensor: Tensor) -> Tensor:
        """Return `tensor` itself, since the function's ops receive only a fake of it."""
        return tensor

    def _create_guarded_module(self, module: types.ModuleType) -> types.ModuleType:
        """Return a proxy of the NumPy `module` in which the default generator's functions raise.

        A profile function does not observe their calls.
        """

        def get_member(name: str) -> Any:
            member = getattr(module, name)
            return (
                self.copy_value(member)
                if member is numpy.random or _is_numpy_random_function(member)
                else member
            )

        guarded = types.ModuleType(module.__name__)
        vars(guarded)["__getattr__"] = get_member
        return guarded

    def _wrap_memo(self, memo: Any) -> Callable[..., Any]:
        """Return a wrapper that fills the `lru_cache` `memo` with real tensors, as eager would.

        The recorded run then hits those entries, and leaves no fake tensor in the cache.
        """
        calls, capacity = set(), memo.cache_parameters()["maxsize"]

        def call(*args: Any, **kwargs: Any) -> Any:
            args = tuple(map(self.get_original, args))
            kwargs = {name: self.get_original(value) for name, value in kwargs.items()}
            if any(map(is_fake, walk_references([args, kwargs], {}, follow_code=False))):
                self._create_raising_stub(f"caches {memo.__name__} by a tensor")()
            calls.add((args, *kwargs.items()))
            if capacity is not None and len(calls) > capacity:
                self._create_raising_stub(
                    f"evicts its own entries from the cache of {memo.__name__}"
                )()
            with disable_torch_function(), use_real_tensors():
                return self.copy_value(memo(*args, **kwargs))

        return memo.__wrapped__ if capacity == 0 else call


def format_side_effect(cause: str) -> str:
    return f"the function {cause}, which a traced call would not do."


def _is_numpy_random_function(value: Any) -> bool:
    is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
    return value is numpy.random.seed or (is_method and value.__self__ is DEFAULT_GENERATORS[1])


def serialize_inner_state(value: Any) -> bytes | None:
    """Return the bytes of a buffer or the state of a generator, which `get_bindings` omits."""
    if isinstance(value, BUFFERS):
        return value.tobytes() if isinstance(value, numpy.ndarray) else bytes(value)
    has_state = isinstance(value, GENERATORS)
    return pickle.dumps(value) if has_state and not isinstance(value, random.SystemRandom) else None


def _describe_change(value: Any) -> str:
    if isinstance(value, GENERATORS):
        is_pythons = isinstance(value, random.Random)
        return "draws from Python's random generator" if is_pythons else _NUMPY_RANDOM_CAUSE
    return "modifies a NumPy array" if isinstance(value, numpy.ndarray) else "modifies a buffer"
