"""The file that holds a saved program. docs/format.md describes it."""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy

from spotweld.errors import SavedProgramError

VERSION = 1
MAGIC = b"\x89SPOTWELD\r\n\x1a"
PAGE_BYTES = 4096
# The magic, the version, the two checksums, and the bytes of the description, code and data.
_PREAMBLE = struct.Struct(f"<{len(MAGIC)}sIIIQQQ")


class Contents(NamedTuple):
    description: dict[str, Any]
    code: bytes
    data: numpy.ndarray[Any, Any]  # Bytes, which must not be written.


class Header(NamedTuple):
    """All that precedes a file's data, which extends from `data_offset` to `file_size`."""

    description: dict[str, Any]
    code: bytes
    data_offset: int
    file_size: int
    data_checksum: int


def read(path: str | os.PathLike[str]) -> Contents:
    """Verifies and maps the file at `path`, without running its code.

    Later writes to the file are visible in the returned data.
    """
    with open(path, "rb") as file:
        header = read_header(path, file)
        mapping = mmap.mmap(file.fileno(), header.file_size, access=mmap.ACCESS_READ)
    data = numpy.frombuffer(mapping, numpy.uint8, offset=header.data_offset)
    verify_data(path, header, data)
    return Contents(header.description, header.code, data)


def read_header(path: object, file: BinaryIO) -> Header:
    preamble, size = file.read(_PREAMBLE.size), os.fstat(file.fileno()).st_size
    head_sum, data_sum, description_bytes, code_bytes, start = _check_preamble(path, preamble, size)
    head = file.read(start - _PREAMBLE.size)
    _require_checksum(path, _compute_head_checksum(head, description_bytes, code_bytes), head_sum)
    code = head[description_bytes : description_bytes + code_bytes]
    return Header(json.loads(head[:description_bytes]), code, start, size, data_sum)


def verify_data(path: object, header: Header, data: numpy.ndarray[Any, Any]) -> None:
    _require_checksum(path, _compute_data_checksum(data), header.data_checksum)


def _require_checksum(path: object, actual: int, expected: int) -> None:
    if actual != expected:
        raise SavedProgramError(f"{path} is damaged: its checksum is wrong")


def _check_preamble(path: object, preamble: bytes, size: int) -> tuple[int, int, int, int, int]:
    """Returns both checksums, the byte counts of the description and code, and the data offset."""
    if not (preamble and MAGIC.startswith(preamble[: len(MAGIC)])):
        raise SavedProgramError(f"{path} is not a saved Spotweld program")
    if len(preamble) < _PREAMBLE.size:
        raise SavedProgramError(f"{path} is truncated: it has only {size} bytes")
    _, version, head_sum, data_sum, description_bytes, code_bytes, data_bytes = _PREAMBLE.unpack(
        preamble
    )
    if version > VERSION:
        raise SavedProgramError(
            f"{path} has format version {version}, which is newer than this Spotweld's, {VERSION}"
        )
    start = round_up_to_page(_PREAMBLE.size + description_bytes + code_bytes)
    if size < start + data_bytes:
        raise SavedProgramError(f"{path} is truncated: it has {size} of {start + data_bytes} bytes")
    if version < 1 or size > start + data_bytes or data_bytes % PAGE_BYTES:
        raise SavedProgramError(f"{path} is damaged: its version or length is wrong")
    return head_sum, data_sum, description_bytes, code_bytes, start


def round_up_to_page(size: int) -> int:
    return size + -size % PAGE_BYTES


def _compute_head_checksum(head: bytes, description_bytes: int, code_bytes: int) -> int:
    return zlib.crc32(head, zlib.crc32(struct.pack("<QQ", description_bytes, code_bytes)))


def _compute_data_checksum(data: numpy.ndarray[Any, Any]) -> int:
    """Sums each page of `data` before the CRC, so that the checksum runs at memory bandwidth."""
    pages = data.view("<u8").reshape(-1, PAGE_BYTES // 8)
    return zlib.crc32(pages.sum(1, dtype="<u8").tobytes())


def write(
    path: str | os.PathLike[str],
    description: dict[str, Any],
    code: Iterable[bytes],
    data: Sequence[tuple[int, numpy.ndarray[Any, Any]]],
) -> None:
    """`data` has (offset, byte array) pairs. A failure leaves an existing file at `path` intact."""
    # Loading needs neither of these, and imports would add to its time.
    from spotweld.runtime.saved.host.objects import append_host_objects
    from spotweld.runtime.saved.replacement import replace_atomically

    description, joined = append_host_objects(description, b"".join(code))
    text = json.dumps(description).encode()
    start = round_up_to_page(_PREAMBLE.size + len(text) + len(joined))
    head = (text + joined).ljust(start - _PREAMBLE.size, b"\0")
    data_bytes = round_up_to_page(max((offset + len(array) for offset, array in data), default=1))
    with replace_atomically(path) as file:
        for offset, array in data:
            file.seek(start + offset)
            file.write(array.data)
        file.truncate(start + data_bytes)
        data_sum = _compute_data_checksum(numpy.memmap(file, numpy.uint8, "r", start))
        sums = _compute_head_checksum(head, len(text), len(joined)), data_sum
        file.seek(0)
        file.write(_PREAMBLE.pack(MAGIC, VERSION, *sums, len(text), len(joined), data_bytes))
        file.write(head)
