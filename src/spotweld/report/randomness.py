"""Lets a call generate random numbers without advancing the generators of the process."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from spotweld.frontend.importer import library
from spotweld.torch_internals.dispatch import DispatchMode, OpOverload, get_schema


@contextlib.contextmanager
def restore_generators_on_exit() -> Iterator[None]:
    """Restores the generators' states on exit, unless another thread ran and may have used them."""
    initial_times, restore = _read_other_thread_cpu_times(), _fork_torch_generators()
    restore.callback(random.setstate, random.getstate())
    restore.callback(numpy.random.set_state, numpy.random.get_state())
    try:
        yield
    finally:
        # A thread that is new was started by the call itself, or by one that has then run.
        if _read_other_thread_cpu_times().items() >= initial_times.items():
            restore.close()


def _read_other_thread_cpu_times() -> dict[int, Any]:
    """Returns the CPU time of each other thread, or a unique object where it is unavailable."""
    cpu_times = {thread: object() for thread in sys._current_frames()}
    for thread in threading.enumerate() if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # The thread has just ended.
            # This is how Linux numbers a thread's clock. Asking pthreads is unsafe once it ends.
            clock = ~(thread.native_id or 0) << 3 | 6
            cpu_times[thread.ident or 0] = time.clock_gettime_ns(clock)
    del cpu_times[threading.get_ident()]
    return cpu_times


def _fork_torch_generators() -> contextlib.ExitStack:
    restore = contextlib.ExitStack()
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        restore.callback(generator.set_state, generator.get_state())
    return restore


class GeneratorCopies:
    """Private generators, each of which starts from the state that its original had at first."""

    def __init__(self) -> None:
        self._states: dict[tuple[torch.device, int], torch.Tensor] = {}

    def create_copy(self, original: torch.Generator) -> torch.Generator:
        state = self._states.setdefault(_get_generator_key(original), original.get_state())
        return torch.Generator(original.device).set_state(state)


def _get_generator_key(generator: torch.Generator) -> tuple[torch.device, int]:
    """Returns a key for `generator`. Its `id` is unstable: each op gets a new Python wrapper."""
    return generator.device, generator.initial_seed()


class IsolatedRngMode(DispatchMode):
    """Makes random ops use copies of their generators. Equal `copies` give equal numbers."""

    supports_higher_order_operators = True

    def __init__(self, copies: GeneratorCopies):
        super().__init__()  # type: ignore[no-untyped-call]
        self._copies = copies
        self._generators: dict[tuple[torch.device, int], torch.Generator] = {}

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if library.has_driver(op):
            with self:
                return library.get_entry_point(op)(*args, **kwargs)
        if not _is_random_op(op):
            return op(*args, **kwargs)
        if seedable := _find_generator_overload(op):
            names = [argument.name for argument in get_schema(op).arguments]
            named = dict(zip(names, args, strict=False)) | kwargs
            return seedable(**named | {"generator": self._get_generator(named)})
        # Such an op, like dropout on a GPU, can use only the default generator, so restore that.
        with _fork_torch_generators():
            return op(*args, **kwargs)

    def _get_generator(self, arguments: dict[str, Any]) -> torch.Generator:
        devices = [value.device for value in arguments.values() if isinstance(value, torch.Tensor)]
        device = torch.device(arguments.get("device") or next(iter(devices), "cpu"))
        original = arguments.get("generator") or torch.default_generator
        if device.type == "cuda" and original is torch.default_generator:
            original = torch.cuda.default_generators[device.index or 0]
        if _get_generator_key(original) not in self._generators:
            self._generators[_get_generator_key(original)] = self._copies.create_copy(original)
        return self._generators[_get_generator_key(original)]


def _is_random_op(op: Any) -> bool:
    name = library.get_target_name(op)
    if not isinstance(op, OpOverload):
        return name == "run_and_save_rng_state"
    # Attention on the CPU has the tag, but no dropout.
    return torch.Tag.nondeterministic_seeded in op.tags and "attention_for_cpu" not in name


@functools.cache
def _find_generator_overload(op: Any) -> Any:
    """Returns `op` or its overload that differs only in taking a generator, or else None."""
    if not isinstance(op, OpOverload):
        return None
    expected = _get_parameters(op) | {("generator", "Optional[Generator]")}
    overloads = [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]
    return next(
        (overload for overload in (op, *overloads) if _get_parameters(overload) == expected), None
    )


def _get_parameters(op: OpOverload) -> set[tuple[str, str]]:
    return {(argument.name, str(argument.type)) for argument in get_schema(op).arguments}
