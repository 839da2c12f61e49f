"""Atomic operations on 64-bit words, and the pause of a thread that spins on one."""

from __future__ import annotations

from spotweld.codegen.cpu.runtime.tables import get_word_address
from spotweld.codegen.llvm import Function, Register
from spotweld.codegen.machine import Machine


def load(words: Register, index: int | Register, ordering: str) -> Register:
    address = get_word_address(words, index)
    return words.code.assign(f"load atomic i64, {address} {ordering}, align 8", "i64")


def store(words: Register, index: int | Register, value: Register, ordering: str) -> None:
    words.code.emit(f"store atomic {value}, {get_word_address(words, index)} {ordering}, align 8")


def exchange(address: Register, new: Register) -> Register:
    return address.code.assign(f"atomicrmw xchg {address}, {new} acq_rel", "i64")


def compare_exchange(
    address: Register, expected: Register, new: Register, ordering: str = "monotonic"
) -> Register:
    """Stores `new` at `address` if the word equals `expected`, and returns whether it did."""
    code = address.code
    pair = code.assign(f"cmpxchg {address}, {expected}, {new} {ordering} monotonic", "{i64, i1}")
    return code.assign(f"extractvalue {pair}, 1", "i1")


def pause(code: Function, machine: Machine) -> None:
    if machine.triple.startswith("x86"):
        code.call("llvm.x86.sse2.pause", [])
    elif machine.triple.startswith(("aarch64", "arm64")):
        # Arm's own `yield` takes no time on most cores. This barrier is about as slow as pause.
        code.call("llvm.aarch64.isb", [code.make_constant(15, "i32")])
