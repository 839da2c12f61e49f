"""Stops a function that is being traced before it changes a random generator of the process."""

from __future__ import annotations

import random
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from spotweld.errors import TraceError
from spotweld.frontend.trace.rehearsal import format_side_effect
from spotweld.frontend.trace.replica import DEFAULT_GENERATORS

_SEEDING = ("manual_seed", "seed", "set_state", "set_offset", "graphsafe_set_state")
# These packages use random numbers internally, and the values never reach a tensor.
_EXEMPT_PACKAGES = ("torch", "sympy", "tempfile", "importlib", "_frozen_importlib")
_NEW_GENERATOR = "draws from a new random generator of Python or NumPy"


class GeneratorMonitor(torch.overrides.TorchFunctionMode):
    """Installs a profile function on this thread, to observe calls of native generator methods.

    As a function mode, it suspends profiling during PyTorch's ops, which would be slowed down.
    """

    def __enter__(self) -> None:
        self._previous: Any = sys.getprofile()
        self._error: TraceError | None = None
        super().__enter__()  # type: ignore[no-untyped-call]
        sys.setprofile(self._handle_event)

    def __exit__(self, *error: Any) -> None:
        sys.setprofile(self._previous if callable(self._previous) else None)
        if hasattr(self._previous, "enable"):  # cProfile has no Python function to restore.
            self._previous.enable()
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if self._error:  # The function may have caught it.
            raise self._error

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            return function(*args, **(kwargs or {}))
        finally:
            sys.setprofile(profiler)

    def _handle_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if cause := _describe_generator_use(frame, event, callee):
            self._error = TraceError(format_side_effect(cause))
            raise self._error


def _describe_generator_use(frame: FrameType, event: str, callee: Any) -> str:
    owner = getattr(callee, "__self__", None) if event == "c_call" else None
    if isinstance(owner, torch.Generator) and callee.__name__ in _SEEDING:
        return "seeds a random generator of PyTorch, or rewinds one as fork_rng does"
    if frame.f_globals is vars(random) and event == "c_call":
        is_unseeded = frame.f_code.co_name == "seed" and frame.f_locals.get("a") is None
        if is_unseeded or callee.__name__ == "urandom":
            return "" if _get_calling_package(frame) in _EXEMPT_PACKAGES else _NEW_GENERATOR
    if owner is DEFAULT_GENERATORS[0] and callee.__name__ != "getstate":
        return (
            ""
            if _get_calling_package(frame) in _EXEMPT_PACKAGES
            else "draws from Python's random generator"
        )
    return ""


def _get_calling_package(frame: FrameType) -> str:
    """Return the name of the package that requested a random number in `frame`."""
    frames = (caller for caller, _ in traceback.walk_stack(frame))
    packages = (caller.f_globals.get("__name__", "").partition(".")[0] for caller in frames)
    return next(
        (package for package in packages if package not in ("random", "secrets", "numpy")), ""
    )
