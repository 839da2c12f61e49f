"""Generates the allocator of saved programs, on `malloc`.

A context is one word, the head of a list of the blocks that it owns. Every live block is in such a
list, so releasing a context frees whatever a failed or interrupted call has left.
"""

from __future__ import annotations

import mmap
import sys

from llvmlite import ir

from spotweld.runtime.arenas import ALIGNMENT, MAX_RETAINED_BYTES
from spotweld.runtime.platform import HUGE_BUFFER_BYTES
from spotweld.runtime.saved.host.builder import WORD, FunctionBuilder, Value, to_word

# The words before a block. _LINK is the address of the word that points to the block.
_NEXT, _LINK, _ALLOCATION, _CAPACITY, _IS_ARENA = range(-5, 0)
_HEADER_BYTES = -8 * _NEXT


def define_allocator(module: ir.Module) -> None:
    idle_arena = ir.GlobalVariable(module, WORD, "idle_arena")
    idle_arena.linkage, idle_arena.initializer = "internal", WORD(0)
    _define_request_huge_pages(module)
    _define_allocate(module, idle_arena)
    _define_release(module, idle_arena)

    code = FunctionBuilder(module, "spotweld_release_context", 1)
    (context,) = code.parameters
    with code.emit_loop():
        block = code.load_word(context)
        with code.emit_if(block, "==", 0):
            code.return_word()
        code.call_word("spotweld_release", context, block)

    code = FunctionBuilder(module, "spotweld_transfer", 2)
    context, block = code.parameters
    _unlink(code, block)
    _link(code, context, block)
    code.return_word()


def _link(code: FunctionBuilder, context: Value, block: Value) -> None:
    head = code.load_word(context)
    code.store_word(block, _NEXT, head)
    code.store_word(block, _LINK, context)
    with code.emit_if(head, "!=", 0):
        code.store_word(head, _LINK, code.get_address(block, _NEXT))
    code.store_word(context, 0, block)


def _unlink(code: FunctionBuilder, block: Value) -> None:
    successor, link = code.load_word(block, _NEXT), code.load_word(block, _LINK)
    code.store_word(link, 0, successor)
    with code.emit_if(successor, "!=", 0):
        code.store_word(successor, _LINK, link)


def _free(code: FunctionBuilder, block: Value) -> None:
    code.call_void("free", code.load_word(block, _ALLOCATION))


def _define_request_huge_pages(module: ir.Module) -> None:
    """Defines `request_huge_pages`. A large block's page faults would cost more than filling it."""
    code = FunctionBuilder(module, "request_huge_pages", 2)
    address, size = code.parameters
    if sys.platform == "linux":
        with code.emit_if(size, ">=", HUGE_BUFFER_BYTES):
            page_offset = code.urem(address, code.call_int("getpagesize"))
            start, length = code.sub(address, page_offset), code.add(size, page_offset)
            code.call_int("madvise", start, length, mmap.MADV_HUGEPAGE)
    code.return_word()


def _define_allocate(module: ir.Module, idle_arena: Value) -> None:
    code = FunctionBuilder(module, "spotweld_allocate", 4)
    context, size, is_arena, result = code.parameters

    def return_block(block: Value) -> None:
        _link(code, context, block)
        code.store_word(result, 0, block)
        code.return_word()

    with code.emit_if(size, "<", 0):
        code.return_word()
    with code.emit_if(is_arena, "!=", 0):
        arena = code.atomic_rmw("xchg", idle_arena, WORD(0), "acq_rel")
        with code.emit_if(arena, "!=", 0):
            with code.emit_if(code.load_word(arena, _CAPACITY), ">=", size):
                return_block(arena)
            _free(code, arena)
    padding = to_word(_HEADER_BYTES + ALIGNMENT - 1)
    allocation = code.call_word("malloc", code.add(size, padding))
    with code.emit_if(allocation, "==", 0):
        code.return_word()
    code.call_word("request_huge_pages", allocation, size)
    block = code.and_(code.add(allocation, padding), to_word(-ALIGNMENT))
    for index, value in ((_ALLOCATION, allocation), (_CAPACITY, size), (_IS_ARENA, is_arena)):
        code.store_word(block, index, value)
    return_block(block)


def _define_release(module: ir.Module, idle_arena: Value) -> None:
    """Defines `spotweld_release`, which caches the last arena, as `runtime/arenas.py` does."""
    code = FunctionBuilder(module, "spotweld_release", 2)
    _, block = code.parameters
    _unlink(code, block)
    is_arena = code.compare(code.load_word(block, _IS_ARENA), "!=", 0)
    is_small = code.compare(code.load_word(block, _CAPACITY), "<=", MAX_RETAINED_BYTES)
    with code.if_then(code.and_(is_arena, is_small)):
        previous = code.atomic_rmw("xchg", idle_arena, block, "acq_rel")
        with code.emit_if(previous, "!=", 0):
            _free(code, previous)
        code.return_word()
    _free(code, block)
    code.return_word()
