"""The layout of the two arrays of 64-bit words that drive a launch of CPU kernels.

The *table* is fixed: a TableHeader, and then the phases. A phase is its length in words and its
regions. A region is its own length, its function, whether it is spread, the slot of its work, and
its parameters' slots. A slot is two words: a position in the frame, and a number to add.

The *frame* belongs to one thread during one call: a zero, the status, a bad index and its bound,
the address and size of the thread's scratch memory, the region that used it last and the number of
the block whose operands that region left there, and then the arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spotweld.binaries import PhaseWords, Slot, TableHeader
from spotweld.codegen.llvm import Register
from spotweld.codegen.target import RegionCall

STATUS_WORD, SCRATCH_WORD, SCRATCH_BYTES_WORD, _SCRATCH_USER_WORD = 1, 4, 5, 6
PREPARED_WORD, FIRST_ARGUMENT = 7, 8
FAILURE_WORDS = 3  # The status, and then the index and size that a failed check reports.
_FUNCTION, _IS_SPREAD, _WORK, _PARAMETERS = 1, 2, 3, 5


def encode_phase(regions: Sequence[RegionCall], move: Callable[[Slot], Slot]) -> PhaseWords:
    """Encodes `regions`. `move` maps a slot among a kernel's arguments to one in the frame."""
    words: PhaseWords = []
    for function, is_spread, work, parameters in regions:
        slots = [word for slot in (work, *parameters) for word in move(slot)]
        words += [len(slots) + _WORK, function, int(is_spread), *slots]
    return [len(words) + 1, *words]


def get_word_address(words: Register, index: int | Register) -> Register:
    return words.code.compute_address(words, "i64", index)


def read_word(words: Register, index: int | Register, element: str = "i64") -> Register:
    return words.code.load(get_word_address(words, index), element)


def write_word(words: Register, index: int | Register, value: Register) -> None:
    words.code.store(get_word_address(words, index), value)


def read_header(table: Register, field: str, element: str = "i64") -> Register:
    return read_word(table, TableHeader._fields.index(field), element)


def get_first_phase(table: Register) -> Register:
    return get_word_address(table, len(TableHeader._fields))


def get_next_phase(phase: Register) -> Register:
    return get_word_address(phase, read_word(phase, 0))


def read_slot(frame: Register, slot: Register, element: str) -> tuple[Register, Register]:
    """Returns the word of `frame` that `slot` refers to, and the addend of `slot`."""
    return read_word(frame, read_word(slot, 0), element), read_word(slot, 1)


def reserve_thread_scratch(frame: Register, size: Register, user: Register) -> Register:
    """Returns scratch of at least `size` bytes, or null. Later bodies of the launch reuse it.

    `user` is an address that identifies the region within the launch.
    """
    code = frame.code
    with code.emit_if(read_word(frame, _SCRATCH_USER_WORD, "ptr").ne(user)):
        write_word(frame, _SCRATCH_USER_WORD, user)
        write_word(frame, PREPARED_WORD, code.make_constant(-1))
    with code.emit_if(read_word(frame, SCRATCH_BYTES_WORD) < size, rare=True):
        free_scratch(frame)
        write_word(frame, SCRATCH_WORD, code.call("malloc", [size], "ptr"))
        write_word(frame, SCRATCH_BYTES_WORD, read_word(frame, SCRATCH_WORD).ne(0).select(size, 0))
    return read_word(frame, SCRATCH_WORD, "ptr")


def free_scratch(frame: Register) -> None:
    frame.code.call("free", [read_word(frame, SCRATCH_WORD, "ptr")])


def visit_regions(
    phase: Register,
    visit: Callable[[Register, list[Register]], list[Register]],
    carried: Sequence[Register] = (),
) -> list[Register]:
    """`visit` takes a region and the carried values, and returns the next ones."""
    with phase.code.emit_loop(1, read_word(phase, 0), None, carried) as loop:
        region = get_word_address(phase, loop.counter)
        loop.carried = visit(region, loop.carried)
        loop.step = read_word(region, 0)
    return loop.carried


def read_region_work(frame: Register, region: Register) -> Register:
    word, addend = read_slot(frame, get_word_address(region, _WORK), "i64")
    return (word + addend).call_intrinsic("smax", 1)


def is_spread(region: Register) -> Register:
    return read_word(region, _IS_SPREAD).ne(0)


def call_region(frame: Register, region: Register, begin: Register, end: Register) -> None:
    slots = get_word_address(region, _PARAMETERS)
    frame.code.call(read_word(region, _FUNCTION, "ptr"), [frame, slots, begin, end])
