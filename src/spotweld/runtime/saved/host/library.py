"""Loads the host's native code, once for the process, and wraps its resources as Python objects.

Python discards an exception that a signal handler raises inside a callback or a `__del__`. So the
destructors here are native functions, which execute no bytecode.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping
from typing import Any

from spotweld.runtime.loader import Library, get_architecture
from spotweld.runtime.platform import get_heap_functions
from spotweld.runtime.saved.host.records import REVISION, THREAD_WORDS, LeaseField, ThreadField

_FUNCTIONS = ["allocate", "release", "release_context", "transfer"]
if sys.platform != "win32":
    _FUNCTIONS += ["wait", "wake", "start_thread", "join_thread"]
if sys.platform == "linux":
    _FUNCTIONS += ["watch_lease", "stop_watching", "detach", "close_lease"]

# Makes a native callable receive the instance, as a Python function in a class does.
_create_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)


class HostLibrary:
    """`addresses` has each function by its name, without the prefix `spotweld_`."""

    def __init__(self, object_code: bytes):
        symbols = {name: f"spotweld_{name}" for name in _FUNCTIONS}
        self._library = Library(object_code, symbols.values(), get_heap_functions())
        self.addresses = {
            name: self._library.get_address(symbol) for name, symbol in symbols.items()
        }
        # These two are brief, so they keep the GIL.
        self.transfer = self._bind("transfer", 2, ctypes.PYFUNCTYPE)
        self.release_context = self._bind("release_context", 1, ctypes.PYFUNCTYPE)
        self.create_context = _define_record("Context", 1, self.release_context)
        if sys.platform != "win32":
            self._start_thread = self._bind("start_thread", 2)
            self._create_thread = _define_record(
                "Thread", THREAD_WORDS, self._bind("join_thread", 1)
            )
        if sys.platform == "linux":
            self.detach = self._bind("detach", 1)
            self.create_lease = _define_record(
                "Lease", len(LeaseField), self._bind("close_lease", 1)
            )

    def _bind(self, name: str, parameter_count: int, prototype: Any = ctypes.CFUNCTYPE) -> Any:
        parameters = [ctypes.c_void_p] * parameter_count
        return prototype(ctypes.c_int64, *parameters)(self.addresses[name])

    def create_thread(self, function: int, stop: int, argument: Any, index: int = 0) -> Any:
        """Returns a record of `ThreadField`s. Releasing it stops and joins the thread.

        `argument` is a ctypes object, which the record keeps alive.
        """
        thread = self._create_thread()
        thread[: ThreadField.HANDLE] = function, stop, ctypes.addressof(argument), index
        thread.argument = argument
        return thread

    def start_thread(self, thread: Any, name: str) -> None:
        if error := self._start_thread(thread, name.encode()):
            raise OSError(error, f"cannot start the thread {name}: {os.strerror(error)}")


def _define_record(name: str, word_count: int, destructor: Any) -> Any:
    """Returns a ctypes array type whose instances pass their address to `destructor`."""
    return type(name, (ctypes.c_int64 * word_count,), {"__del__": _create_method(destructor)})


# Never unloaded, since results outlive their programs.
_libraries: list[HostLibrary] = []


def load_host(description: Mapping[str, Any], code: bytes) -> HostLibrary:
    """The first call takes the object from a file's `code`, or compiles one if it has none."""
    if not _libraries:
        host, architecture = description.get("host", {}), get_architecture()
        if host.get("revision") == REVISION:
            object_code = code[slice(*host["objects"][architecture])]
        else:
            from spotweld.runtime.saved.host.objects import compile_host

            object_code = compile_host(architecture)
        _libraries.append(HostLibrary(object_code))
    return _libraries[0]
