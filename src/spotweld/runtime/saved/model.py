"""`spotweld.load`, and the callable that it returns."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy

from spotweld.errors import SavedProgramError
from spotweld.runtime.failures import fail
from spotweld.runtime.loader import Library, get_architecture
from spotweld.runtime.platform import get_heap_functions, get_wait_functions
from spotweld.runtime.saved import container
from spotweld.runtime.saved.buffers import Buffers
from spotweld.runtime.saved.host.library import load_host
from spotweld.runtime.saved.results import count_result_words, read_results
from spotweld.runtime.saved.signature import Arguments, Array, Tree, build_results, list_leaves
from spotweld.runtime.saved.threads import MAX_THREADS, Pool, get_default_thread_count
from spotweld.runtime.saved.weights import Weights, open_weights
from spotweld.saved_interface import EXPORTS, PARALLEL_FOR, RUN, Host

_Word = ctypes.c_int64


def load(path: str | os.PathLike[str], threads: int | None = None) -> SavedProgram:
    """Loads a file that `spotweld.save` wrote. It holds code, so trust it as a shared library.

    `threads` defaults to OMP_NUM_THREADS, or else to the physical cores that the process's affinity
    and quota allow.
    """
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise ValueError(f"threads is {threads!r}, but must be from 1 to {MAX_THREADS}")
    with open(path, "rb") as file:
        header = container.read_header(path, file)
        choose_target(path, header.description)
        weights = open_weights(file, header, load_host(header.description, header.code))
    container.verify_data(path, header, weights.data)
    return SavedProgram(Image(str(path), header.description, header.code, weights), threads)


def choose_target(path: object, description: Tree) -> Tree:
    """Returns the first target in `description` that this processor can run."""
    if description["system"] != sys.platform:
        system = description["system"]
        raise SavedProgramError(f"{path} was saved for {system}. Save it again on {sys.platform}.")
    for target in description["targets"]:
        is_native = target["architecture"] == get_architecture()
        if is_native and _get_host_features().issuperset(target["features"]):
            return target  # type: ignore[no-any-return]
    names = ", ".join(dict.fromkeys(target["name"] for target in description["targets"]))
    raise SavedProgramError(f"{path} has code for {names}, and this processor runs none of them")


@functools.cache
def _get_host_features() -> frozenset[str]:
    return frozenset(name for name, is_on in llvm.get_host_cpu_features().items() if is_on)


class Image(NamedTuple):
    """The immutable contents of a loaded file, which copies of a program share."""

    path: str
    description: Tree
    code: bytes
    weights: Weights

    def __deepcopy__(self, memo: dict[int, Any]) -> Image:
        return self


class _Process(NamedTuple):
    """The state that a forked child cannot inherit."""

    pool: Pool
    host: bytes  # A `Host` without its last word, the context.
    lock: contextlib.AbstractContextManager[Any]  # Serialises calls if there are buffers.


class SavedProgram:
    """Takes and returns NumPy arrays, or tensors if it is given any.

    A copy or a pickle of it has the current values of its buffers, and does not need the file.
    """

    def __init__(self, image: Image, threads: int | None, buffers: Mapping[str, Any] = {}):
        description, target = image.description, choose_target(image.path, image.description)
        self._image, self._requested_threads = image, threads
        self.target: str = target["name"]
        self._buffers = Buffers(description["buffers"], image.weights.data)
        self._buffers.update(buffers)
        self._signature = description["signature"]
        results = self._signature["results"]
        self._has_choice = results["kind"] == "choice"
        trees = results["items"] if self._has_choice else [results]
        self._results = [(tree, list_leaves(tree)) for tree in trees]
        word_count = max(count_result_words(leaves) for _, leaves in self._results)
        self._create_result_words = _Word * (word_count + 2 * self._has_choice)
        self._failures = [(getattr(builtins, kind), text) for kind, text in target["failures"]]
        self._host = load_host(description, image.code)
        first, *others = (image.code[start:stop] for start, stop in target["objects"])
        self._library = Library(first, EXPORTS, get_heap_functions(), others)
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 2, *[ctypes.c_void_p] * 2)(
            self._library.get_address(RUN)
        )
        self._processes = {os.getpid(): self._start_threads()}

    @property
    def threads(self) -> int:
        return self._get_process().pool.thread_count

    @property
    def buffers(self) -> dict[str, Array]:
        """The arrays that it modifies and keeps between calls, by name. Assignment copies."""
        return self._buffers

    @buffers.setter
    def buffers(self, values: Mapping[str, Any]) -> None:
        if missing := [name for name in self._buffers if name not in values]:
            raise ValueError(f"buffers must have all of {list(self._buffers)}, but lacks {missing}")
        self._buffers.update(values)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._get_process().lock:
            buffers = {name: numpy.array(array) for name, array in self._buffers.items()}
        return SavedProgram, (self._image, self._requested_threads, buffers)

    def _start_threads(self) -> _Process:
        thread_count = self._requested_threads or get_default_thread_count()
        pool, addresses = Pool(self._host, self._library, thread_count), self._host.addresses
        yield_thread, sleep = get_wait_functions()
        host = Host(
            weights=self._image.weights.data.ctypes.data,
            threads=pool.thread_count,
            parallel_for=self._library.get_address(PARALLEL_FOR),
            pool=pool.address,
            yield_thread=yield_thread,
            sleep=sleep,
            allocate=addresses["allocate"],
            release=addresses["release"],
            context=0,
        )
        # It is reentrant, since a signal handler may call the program while a call is returning.
        lock = threading.RLock() if self._buffers else contextlib.nullcontext()
        return _Process(pool, struct.pack(f"{len(host) - 1}q", *host[:-1]), lock)

    def _get_process(self) -> _Process:
        process_id = os.getpid()
        # If threads of a forked child race here, `setdefault` gives them all the same lock.
        return self._processes.get(process_id) or self._processes.setdefault(
            process_id, self._start_threads()
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(self._signature, args, kwargs)
        context, results = self._host.create_context(), self._create_result_words()
        try:
            self._execute(arguments, context, results)
            words = iter(results)
            # The index of a choice comes first, in two words like any scalar result.
            tree, leaves = self._results[(next(words), next(words))[0] if self._has_choice else 0]
            return build_results(
                tree, read_results(leaves, words, self._host, arguments.has_tensors)
            )
        except BaseException:
            # The traceback would keep the context, and so its blocks.
            self._host.release_context(context)
            raise

    def _execute(self, arguments: Arguments, context: Any, results: Any) -> None:
        _pool, host, lock = self._get_process()
        host += struct.pack("q", ctypes.addressof(context))
        addresses = [array.ctypes.data for array in arguments.arrays]
        status, weights = (_Word * 3)(), self._image.weights
        weights.require_intact()
        if arguments.written_tensors:
            sys.modules["torch"].autograd.graph.increment_version(arguments.written_tensors)
        with lock:
            words = arguments.sizes + addresses
            if self._buffers:
                binding = self._buffers.bind()
                binding.require_disjoint(arguments, addresses)
                words += binding.addresses
            self._run(host, struct.pack(f"{len(words)}q", *words), results, status)
        weights.require_intact()
        if status[0]:
            fail(self._failures, bytes(status))
