"""Vector loads, stores and shuffles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from spotweld.codegen.llvm import Function, Register, get_bit_width

LINE_BYTES = 64
_PREFETCH_DISTANCE = 1024
# The hints of llvm.prefetch.
_DATA_CACHE, _SECOND_LEVEL, _FIRST_LEVEL = 1, 2, 3


def prefetch(start: Register, size: int = LINE_BYTES) -> None:
    """Prefetches `size` bytes at `start` into L2, which allows more outstanding misses than L1."""
    _prefetch(start, size, False, _SECOND_LEVEL)


def _prefetch(start: Register, size: int, is_for_writing: bool, locality: int) -> None:
    code = start.code
    hints = [code.make_constant(value, "i32") for value in (is_for_writing, locality, _DATA_CACHE)]
    for distance in range(0, size, LINE_BYTES):
        code.call("llvm.prefetch.p0", [code.compute_address(start, "i8", distance), *hints])


def _emit_masked_access(kind: str, address: Register, value: Register, mask: Register) -> Register:
    """Calls llvm.masked.<kind>. For a read, `value` fills the lanes that are masked off."""
    code, mask = value.code, mask.splat(value.lanes)
    name = f"llvm.masked.{kind}.{value.mangled}.{address.mangled}"
    if kind in ("load", "store"):
        # The hardware does not prefetch for masked accesses.
        prefetch_address = code.compute_address(address, "i8", _PREFETCH_DISTANCE)
        size = value.lanes * get_bit_width(value.element) // 8
        _prefetch(prefetch_address, size, kind == "store", _FIRST_LEVEL)
    if kind == "load" and _has_only_avx_masks(code) and get_bit_width(value.element) >= 32:
        return _emit_avx_masked_load(address, value.element, mask)
    alignment = code.make_constant(get_bit_width(value.element) // 8, "i32")
    if kind in ("store", "scatter"):
        return code.call(name, [value, address, alignment, mask])
    return code.call(name, [address, alignment, mask, value], value.element, value.lanes)


def _has_only_avx_masks(code: Function) -> bool:
    features = code.module.features
    return not features.isdisjoint(("avx", "avx2")) and "avx512f" not in features


def _emit_avx_masked_load(address: Register, element: str, mask: Register) -> Register:
    """Emits a masked load with AVX's intrinsic, one register at a time. Masked-off lanes are zero.

    LLVM's generic intrinsic is unsafe here. Once its x86 backend has folded a mask to constants, it
    loads the whole register if the first and last of them are not plainly zero. In LLVM 22 that
    happens to masks with no lane set, and the load then reads beyond the buffer.
    """
    code, bits = address.code, get_bit_width(element)
    lanes = min(max(mask.lanes, 128 // bits), 256 // bits)
    real, suffix = ("float", "ps") if bits == 32 else ("double", "pd")
    name = f"llvm.x86.avx.maskload.{suffix}{'.256' if lanes * bits == 256 else ''}"
    wide, parts = mask.convert("sext", f"i{bits}"), []
    for start in range(0, mask.lanes, lanes):
        part = wide.shuffle(range(start, start + lanes), wide.make_constant(0))
        parts.append(
            code.call(name, [code.compute_address(address, real, start), part], real, lanes)
        )
    return _shuffle_all(parts, range(mask.lanes)).convert("bitcast", element)


def load(address: Register, element: str, lanes: int, mask: Register | None = None) -> Register:
    """Loads consecutive elements at `address`, or gathers if `address` is a vector."""
    code = address.code
    if mask is None and address.lanes == 1:
        return code.load(address, element, lanes)
    zero = code.make_constant(0, element, lanes)
    if mask is not None and lanes == 1:
        return code.emit_if_value(mask, lambda: code.load(address, element), zero)
    kind = "load" if address.lanes == 1 else "gather"
    return _emit_masked_access(kind, address, zero, mask or code.make_constant(1, "i1"))


def store(address: Register, value: Register, mask: Register | None = None) -> None:
    """Stores `value` consecutively at `address`, or scatters if `address` is a vector."""
    code = address.code
    if mask is not None and mask.lanes == 1:
        with code.emit_if(mask):
            store(address, value)
    elif mask is None and address.lanes == 1:
        code.store(address, value)
    else:
        if mask is not None and address.lanes == 1 and not value.is_float:
            # Given a constant mask of one lane, LLVM 22 stores a truncated integer at its old
            # width. No address is null, but it cannot know that, so the mask is never constant.
            mask &= address.compare("ne", Register(code, "null", "ptr"))
        kind = "store" if address.lanes == 1 else "scatter"
        _emit_masked_access(kind, address, value, mask or code.make_constant(1, "i1"))


def load_every(
    address: Register, element: str, lanes: int, step: int, mask: Register | None
) -> Register:
    """Loads every `step`th element at `address`, reading nothing outside the first and last."""
    code, span = address.code, (lanes - 1) * step + 1
    width = 1 << (span.bit_length() - 1)
    if mask is not None:
        indices = [
            offset // step if offset % step == 0 and offset < span else lanes
            for offset in range(2 * width)
        ]
        load_mask = mask.splat(lanes).shuffle(indices, code.make_constant(0, "i1", lanes))
        return load(address, element, 2 * width, load_mask).shuffle(range(0, span, step))
    start = code.load(address, element, width)
    end = code.load(code.compute_address(address, element, span - width), element, width)
    offsets = range(0, span, step)
    return start.shuffle(
        [offset if offset < width else offset - span + 2 * width for offset in offsets], end
    )


def store_every(address: Register, value: Register, step: int) -> None:
    """Stores `value` with stride `step`. A scatter computes an address vector, and is slower."""
    code = address.code
    for lane in range(value.lanes):
        code.store(
            code.compute_address(address, value.element, lane * step), value.extract_lane(lane)
        )


def _plan_record_tiles(element: str, lanes: int, length: int) -> tuple[int, list[int]]:
    """Returns the side of the tiles that transpose records (0 for none), and their offsets."""
    side = min(256 // get_bit_width(element), 8, 1 << length.bit_length() - 1)
    if length <= 4 or get_bit_width(element) < 32 or lanes % side:
        return 0, []
    return side, [min(start, length - side) for start in range(0, length, side)]


def load_records(address: Register, element: str, lanes: int, length: int) -> list[Register]:
    """Loads `lanes` adjacent records of `length` members, and returns a vector per member."""
    code, (side, starts) = address.code, _plan_record_tiles(element, lanes, length)
    if not side:
        parts = [
            code.load(code.compute_address(address, element, n * lanes), element, lanes)
            for n in range(length)
        ]
        return [
            _shuffle_all(parts, range(member, lanes * length, length)) for member in range(length)
        ]
    members: dict[int, Register] = {}
    for start in starts:
        rows = [
            code.load(code.compute_address(address, element, n * length + start), element, side)
            for n in range(lanes)
        ]
        tiles = (transpose(rows[first : first + side]) for first in range(0, lanes, side))
        members |= {
            member: _shuffle_all(parts, range(lanes))
            for member, parts in enumerate(zip(*tiles, strict=True), start)
        }
    return [members[member] for member in range(length)]


def compute_pair_order(lanes: int, register: int) -> list[int]:
    """Returns each lane's pair index when two registers are split by shuffles within 128 bits."""
    return [
        first + half + group + lane
        for first in range(0, lanes, register)
        for group in range(0, register // 2, 2)
        for half in (0, register // 2)
        for lane in (0, 1)
    ]


def store_records(address: Register, members: Sequence[Register], mask: Register | None) -> None:
    code, element, lanes, length = address.code, members[0].element, members[0].lanes, len(members)
    side, starts = _plan_record_tiles(element, lanes, length)
    if mask or not side:
        interleaved = interleave(members)
        return store(
            address,
            interleaved,
            mask and mask.shuffle([n // length for n in range(interleaved.lanes)]),
        )
    for first, start in itertools.product(range(0, lanes, side), starts):
        tile = [
            member.shuffle(range(first, first + side)) for member in members[start : start + side]
        ]
        for record_index, row in enumerate(transpose(tile), first):
            code.store(code.compute_address(address, element, record_index * length + start), row)


def reverse(value: Register) -> Register:
    return value.shuffle(range(value.lanes)[::-1]) if value.lanes > 1 else value


def concatenate(values: Sequence[Register]) -> Register:
    return _shuffle_all(values, range(len(values) * values[0].lanes))


def interleave(values: Sequence[Register]) -> Register:
    """Returns lane 0 of each of `values`, then lane 1 of each, and so on."""
    lanes, members = values[0].lanes, range(len(values))
    return _shuffle_all(
        values, [member * lanes + lane for lane in range(lanes) for member in members]
    )


def _shuffle_all(values: Sequence[Register], indices: Sequence[int]) -> Register:
    """Returns the lanes at `indices` of the concatenation of `values`."""
    parts = list(values)
    while len(parts) > 2:
        parts += parts[-1:] * (len(parts) % 2)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [left.shuffle(range(2 * left.lanes), right) for left, right in pairs]
    return parts[0].shuffle(indices, *parts[1:])


def transpose(rows: Sequence[Register]) -> list[Register]:
    """Transposes a square tile, with only the shuffles that need no vector of indices.

    It first transposes within each group of 128 bits, and then transposes the groups.
    """
    size = len(rows)
    group = min(128 // get_bit_width(rows[0].element), size)
    starts, half = range(0, size, group), group // 2
    zipped = [
        [start + first + lane // 2 + lane % 2 * size for start in starts for lane in range(group)]
        for first in (0, half)
    ]
    blocks = [list(rows[start : start + group]) for start in starts]
    for _ in range(group.bit_length() - 1):
        pairs = (zip(block[:half], block[half:], strict=True) for block in blocks)
        blocks = [
            [a.shuffle(indices, b) for a, b in block_pairs for indices in zipped]
            for block_pairs in pairs
        ]
    group_shuffles = [[n for n in range(2 * size) if n // group % 2 == odd] for odd in (0, 1)]
    for _ in range(len(blocks).bit_length() - 1):
        blocks = [
            [a.shuffle(indices, b) for a, b in zip(upper, lower, strict=True)]
            for indices in group_shuffles
            for upper, lower in zip(blocks[::2], blocks[1::2], strict=True)
        ]
    return [row for block in blocks for row in block]


def hide_address(address: Register) -> Register:
    """Hides `address` from LLVM, which would give each multiple of a stride a scarce register.

    Empty inline assembly is valid on every processor.
    """
    return address.code.assign(f'call ptr asm "", "=r,0"({address})', "ptr")
