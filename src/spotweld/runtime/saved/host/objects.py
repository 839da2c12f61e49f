"""Compiles the host's native code, for a file that is being saved or for this process."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from spotweld.binaries import get_relocation_options
from spotweld.runtime.saved.host.allocator import define_allocator
from spotweld.runtime.saved.host.pthreads import define_threads
from spotweld.runtime.saved.host.records import REVISION


@cache
def compile_host(architecture: str) -> bytes:
    """Returns a relocatable object for any processor of `architecture`, under this system."""
    module = ir.Module("host")
    module.triple = f"{architecture}-{llvm.get_process_triple().partition('-')[2]}"
    define_allocator(module)
    if sys.platform != "win32":
        define_threads(module)
    if sys.platform == "linux":
        # It imports `fcntl`, which Windows lacks.
        from spotweld.runtime.saved.host.leases import define_leases

        define_leases(module, architecture)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The time of these functions is spent in libc, so optimising them would gain nothing.
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        opt=0, **get_relocation_options(module.triple)
    )
    return bytes(machine.emit_object(parsed))


def append_host_objects(description: dict[str, Any], code: bytes) -> tuple[dict[str, Any], bytes]:
    """Returns a file's `description` and `code`, with an object for each of its architectures."""
    ranges = {}
    for target in description.get("targets", ()):
        if (architecture := target["architecture"]) not in ranges:
            start = len(code)
            code += compile_host(architecture)
            ranges[architecture] = [start, len(code)]
    return description | {"host": {"revision": REVISION, "objects": ranges}}, code
