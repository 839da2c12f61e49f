"""Loads groups of CPU kernels as Python builtins, without PyTorch. The caller supplies threads."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from spotweld.binaries import HostCode, PhaseWords, TableHeader
from spotweld.runtime.loader import Library
from spotweld.runtime.platform import get_heap_functions, get_symbol_address

_METH_FASTCALL = 0x80
_PYTHON_API = """PyBytes_AsString PyTuple_GetItem PyLong_AsLongLong PyLong_FromLongLong
    PyObject_CallOneArg Py_DecRef PyEval_SaveThread PyEval_RestoreThread
    PyBytes_FromStringAndSize"""


class Framework(NamedTuple):
    """What the launcher needs from the library that provides its threads and tensors."""

    header: TableHeader
    # Gives the address of a tensor that the header's own function cannot read.
    address_of: Callable[[Any], int]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def _load_launcher(object_code: bytes) -> tuple[_MethodDefinition, Library]:
    imports = {name: get_symbol_address(ctypes.pythonapi, name) for name in _PYTHON_API.split()}
    library = Library(object_code, ["launch"], imports | get_heap_functions())
    return _MethodDefinition(b"launch", library.get_address("launch"), _METH_FASTCALL), library


class CpuKernels:
    """A program's CPU code, mapped into the process."""

    def __init__(self, code: HostCode, framework: Framework):
        self._framework, self._launcher = framework, _load_launcher(code.launcher)
        self._library = Library(code.object_code, code.functions, get_heap_functions(), code.linked)

    def create_builtin(
        self, phases: Iterable[PhaseWords], tensors: int
    ) -> Callable[..., int | bytes]:
        """Returns a function that runs `phases`, and returns 0 or the status of a failed check.

        `tensors` is the count of its tensor arguments, which precede its integers. If `phases` is
        empty, it only returns those addresses and integers, as bytes.
        """
        phases = list(phases)
        header = self._framework.header._replace(
            # An object's type is the last of the fields that all objects have.
            type_offset=object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),
            tensors=tensors,
            phases=len(phases),
        )
        words = (word for phase in (header, *phases) for word in phase)
        table = array(
            "q", [self._library.get_address(w) if isinstance(w, str) else w for w in words]
        )
        # Holding the libraries in the function keeps their code mapped for as long as it lives.
        owner = table.tobytes(), self._framework.address_of, self._library, self._launcher
        builtin: Callable[..., int | bytes] = _new_builtin(self._launcher[0], owner, None)
        return builtin
