"""Maps object code into the process."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Iterable, Mapping
from functools import lru_cache

import llvmlite.binding as llvm

# A linker retains 9 KB for every library it has loaded, so each is replaced after this many.
_LIBRARIES_PER_LINKER = 64

_serial = itertools.count()


@lru_cache(maxsize=1)
def _get_linker(generation: int) -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, at times too far to reach each other, and
    # then aborts. Windows has only that one.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


def get_architecture() -> str:
    return str(llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64"))


class Library:
    """Loaded code, which is unmapped when this object is released."""

    def __init__(
        self,
        code: bytes,
        exports: Iterable[str],
        imports: Mapping[str, int] = {},
        linked: Iterable[bytes] = (),
    ):
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for linked_object in linked:
            builder.add_object_img(linked_object)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        library_id = next(_serial)
        linker = _get_linker(library_id // _LIBRARIES_PER_LINKER)
        self._tracker = builder.link(linker, f"spotweld{library_id}")
        # The linker has to outlive the tracker, even where a cycle is collected.
        weakref.finalize(self, _release, self._tracker, linker).atexit = False

    def get_address(self, name: str) -> int:
        return int(self._tracker[name])


def _release(tracker: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    tracker.close()
