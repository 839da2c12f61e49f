"""Tensors in native code, and the reference-counted memory blocks that contain them.

The steps name and free tensors as Python would, so blocks have reference counts too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from spotweld.codegen.cpu.runtime.tables import read_word, write_word
from spotweld.codegen.elements import from_memory, get_memory_type
from spotweld.codegen.llvm import Function, Register
from spotweld.graph.dtypes import DType
from spotweld.graph.nodes import Failure
from spotweld.runtime.arenas import ALIGNMENT
from spotweld.saved_interface import Host

_OUT_OF_MEMORY = Failure(MemoryError, "out of memory for a tensor")


class Array(NamedTuple):
    address: Register
    block: Register  # Null if the memory is the caller's.
    dtype: DType
    # Only a tensor that goes through a call needs these. Kernels and views know their layouts.
    shape: Sequence[Register] = ()
    strides: Sequence[Register] = ()

    def load_scalar(self) -> Register:
        """Loads the first element as a Python scalar: a double or an i64."""
        element = self.address.code.load(self.address, get_memory_type(self.dtype))
        value = from_memory(element, self.dtype)
        if self.dtype.is_float:
            return value.convert("fpext", "double")
        return value.convert("sext" if self.dtype.kind == "signed" else "zext", "i64")


# A tensor, a scalar, None, or a list of those.
Value: TypeAlias = "Array | Register | list[Value] | None"


def flatten_registers(value: Value) -> list[Register]:
    if isinstance(value, Array):
        return [value.address, value.block, *value.shape, *value.strides]
    if isinstance(value, list):
        return [register for item in value for register in flatten_registers(item)]
    return [] if value is None else [value]


def unflatten_registers(value: Value, registers: Iterator[Register]) -> Value:
    """Rebuilds a value with the structure of `value` from the flattened `registers`."""
    if isinstance(value, Array):
        address, block = next(registers), next(registers)
        shape, strides = (
            [next(registers) for _ in sizes] for sizes in (value.shape, value.strides)
        )
        return Array(address, block, value.dtype, shape, strides)
    if isinstance(value, list):
        return [unflatten_registers(item, registers) for item in value]
    return None if value is None else next(registers)


def load_host_field(host: Register, name: str, element: str = "ptr") -> Register:
    return read_word(host, Host._fields.index(name), element)


class Heap:
    """Allocates through the host, which also frees the blocks that a failed call leaks."""

    def __init__(self, host: Register, status: Register, failures: list[Failure]):
        self.code: Function = host.code
        self.host, self.status, self._failures = host, status, failures
        self.null = Register(self.code, "null", "ptr")

    def load_field(self, name: str, element: str = "ptr") -> Register:
        return load_host_field(self.host, name, element)

    def require(self, condition: Register, failure: Failure) -> None:
        """Ends the whole call with `failure` unless `condition` holds."""
        if failure not in self._failures:
            self._failures.append(failure)
        with self.code.emit_if(~condition, rare=True):
            write_word(self.status, 0, self.code.make_constant(self._failures.index(failure) + 1))
            self.code.emit("ret void")

    def allocate(self, size: Register, dtype: DType, is_arena: bool = False) -> Array:
        """Allocates `size` bytes in a block whose first word is its reference count."""
        code, block_pointer = self.code, self.code.allocate_stack("ptr", 1)
        code.store(block_pointer, self.null)
        request = [size + ALIGNMENT, code.make_constant(is_arena), block_pointer]
        code.call(self.load_field("allocate"), [self.load_field("context"), *request])
        block = code.load(block_pointer, "ptr")
        self.require(block.ne(self.null), _OUT_OF_MEMORY)
        write_word(block, 0, code.make_constant(1))
        return Array(code.compute_address(block, "i8", ALIGNMENT), block, dtype)

    def retain(self, value: Value) -> Value:
        self._update_reference_count(value, 1)
        return value

    def release(self, value: Value) -> None:
        self._update_reference_count(value, -1)

    def _update_reference_count(self, value: Value, change: int) -> None:
        for item in value if isinstance(value, list) else ():
            self._update_reference_count(item, change)
        if isinstance(value, Array) and value.block is not self.null:
            with self.code.emit_if(value.block.ne(self.null)):
                write_word(value.block, 0, reference_count := read_word(value.block, 0) + change)
                if change < 0:
                    with self.code.emit_if(reference_count.eq(0)):
                        self.code.call(
                            self.load_field("release"), [self.load_field("context"), value.block]
                        )

    def copy(self, source: Array, strides: Sequence[Register], size: Register) -> Array:
        """Copies `source` to `strides`, one element at a time. Only control flow needs this."""
        code, element = self.code, get_memory_type(source.dtype)
        target = self.allocate(size, source.dtype)._replace(shape=source.shape, strides=strides)
        with contextlib.ExitStack() as loops:
            read, written = source.address, target.address
            for extent, old, new in zip(source.shape, source.strides, strides, strict=True):
                position = loops.enter_context(code.emit_loop(0, extent)).counter
                read = code.compute_address(read, element, position * old)
                written = code.compute_address(written, element, position * new)
            code.store(written, code.load(read, element))
        return target


class Slot:
    """A value that branches or iterations assign to."""

    def __init__(self, code: Function):
        self._code = code
        self._template: Value = None
        self._addresses: list[Register] = []

    def assign(self, value: Value) -> None:
        registers = flatten_registers(value)
        if self._template is None:
            self._template, self._addresses = (
                value,
                [self._code.allocate_stack("i64", 1) for _ in registers],
            )
        for address, register in zip(self._addresses, registers, strict=True):
            self._code.store(address, register)

    def read(self) -> Value:
        pairs = zip(self._addresses, flatten_registers(self._template), strict=True)
        loaded = [self._code.load(address, register.element) for address, register in pairs]
        return unflatten_registers(self._template, iter(loaded))
