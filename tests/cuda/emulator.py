"""Runs on the host the LLVM IR that is written for NVPTX.

Each thread of a block is a coroutine, which stops at a shuffle or a barrier. A warp runs on to its
next barrier before another starts, and blocks, warps and lanes go in any order that is asked for,
so a missing barrier shows. Every access to global or shared memory is checked.
"""

import ctypes
import enum
import mmap
import re
from array import array
from functools import cache

from spotweld.codegen.llvm import Function, Module, Register, get_bit_width
from spotweld.codegen.machine import get_host_machine
from spotweld.runtime.loader import Library

WARP, MAX_THREADS, MAX_SHARED_BYTES = 32, 1024, 48 << 10
_STACK_BYTES = (64 << 10) + 192  # Not a power of two, or all stacks would share cache sets.
_JUMP_WORDS = 64
# Why a thread stopped. A barrier or a shuffle adds its site id times _REASONS.
_NEW, _DONE, _BARRIER, _SHUFFLE, _REASONS = range(5)

_ACCESS = re.compile(
    r"^  (?:%\w+ = load|store) (?:<(\d+) x )?(\w+).*, ptr addrspace\(([13])\) (\S+), align (\d+)",
    re.MULTILINE,
)


class Fault(enum.IntEnum):
    NONE = 0
    DIVERGENCE = 1
    MISALIGNED = 2
    OUT_OF_BOUNDS = 3
    ASSERTION = 4


def _define_global(code, name, words=1):
    code.module.definitions[name] = f"@{name} = global [{words} x i64] zeroinitializer, align 64"
    return Register(code, f"@{name}", "ptr")


def _load_global(code, name, element="i64"):
    return code.load(_define_global(code, name), element)


def _get_thread_slot(code, name, thread, words=1):
    return code.compute_address(
        _define_global(code, name, MAX_THREADS * words), "i64", thread * words
    )


def _emit_context_switch(code, save, jump_away):
    """Saves the context in `save`, calls `jump_away`, and resumes after a longjmp to `save`."""
    code.module.definitions["_setjmp"] = "declare i32 @_setjmp(ptr) returns_twice"
    with code.emit_if(code.call("_setjmp", [save], "i32").eq(0)):
        jump_away()


def _emit_longjmp(code, destination):
    code.call("_longjmp", [destination, code.make_constant(1, "i32")])


def _stop(code, reason):
    thread = _load_global(code, "thread")
    code.store(_get_thread_slot(code, "reasons", thread), reason)
    scheduler = _define_global(code, "scheduler", _JUMP_WORDS)
    _emit_context_switch(
        code,
        _get_thread_slot(code, "contexts", thread, _JUMP_WORDS),
        lambda: _emit_longjmp(code, scheduler),
    )


def _emit_fault_if(code, condition, fault):
    """Aborts the launch with `fault` if `condition` holds."""
    with code.emit_if(condition):
        code.store(_define_global(code, "fault"), code.make_constant(fault))
        _emit_longjmp(code, _define_global(code, "launcher", _JUMP_WORDS))


def _define_intrinsics(module):
    for name in ("thread", "block"):
        code = Function(module, f"emulated_{name}", [])
        code.finish(_load_global(code, name).convert("trunc", "i32"))
    code = Function(module, "emulated_barrier", ["i64", "i32"])
    _stop(code, code.parameters[0] * _REASONS + _BARRIER)
    code.finish()

    code = Function(module, "emulated_shuffle", ["i64", "i32", "i32", "i32", "i32"])
    site, members, value, source, last = code.parameters
    _emit_fault_if(code, members.ne(-1) | last.ne(WARP - 1), Fault.DIVERGENCE)
    thread = _load_global(code, "thread")
    code.store(_get_thread_slot(code, "offers", thread), value)
    code.store(
        _get_thread_slot(code, "sources", thread),
        (thread & -WARP) + (source & 31).convert("zext", "i64"),
    )
    _stop(code, site * _REASONS + _SHUFFLE)
    code.finish(code.load(_get_thread_slot(code, "receipts", _load_global(code, "thread")), "i32"))

    code = Function(module, "__assertfail", ["ptr", "ptr", "i32", "ptr", "i64"])
    code.store(_define_global(code, "message"), code.parameters[0])
    _emit_fault_if(code, code.make_constant(1, "i1"), Fault.ASSERTION)
    code.finish()


def _define_check(module):
    """The first of the ranges is shared memory, and the rest are global."""
    code = Function(module, "emulated_check", ["i64", "i64", "i64", "i64"])
    address, size, alignment, space = code.parameters
    _emit_fault_if(code, (address & alignment - 1).ne(0), Fault.MISALIGNED)
    first, stop = (
        space.eq(3).select(code.make_constant(0), 2),
        space.eq(3).select(2, _load_global(code, "ends")),
    )
    with code.emit_loop(first, stop, 2, [code.make_constant(0, "i1")]) as loop:
        low, high = (
            code.load(
                code.compute_address(
                    _load_global(code, "ranges", "ptr"), "i64", loop.counter + end
                ),
                "i64",
            )
            for end in (0, 1)
        )
        loop.carried = [loop.carried[0] | (low <= address) & (address + size <= high)]
    _emit_fault_if(code, ~loop.carried[0], Fault.OUT_OF_BOUNDS)
    code.finish()


def _define_resume(module):
    """Runs a thread until it next stops, and returns why it did."""
    code = Function(module, "begin", [])
    code.call(_load_global(code, "entry", "ptr"), [_load_global(code, "words", "ptr")])
    _stop(code, code.make_constant(_DONE))
    code.finish()

    code = Function(module, "begin_on", ["ptr"])
    # With an allocation of unknown size, LLVM takes the stack pointer to be free to move.
    code.store(
        _define_global(code, "unused"),
        code.assign(f"alloca i8, {_load_global(code, 'fault')}", "ptr"),
    )
    code.call("llvm.stackrestore.p0", code.parameters)
    code.call("begin", [])
    code.finish()

    code = Function(module, "resume", ["i64"])
    (thread,) = code.parameters
    code.store(_define_global(code, "thread"), thread)

    def enter_thread():
        with code.emit_if(code.load(_get_thread_slot(code, "reasons", thread), "i64").eq(_NEW)):
            top = code.compute_address(
                _load_global(code, "stacks", "ptr"), "i8", (thread + 1) * _STACK_BYTES
            )
            code.call("begin_on", [top])
        _emit_longjmp(code, _get_thread_slot(code, "contexts", thread, _JUMP_WORDS))

    _emit_context_switch(code, _define_global(code, "scheduler", _JUMP_WORDS), enter_thread)
    code.finish(code.load(_get_thread_slot(code, "reasons", _load_global(code, "thread")), "i64"))


def _run_in_lockstep(code, count, run, is_unfinished):
    """Runs `count` members round-robin. In each round, all must stop for the same reason."""
    step = Register(code, "", "i64")
    with code.emit_loop(0, 1, step, [code.make_constant(0)]) as rounds:
        reason = run(code.make_constant(0))
        with code.emit_loop(1, count) as others:
            _emit_fault_if(code, run(others.counter).ne(reason), Fault.DIVERGENCE)
        step.text = (~is_unfinished(reason)).convert("zext", "i64").text
        rounds.carried = [reason]
    return rounds.carried[0]


def _define_scheduler(module):
    code = Function(module, "run_warp", ["ptr"])
    (order,) = code.parameters

    def load_thread(position):
        return code.load(code.compute_address(order, "i64", position), "i64")

    def complete_shuffle(reason):
        with code.emit_loop(0, WARP) as loop:
            thread = load_thread(loop.counter)
            source = code.load(_get_thread_slot(code, "sources", thread), "i64")
            value = code.load(_get_thread_slot(code, "offers", source), "i32")
            code.store(_get_thread_slot(code, "receipts", thread), value)
        return (reason & _REASONS - 1).eq(_SHUFFLE)

    code.finish(
        _run_in_lockstep(
            code,
            WARP,
            lambda lane: code.call("resume", [load_thread(lane)], "i64"),
            complete_shuffle,
        )
    )

    code = Function(module, "run_block", ["i64", "ptr"])
    threads, order = code.parameters
    shared = _define_global(code, "shared", MAX_SHARED_BYTES // 8)
    # Shared memory starts out as NaN.
    for start, byte, size in (
        (shared, 0xFF, _load_global(code, "shared_bytes")),
        (_get_thread_slot(code, "reasons", 0), _NEW, threads * 8),
    ):
        code.call("memset", [start, code.make_constant(byte, "i32"), size], "ptr")

    def run_warp(warp):
        return code.call("run_warp", [code.compute_address(order, "i64", warp * WARP)], "i64")

    _run_in_lockstep(code, threads >> 5, run_warp, lambda reason: reason.ne(_DONE))
    code.finish()

    code = Function(module, "run_grid", ["i64", "ptr", "i64", "ptr"])
    blocks, block_order, threads, thread_order = code.parameters

    def run_blocks():
        with code.emit_loop(0, blocks) as loop:
            block = code.load(code.compute_address(block_order, "i64", loop.counter), "i64")
            code.store(_define_global(code, "block"), block)
            code.call("run_block", [threads, thread_order])

    _emit_context_switch(code, _define_global(code, "launcher", _JUMP_WORDS), run_blocks)
    code.finish()


_IMPORTED = """emulated_thread emulated_block emulated_barrier emulated_shuffle emulated_check
    __assertfail shared""".split()  # noqa: SIM905
_SETTINGS = ("entry", "words", "stacks", "ranges", "ends", "shared_bytes", "fault", "message")


@cache
def _load_runtime():
    module = Module()
    for define in (_define_intrinsics, _define_check, _define_resume, _define_scheduler):
        define(module)
    library = Library(
        get_host_machine().compile_to_object(str(module)), [*_IMPORTED, *_SETTINGS, "run_grid"]
    )
    return library, mmap.mmap(-1, MAX_THREADS * _STACK_BYTES)


def _translate_for_host(source):
    """Replaces the GPU intrinsics in `source` and adds access checks. The rest is unchanged."""
    sites = iter(range(1, 1 << 30))

    def insert_check(match):
        lanes, element, space, address, alignment = match.groups()
        size, name = int(lanes or 1) * get_bit_width(element) // 8, f"%checked{next(sites)}"
        conversion = f"  {name} = ptrtoint ptr addrspace({space}) {address} to i64"
        call = f"call void @emulated_check(i64 {name}, i64 {size}, i64 {alignment}, i64 {space})"
        return f"{conversion}\n  {call}\n{match[0]}"

    source = _ACCESS.sub(insert_check, source)
    source = re.sub(r"^declare .*@llvm\.nvvm\..*$", "", source, flags=re.MULTILINE)
    for intrinsic, name in (
        ("barrier.cta.sync.aligned.all", "barrier"),
        ("shfl.sync.idx.i32", "shuffle"),
    ):
        source = re.sub(
            re.escape(f"@llvm.nvvm.{intrinsic}("),
            lambda match, name=name: f"@emulated_{name}(i64 {next(sites)}, ",
            source,
        )
    for old, new in (
        ("llvm.nvvm.read.ptx.sreg.tid.x", "emulated_thread"),
        ("llvm.nvvm.read.ptx.sreg.ctaid.x", "emulated_block"),
        ("@zeros = internal", "@zeros ="),
        ("ptx_kernel", ""),
    ):
        source = source.replace(old, new)
    return re.sub(r" byval\(.*?\)", "", source) + (
        "declare i32 @emulated_thread()\n"
        "declare i32 @emulated_block()\n"
        "declare void @emulated_barrier(i64, i32)\n"
        "declare i32 @emulated_shuffle(i64, i32, i32, i32, i32)\n"
        "declare void @emulated_check(i64, i64, i64, i64)\n"
    )


class EmulatedModule:
    def __init__(self, source):
        runtime, _ = _load_runtime()
        header = r"ptx_kernel void @(\w+)\(ptr byval\(\[(\d+) x i64.*maxntid\"=\"(\d+)"
        # For each function, the words of its parameter and its maximum thread count.
        self.functions = {
            name: (int(words), int(threads)) for name, words, threads in re.findall(header, source)
        }
        zeros = re.search(r"@zeros = .*\[(\d+) x i64", source)
        self._library = Library(
            get_host_machine().compile_to_object(_translate_for_host(source)),
            [*self.functions, *(["zeros"] if zeros else [])],
            {name: runtime.get_address(name) for name in _IMPORTED},
        )
        start = self._library.get_address("zeros") if zeros else 0
        self._zeros = start, start + (8 * int(zeros[1]) if zeros else 0)

    def run(self, name, words, shared_bytes, ranges, blocks, threads):
        """`blocks` and `threads` give the order; the threads of a warp must be together.

        `words` is the parameter, as bytes. Returns the fault, and an assertion's message.
        """
        runtime, stacks = _load_runtime()
        shared = runtime.get_address("shared")
        ends = [
            shared,
            shared + shared_bytes,
            *self._zeros,
            *(end for bounds in ranges for end in bounds),
        ]
        ends, blocks, threads = (array("q", integers) for integers in (ends, blocks, threads))
        settings = {
            symbol: ctypes.c_int64.from_address(runtime.get_address(symbol)) for symbol in _SETTINGS
        }
        values = {
            "entry": self._library.get_address(name),
            "words": ctypes.cast(words, ctypes.c_void_p).value,
            "stacks": ctypes.addressof(ctypes.c_char.from_buffer(stacks)),
            "ranges": ends.buffer_info()[0],
            "ends": len(ends),
            "shared_bytes": shared_bytes,
        }
        for symbol, setting in settings.items():
            setting.value = values.get(symbol, 0)
        run_grid = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(runtime.get_address("run_grid"))
        run_grid(len(blocks), blocks.buffer_info()[0], len(threads), threads.buffer_info()[0])
        message = settings["message"].value
        return Fault(settings["fault"].value), ctypes.string_at(message).decode() if message else ""
